import { folderAmong, subcommandAt } from './arguments.js';

/** What a command runs in its turn. `keepsStatus`: its success means that of what it ran. */
export type Wrapped =
  /** `folder` is where it goes to run them. */
  | { form: 'commands'; commands: string[][]; keepsStatus: boolean; folder?: string | undefined }
  /** `newShell` has the name and options of the shell that is started to run it. */
  | { form: 'script'; script: string; keepsStatus: boolean; newShell?: string[] }
  /** It runs text that cannot be had from its arguments, or that is not Bash. */
  | { form: 'unknown' };

interface Prefix {
  /** Options whose value is the next word. */
  valued?: RegExp;
  /** Operands that come before the command. */
  operands?: number;
  /** The command follows a `--`, after any number of operands. */
  afterDashes?: true;
  /** Options with which it may succeed though the command did not. `true` where it always may. */
  losesStatus?: RegExp | true;
  /** Options whose value is itself a command line. */
  opaque?: RegExp;
  /** Options with which it only names the command. */
  inert?: RegExp;
}

const NPX: Prefix = {
  valued: /^-[pw]$|^--(?:package|workspace)$/,
  opaque: /^-c$|^--(?:call|shell-mode)/,
};
const MISE: Prefix = { afterDashes: true, opaque: /^-c$|^--command/ };
const UV: Prefix = {
  valued: /^-[pw]$|^--(?:with|from|python|project|directory|package|extra|group|env-file)$/,
};

const PREFIXES = new Map<string, Prefix>(
  Object.entries({
    builtin: {},
    'bundle exec': {},
    bunx: NPX,
    command: { inert: /^-p?[vV]/ },
    'direnv exec': { operands: 1 },
    doas: { valued: /^-[a-z]*[uC]$/, losesStatus: /^-[CL]/ },
    env: {
      valued: /^-[i0v]*[uCaP]$|^--(?:unset|chdir|argv0)$/,
      opaque: /^-[i0v]*S|^--split-string/,
    },
    exec: { valued: /^-[cl]*a$/ },
    'mise exec': MISE,
    'mise x': MISE,
    nice: { valued: /^-n$|^--adjustment$/ },
    nohup: {},
    'npm exec': NPX,
    'npm x': NPX,
    npx: NPX,
    'pipenv run': {},
    'pnpm dlx': NPX,
    'pnpm exec': NPX,
    'poetry run': {},
    setsid: { losesStatus: true },
    stdbuf: { valued: /^-[ioe]$|^--(?:input|output|error)$/ },
    sudo: {
      valued: /^-[AbEHiknPSs]*[CDghpRrTtUu]$|^--(?:user|group|host|prompt|chdir|chroot|role|type)$/,
      losesStatus: /^-[AEHiknPSs]*[blv]|^--(?:background|list|validate)$/,
    },
    time: { valued: /^-[fo]$|^--(?:format|output)$/ },
    timeout: { valued: /^-[ks]$|^--(?:kill-after|signal)$/, operands: 1 },
    'uv run': UV,
    uvx: UV,
    xargs: {
      valued: /^-[0oprtx]*[adEIJLnPRSs]$|^--(?:arg-file|delimiter|max-(?:args|procs|chars))$/,
      losesStatus: true,
    },
    'yarn dlx': NPX,
    'yarn exec': NPX,
  } satisfies Record<string, Prefix>),
);

const HAS_SUBCOMMANDS = new Set([...PREFIXES.keys()].map((name) => name.split(' ')[0]));
const BOURNE_SHELLS = new Set(['bash', 'sh', 'zsh', 'dash', 'ksh', 'ash']);
const OTHER_RUNNERS = new Set([
  ...'fish su watch parallel flock'.split(' '),
  ...'pwsh powershell cmd wsl start start-process iex invoke-expression'.split(' '),
]);
const ASSIGNMENT = /^\w+=/;

