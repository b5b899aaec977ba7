import { type Command, forEachChild, parse, type SyntaxNode } from 'unbash';
import { unwrap } from './wrappers.js';

/** Wrappers and substitutions inside one another, each of which reads its text again. */
const MAX_DEPTH = 8;
/** The parser may scan the rest of the text again at each of these. */
const RESCANS = /[$<>]\(|<</g;
/** Characters scanned for one line, at worst: 40,000 with 100 substitutions among them. */
const MAX_SCANNED = 4 * 2 ** 20;
const MAY_SUBSTITUTE = /[`(]|\$\{/;
/**
 * PowerShell that Bash reads the same way, once its backslashes are doubled: words, lists, pipes,
 * `2>&1`, and quoted text with no expansion. PowerShell takes curly quotes for quotes too.
 */
const PLAIN_POWERSHELL = /^(?:[\w \n./\\:=;|-]|&&|>&1|"[^"$`“”„]*"|'[^'\\‘-‛]*')*$/;

export interface ShellCommand {
  program: string;
  words: string[];
  /** A `wrapper` only runs other commands of the list. `unparsed` holds the words of a line. */
  form: 'simple' | 'wrapper' | 'unparsed';
  /** The line can only succeed if this command has run and succeeded. */
  proven: boolean;
  /** The wrapper that runs it. */
  parent?: ShellCommand;
}

/** Every command of a shell line, in the order in which they begin. */
export function commandsOf(line: string, grammar: 'bash' | 'powershell'): ShellCommand[] {
  let source = line.replaceAll('\r\n', '\n').trim();
  if (grammar === 'powershell') {
    if (!PLAIN_POWERSHELL.test(source)) return [unparsed(source)];
    source = source.replaceAll('\\', '\\\\');
  }
  const reader = new LineReader();
  try {
    reader.readScript(source, true, 0);
  } catch (error) {
    // The parser bounds its own nesting, but not the depth of a long arithmetic chain.
    if ((error as Error).name !== 'RangeError') throw error;
    reader.complete = false;
  }

  const { commands, complete, statusForged } = reader;
  if (!complete) commands.push(unparsed(source));
  if (!complete || statusForged) for (const command of commands) command.proven = false;
  return commands;
}

/** The program that a command's first word names: `git` for `/usr/bin/git`, `Git.exe` and `git@2`. */
export function programOf(word: string): string {
  const name = word.slice(Math.max(word.lastIndexOf('/'), word.lastIndexOf('\\')) + 1);
  return name.toLowerCase().replace(/\.(?:exe|cmd|bat)$|(?<=.)@[^@]*$/, '');
}

/** The words of text in no known grammar, with quotes and operators dropped. */
export function looseWords(text: string): string[] {
  // A backslash may be an escape or end a Windows folder, so it parts two words either way.
  return text.replace(/["']/g, '').match(/[^\s;&|(){}<>,=`\\]+/g) ?? [];
}

function unparsed(line: string): ShellCommand {
  return { program: '', words: looseWords(line), form: 'unparsed', proven: false };
}

class LineReader {
  readonly commands: ShellCommand[] = [];
  /** False once some part of the line could not be read. */
  complete = true;
  /** The line may end early with status 0, or redefine a command. */
  statusForged = false;
  #scanned = 0;

  readScript(source: string, proven: boolean, depth: number): void {
    this.#scanned += source.length * (1 + (source.match(RESCANS)?.length ?? 0));
    if (this.#scanned > MAX_SCANNED) this.complete = false;
    else this.#visit(parse(source), proven, depth);
  }

  #visit(node: SyntaxNode, proven: boolean, depth: number): void {
    switch (node.type) {
      case 'Script':
        if (node.errors?.length) this.complete = false;
        return this.#visitList(node.commands, node.commands.length - 1, proven, depth);
      case 'CompoundList':
        return this.#visitList(node.commands, node.commands.length - 1, proven, depth);
      case 'Statement':
        return this.#visit(node.command, proven && !node.background, depth);
      case 'AndOr': {
        // The operand after an `||` may never have run.
        const lastOr = node.operators.lastIndexOf('||');
        return this.#visitList(node.commands, lastOr < 0 ? 0 : lastOr + 2, proven, depth);
      }
      case 'Pipeline': {
        const negated = node.prefixes.some(({ type }) => type === 'Negation');
        return this.#visitList(node.commands, node.commands.length - 1, proven && !negated, depth);
      }
      case 'Subshell':
      case 'BraceGroup':
        return this.#visit(node.body, proven, depth);
      case 'Redirected':
        this.#visitList(node.redirects, 0, false, depth);
        return this.#visit(node.command, proven, depth);
      case 'Command':
        return this.#visitCommand(node, proven, depth);
      case 'Word':
        // Asking for a word's parts parses it, and only a substitution can hold a command.
        return MAY_SUBSTITUTE.test(node.text) ? this.#visitText(node, depth) : undefined;
      case 'HereDocBody':
        return this.#visitText(node, depth);
      case 'Function':
        this.statusForged = true;
        break;
    }
    forEachChild(node, (child) => this.#visit(child, false, depth));
  }

  #visitText(node: SyntaxNode, depth: number): void {
    if (depth >= MAX_DEPTH) this.complete = false;
    else forEachChild(node, (child) => this.#visit(child, false, depth + 1));
  }

  #visitList(nodes: readonly SyntaxNode[], firstProven: number, proven: boolean, depth: number) {
    for (let index = 0; index < nodes.length; index++) {
      this.#visit(nodes[index]!, proven && index >= firstProven, depth);
    }
  }

  #visitCommand(node: Command, proven: boolean, depth: number): void {
    const words: string[] = [];
    for (const part of node.prefix) this.#visit(part, false, depth);
    for (const part of node.name ? [node.name, ...node.suffix] : node.suffix) {
      this.#visit(part, false, depth);
      if (part.type === 'Word') words.push(part.value);
      else if (part.type === 'Assignment') words.push(part.text);
    }
    this.#add(words, proven, depth);
  }

  #add(words: string[], proven: boolean, depth: number): void {
    const program = programOf(words[0] ?? '');
    if (forgesStatus(program, words)) this.statusForged = true;
    const wrapped = unwrap(program, words);
    const command: ShellCommand = { program, words, form: 'simple', proven };
    const firstInner = this.commands.push(command);
    if (!wrapped) return;

    if (wrapped.form === 'unknown' || depth >= MAX_DEPTH) this.complete = false;
    else if (wrapped.form === 'script') {
      this.readScript(wrapped.script, proven && wrapped.keepsStatus, depth + 1);
    } else {
      for (const inner of wrapped.commands) {
        this.#add(inner, proven && wrapped.keepsStatus, depth + 1);
      }
    }
    for (const inner of this.commands.slice(firstInner)) {
      inner.parent ??= command;
      command.form = 'wrapper';
    }
  }
}

function forgesStatus(program: string, words: string[]): boolean {
  if (program === 'exit' || program === 'return') return !/^[1-9]\d?$/.test(words[1] ?? '');
  return program === 'trap' || program === 'alias' || (program === 'exec' && words.length > 1);
}
