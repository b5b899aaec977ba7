// When does a line's exit status tell of one of its commands? The rules are those of the Bash
// manual's "The Set Builtin".
import type { AndOr, Statement } from 'unbash';

const FAILING_STATUS = /^[1-9]\d?$/;

/** How the shell treats a command that fails. */
export interface Failures {
  readonly errexit: boolean;
  readonly pipefail: boolean;
  /** Before an `&&` or `||`, `set -e` has no effect, even where it is set inside. */
  readonly inCondition: boolean;
}

export const LENIENT: Failures = { errexit: false, pipefail: false, inCondition: false };

/** `words` are those of `set`, or the name and options of a new shell. */
export function failuresAfter(words: string[], before: Failures): Failures {
  let { errexit, pipefail } = before;
  for (let index = 1; /^[-+]./.test(words[index] ?? '') && words[index] !== '--'; index++) {
    const word = words[index]!;
    if (word.startsWith('--')) continue;
    const on = word.startsWith('-');
    const named = word.endsWith('o') ? words[++index] : undefined;
    if (word.includes('e') || named === 'errexit') errexit = on;
    if (named === 'pipefail') pipefail = on;
  }
  return { ...before, errexit, pipefail };
}

export function withCondition({ errexit, pipefail }: Failures, inCondition: boolean): Failures {
  return { errexit, pipefail, inCondition };
}

/** Forgets the options that were switched on by a command that may not have run. */
export function onlyCertain(
  { errexit, pipefail, inCondition }: Failures,
  certain: Failures,
): Failures {
  return {
    errexit: errexit && certain.errexit,
    pipefail: pipefail && certain.pipefail,
    inCondition,
  };
}

/** Whether the shell exits when this statement fails. */
export function stopsOnFailure(node: Statement['command'], failures: Failures): boolean {
  if (node.type === 'AndOr') return endsInExit(node);
  const { errexit, inCondition } = failures;
  const exits = node.type === 'Command' || node.type === 'Pipeline' || node.type === 'Subshell';
  return errexit && !inCondition && exits;
}

/** As in `npm test || exit 1`. */
export function endsInExit({ commands, operators }: AndOr): boolean {
  const last = commands.at(-1)!;
  if (operators.at(-1) !== '||' || last.type !== 'Command' || last.name?.text !== 'exit') {
    return false;
  }
  return FAILING_STATUS.test(last.args[0]?.text ?? '');
}

/** Whether a command may end the line early with status 0, skip the rest of it, or redefine another. */
export function forgesStatus(program: string, words: string[]): boolean {
  if (program === 'exit' || program === 'return') return !FAILING_STATUS.test(words[1] ?? '');
  if (program === 'set') return words.some((word) => /^(?:-[a-z]*n[a-z]*|noexec)$/.test(word));
  return program === 'trap' || program === 'alias' || (program === 'exec' && words.length > 1);
}