export function unwrap(program: string, words: string[], stdin?: string): Wrapped | undefined {
  const prefix = PREFIXES.get(program);
  if (prefix) return afterPrefix(prefix, words);
  if (HAS_SUBCOMMANDS.has(program)) {
    const at = subcommandAt(program, words);
    const subcommand = PREFIXES.get(`${program} ${words[at]}`);
    if (!subcommand) return undefined;
    const leading = words.slice(1, at);
    if (leading.some((word) => subcommand.opaque?.test(word))) return { form: 'unknown' };
    return afterPrefix(subcommand, words.slice(at), folderAmong(program, leading));
  }
  if (BOURNE_SHELLS.has(program)) return shellScript(words, stdin);
  if (OTHER_RUNNERS.has(program)) return { form: 'unknown' };
  if (program === 'find') return findActions(words);
  if (program === 'trap') {
    // It runs later, so a `cd` in it does not move the rest of the line.
    return { form: 'script', script: words[1] ?? '', keepsStatus: false, newShell: [] };
  }
  if (program !== 'eval') return undefined;
  return { form: 'script', script: words.slice(1).join(' '), keepsStatus: true };
}

/** What a command runs if its first word is a variable, which holds one of these values. */
export function unwrapVariable(values: string[], words: string[]): Wrapped {
  // Only `eval` would read these as operators.
  if (values.some((value) => /[;&|>\n]/.test(value))) return { form: 'unknown' };
  const commands = values.map((value) => [...(value.match(/\S+/g) ?? []), ...words.slice(1)]);
  // The assignment may not have run, so the line's success proves nothing.
  return { form: 'commands', commands, keepsStatus: false };
}

function afterPrefix(prefix: Prefix, words: string[], folder?: string): Wrapped | undefined {
  const { valued, losesStatus, opaque, inert } = prefix;
  let operands = prefix.afterDashes ? Infinity : (prefix.operands ?? 0);
  let keepsStatus = losesStatus !== true;
  for (let index = 1; index < words.length; index++) {
    const word = words[index]!;
    if (word.startsWith('-')) {
      if (inert?.test(word)) return undefined;
      if (opaque?.test(word)) return { form: 'unknown' };
      if (word === '--help' || word === '--version') keepsStatus = false;
      if (losesStatus !== true && losesStatus?.test(word)) keepsStatus = false;
      if (word === '--' && prefix.afterDashes) operands = 0;
      if (valued?.test(word)) index++;
    } else if (!ASSIGNMENT.test(word) && operands-- === 0) {
      return { form: 'commands', commands: [words.slice(index)], keepsStatus, folder };
    }
  }
  return undefined;
}

function shellScript(words: string[], stdin: string | undefined): Wrapped | undefined {
  if (words.length === 2 && words[1] === '--version') return undefined;
  let flags = '';
  let index = 1;
  for (; index < words.length && /^[-+]/.test(words[index]!); index++) {
    const word = words[index]!;
    if (/^-[a-z]+$/i.test(word)) flags += word;
    if (/^[-+][a-z]*o$|^--(?:rcfile|init-file)$/i.test(word)) index++;
  }
  const operand = words[index];
  const newShell = words.slice(0, index);
  if (operand === undefined || (flags.includes('s') && !flags.includes('c'))) {
    if (stdin === undefined) return { form: 'unknown' };
    // One of the script's commands may read the rest of it as its own input.
    return { form: 'script', script: stdin, keepsStatus: false, newShell };
  }
  const keepsStatus = !flags.includes('n');
  if (flags.includes('c')) return { form: 'script', script: operand, keepsStatus, newShell };
  return { form: 'commands', commands: [words.slice(index)], keepsStatus };
}

function findActions(words: string[]): Wrapped | undefined {
  const commands: string[][] = [];
  let action: string[] | undefined;
  for (const word of words) {
    if (word === ';' || word === '+') action = undefined;
    else if (action) action.push(word);
    else if (/^-(?:exec|ok)(?:dir)?$/.test(word)) commands.push((action = []));
  }
  // Find does work of its own, such as -delete, so an empty command stands for that.
  return commands.length > 0
    ? { form: 'commands', commands: [...commands, []], keepsStatus: false }
    : undefined;
}
