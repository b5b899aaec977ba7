/**
 * PowerShell that Bash reads the same way, once its backslashes are doubled: words, lists, pipes,
 * redirects, and quoted text with no expansion. PowerShell takes curly quotes for quotes too.
 */
const PLAIN = /^(?:[\w \n./\\:=;|>-]|&&|(?<=>)(?:&1| ?\$null)|"[^"$`“”„]*"|'[^'\\‘-‛]*')*$/;
const VARIABLES = /^(?:\$env:\w+ ?= ?(?:\w+|"\w*"|'\w*');\s*)+/;

/** The same line in Bash, if it is plain enough. */
export function bashOf(powershell: string): string | undefined {
  const line = powershell.replace(VARIABLES, '');
  return PLAIN.test(line) ? line.replaceAll('\\', '\\\\') : undefined;
}
