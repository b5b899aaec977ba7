// The parser reads the rest of the text again for each bracket that is left open, and cannot be
// stopped once it has begun. So what a text may cost it is worked out first.

/** Ends before a bracket that may open an expansion, or after a `<<`. A line may continue in either. */
const OPENER = /[$<>](?:\\\n)*(?=\()|\$(?:\\\n)*(?=[{[])|<(?:(?:\\\n)*<)+/g;
/** What opens, closes or hides a bracket. A `<<` comes with its delimiter, if that ends the line. */
const TOKEN =
  /\\.|<<<|<< ?(['"]?)(\w+)\1(?=\n)|<[<\\]|\$\$?[({['\\]|[()\]}"'`]|(?<![\w{$])#|\bcase\s/gs;
const CLOSERS: Record<string, string> = { '(': ')', '{': '}', '[': ']', '"': '"' };
const OPENS = /^(?:"|\$[({[])$/;
/** Between parentheses, a comment, a `case` or any other here-document may hide the closing one. */
const OBSCURES = /^(?:#|case|<.$|<<[^<])/;
const PLAIN_DELIMITER = /-? ?(['"]?)\w+\1\s/y;
const MAX_NESTING = 16;
/** The parser looks through a command's earlier here-documents at each, but that is quick. */
const DOCUMENTS_PER_CHARACTER = 16;

/** How many characters the parser may scan for this text. It stops counting past `limit`. */
export function costToParse(text: string, limit: number): number {
  let cost = text.length;
  let unclosed = 0;
  let documents = 0;
  OPENER.lastIndex = 0;
  while (cost <= limit && OPENER.test(text)) {
    const at = OPENER.lastIndex;
    if (/[({[]/.test(text.charAt(at))) {
      const end = endOfBrackets(text, at);
      if (end === undefined) unclosed++;
      cost += (end ?? text.length) - at;
    } else {
      // A delimiter may hold brackets, which each open one around it reads again.
      PLAIN_DELIMITER.lastIndex = at;
      if (!PLAIN_DELIMITER.test(text)) cost += unclosed * (text.length - at);
      cost += ++documents / DOCUMENTS_PER_CHARACTER;
    }
  }
  return cost;
}

/** Where the bracket at `start` is closed, if that is plain to see. */
function endOfBrackets(text: string, start: number): number | undefined {
  const expected = [CLOSERS[text[start]!]];
  TOKEN.lastIndex = start + 1;
  for (let match; expected.length <= MAX_NESTING && (match = TOKEN.exec(text));) {
    const [token, , delimiter] = match;
    const inner = expected.at(-1);
    if (token === inner) {
      expected.pop();
      if (expected.length === 0) return TOKEN.lastIndex;
    } else if (OPENS.test(token) || (token === '(' && inner === ')')) {
      expected.push(CLOSERS[token.at(-1)!]);
    } else if (token === '`' || (token === "'" && inner !== '"') || (delimiter && inner === ')')) {
      const closer = delimiter ? `\n${delimiter}` : token;
      const end = text.indexOf(closer, TOKEN.lastIndex);
      if (end < 0 || (token === '`' && text[end - 1] === '\\')) return undefined;
      TOKEN.lastIndex = end + closer.length;
      if (delimiter && text[TOKEN.lastIndex] !== '\n') return undefined;
    } else if (token[0] === '$' || (inner === ')' && OBSCURES.test(token))) {
      return undefined;
    }
  }
  return undefined;
}
