/** The path, and the query in order of name. Values of one name keep their order. */
export function splitUrl(url: string): [string, string] {
  const at = url.indexOf('?');
  if (at === -1) return [url, ''];
  const pairs = url
    .slice(at + 1)
    .split('&')
    .map((pair) => ({ pair, name: pair.split(/[=[]|%5B/i, 1)[0]! }))
    .sort((a, b) => Number(a.name > b.name) - Number(a.name < b.name));
  return [url.slice(0, at), pairs.map(({ pair }) => pair).join('&')];
}
