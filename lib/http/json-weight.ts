/** What V8 needs for each part of a parsed value. A key such as "30" brings an array as long. */
const WEIGHT = { character: 2, member: 16, key: 40, container: 64, firstIndex: 320 };
const BACKSLASH = 0x5c;
/** Bounded, since each repeat of the group takes room on the expression's stack. */
const PART_OF_STRING = /[^"\\]*(?:\\.[^"\\]*){0,1000}/sy;

/**
 * About how many bytes of heap a parsed value takes, which for `[{},{},…]` is over twenty times the
 * length of its text. It stops counting past `limit`.
 */
export function weighValue(root: unknown, limit: number): number {
  const containers: object[] = [];
  let weight = 0;
  const add = (value: unknown) => {
    weight += WEIGHT.member;
    if (typeof value === 'string') weight += WEIGHT.character * value.length;
    else if (typeof value === 'object' && value !== null) containers.push(value);
  };
  add(root);
  for (let next; weight <= limit && (next = containers.pop()); weight += WEIGHT.container) {
    if (Array.isArray(next)) {
      next.forEach(add);
      continue;
    }
    let indexed = false;
    for (const key in next) {
      const isFirstIndex: boolean = !indexed && isDigit(key[0]!);
      weight += WEIGHT.character * key.length + (isFirstIndex ? WEIGHT.firstIndex : WEIGHT.key);
      indexed ||= isFirstIndex;
      add((next as Record<string, unknown>)[key]);
    }
  }
  return weight;
}

/** The same for text that is yet to be parsed. */
export function weighText(json: string, limit: number): number {
  let weight = 0;
  let opening = 0;
  let indexed = false;
  for (let at = 0; at < json.length && weight <= limit; at++) {
    const character = json[at];
    if (character === '"') {
      opening = at;
      at = endOfString(json, at);
      weight += WEIGHT.character * (at - opening);
    } else if (character === ',') weight += WEIGHT.member;
    else if (character === '{' || character === '[') {
      weight += WEIGHT.container;
      indexed = false;
    } else if (character === ':') {
      const isIndex = isDigit(json[opening + 1]!) || json[opening + 1] === '\\';
      weight += isIndex && !indexed ? WEIGHT.firstIndex : WEIGHT.key;
      indexed ||= isIndex;
    } else if (character === '}') indexed = false;
  }
  return weight;
}

function isDigit(character: string): boolean {
  return character >= '0' && character <= '9';
}

function endOfString(json: string, opening: number): number {
  let escaped = 0;
  for (let at = json.indexOf('"', opening + 1); at > 0; at = json.indexOf('"', at + 1)) {
    let before = at - 1;
    while (json.charCodeAt(before) === BACKSLASH) before--;
    if ((at - before) % 2 === 1) return at;
    // Where quotes are close together, one scan is faster than a search for each.
    if (++escaped > 32 && at - opening < 16 * escaped) return scanToEndOfString(json, at + 1);
  }
  return json.length;
}

function scanToEndOfString(json: string, from: number): number {
  let at = from;
  while (json[at] !== '"') {
    PART_OF_STRING.lastIndex = at;
    PART_OF_STRING.test(json);
    if (PART_OF_STRING.lastIndex === at) return json.length;
    at = PART_OF_STRING.lastIndex;
  }
  return at;
}
