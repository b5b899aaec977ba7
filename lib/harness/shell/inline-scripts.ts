// Every repeat in these expressions is bounded, so a script takes time in proportion to its length.
const ARGUMENT = String.raw`\s{0,40}((?:[^(),\n]|\([^()\n]{0,120}\)){1,200})`;
const WRITING_MODE = String.raw`\s{0,40}(?:mode ?= ?)?['"](?:[wax][bt+]{0,2}|rb?\+b?)['"]`;
const RECEIVER = String.raw`(Path\([^()\n]{1,200}\)|\b\w{1,40}|\))`;

/** The calls that plainly write, in Python, JavaScript, Ruby, Perl and PHP. Each captures its file. */
const WRITING_CALLS = [
  String.raw`\b(?:f?open|openSync)\(${ARGUMENT},${WRITING_MODE}`,
  String.raw`\b(?:writeFile|appendFile|writeTextFile|createWriteStream)(?:Sync)?\(${ARGUMENT}`,
  String.raw`\b(?:rmSync|unlinkSync|fs\.(?:rm|unlink)|os\.(?:remove|unlink)|rmtree)\(${ARGUMENT}`,
  String.raw`\b(?:Bun\.write|File\.(?:write|delete)|file_put_contents)\(${ARGUMENT}`,
  String.raw`\b(?:shutil\.(?:copy\w{0,4}|move)|os\.(?:rename|replace))\([^,\n]{1,200},${ARGUMENT}`,
  String.raw`\b(?:copyFile|rename|cp)Sync\([^,\n]{1,200},${ARGUMENT}`,
  String.raw`${RECEIVER}\.(?:write_text\(|write_bytes\(|unlink\(\)|open\(${WRITING_MODE})`,
  String.raw`\bopen[ (][^,\n]{1,40}, ?['"]>>?['"], ?(['"][^'"\n]{1,200}['"]|\$)`,
  String.raw`\b(inplace) ?= ?True\b(?<=fileinput.{0,200})`,
].map((source) => new RegExp(source, 'g'));

const TEXT = String.raw`(?:(?:pathlib\.)?Path\()?[rf]?['"\x60]([^'"\x60\n]{1,200})['"\x60]\)?`;
const LITERAL = new RegExp(`^${TEXT}$`);
const CONSTANT = new RegExp(String.raw`\b(\w{1,40}) ?= ?${TEXT}(?= ?(?:;|$))`, 'gm');

/** The files that a script plainly writes. Undefined stands for one whose name it works out. */
export function filesWrittenBy(script: string): (string | undefined)[] {
  const targets: string[] = [];
  // `matchAll` would copy each expression, which takes longer than a short script's search.
  for (const call of WRITING_CALLS) {
    for (let match; (match = call.exec(script));) targets.push(match[1]!.trim());
  }
  if (targets.length === 0) return [];
  const constants = new Map<string, string | undefined>();
  for (const [, name, text] of script.matchAll(CONSTANT)) {
    constants.set(name!, constants.has(name!) ? undefined : text);
  }
  return [...new Set(targets.map((target) => LITERAL.exec(target)?.[1] ?? constants.get(target)))];
}
