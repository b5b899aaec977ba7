import type { Redirection } from 'unbash';
import type { ShellCommand } from './commands.js';
import type { Change } from './writes.js';

/** The file that a redirect writes, as the line gives it. */
export function outputOf(redirect: Redirection): Change | [] {
  if (redirect.type !== 'Redirect' || !redirect.target) return [];
  const { operator } = redirect;
  const path = redirect.target.value;
  const copiesDescriptor = operator === '>&' && /^(?:\d*-?|\$.*)$/.test(path);
  return operator.includes('>') && !copiesDescriptor ? { how: 'write', path, output: true } : [];
}

/** The here-document or here-string among a command's redirects. */
export function textIn(redirects: Redirection[]): string | undefined {
  const redirect = redirects.findLast(({ type }) => type !== 'Redirect');
  return redirect?.type === 'HereDoc' ? redirect.body.text : redirect?.target?.value;
}

/** What a command puts into a pipe, where the line itself holds that text. */
export function printedBy(command: ShellCommand | undefined): string | undefined {
  if (command?.program === 'cat' && command.words.length === 1) return command.stdin;
  return command?.program === 'echo' && command.words.length === 2 ? command.words[1] : undefined;
}
