import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http';

/** Cookies, hop-by-hop fields (RFC 9110 §7.6.1), and fields that describe the moment. */
const NEVER_REPLAYED =
  /^(?:set-cookie2?|connection|keep-alive|te|trailer|transfer-encoding|upgrade|date)$|^(?:proxy-|(?:x-)?ratelimit)/;

/** The status, its phrase, and the handler's headers. Null stands for one that it removed. */
type Head = [number, string, [string, OutgoingHttpHeader | null][]];

/** A response's status and headers, with what its handler passed to `writeHead` taken in. */
export interface ResponseHead {
  status: number;
  phrase: string;
  headers: OutgoingHttpHeaders;
}

export function headOf(res: ServerResponse, writeHeadArguments: unknown[] = []): ResponseHead {
  const [status = res.statusCode, second, third] = writeHeadArguments;
  const headers = res.getHeaders();
  const given = typeof second === 'string' ? third : (third ?? second);
  if (given) Object.assign(headers, byName(given));
  const own = hasPhrase(res) ? res.statusMessage : undefined;
  const phrase = typeof second === 'string' ? second : (own ?? '');
  return { status: Number(status), phrase, headers };
}

/** Keeps only what differs from `earlier`, the headers that were set before the handler ran. */
export function encodeHead(
  { status, phrase, headers }: ResponseHead,
  earlier: OutgoingHttpHeaders,
): string {
  const hopByHop = headers.connection
    ?.toString()
    .toLowerCase()
    .split(/\s*,\s*/);
  const kept: Head[2] = [];
  for (const name of Object.keys(headers)) {
    const value = headers[name]!;
    const skipped =
      value === earlier[name] || NEVER_REPLAYED.test(name) || hopByHop?.includes(name);
    if (!skipped) kept.push([name, value]);
  }
  for (const name of Object.keys(earlier)) if (!(name in headers)) kept.push([name, null]);
  return JSON.stringify([status, phrase, kept] satisfies Head);
}

export function replayHead(res: ServerResponse, encoded: string): void {
  const [status, phrase, headers] = JSON.parse(encoded) as Head;
  res.statusCode = status;
  if (phrase && hasPhrase(res)) res.statusMessage = phrase;
  for (const [name, value] of headers) {
    if (value === null) res.removeHeader(name);
    else res.setHeader(name, value);
  }
}

/** The coding that was picked to suit the request's `Accept-Encoding`, as compression() does. */
export function negotiatedCoding(headers: OutgoingHttpHeaders): string | undefined {
  const coding = headers['content-encoding']?.toString();
  return coding && /accept-encoding/i.test(String(headers.vary)) ? coding : undefined;
}

export function hasBody(res: ServerResponse, status: number): boolean {
  return status !== 204 && status !== 304 && res.req.method !== 'HEAD';
}

/** HTTP/2 has none, and Node warns whoever asks for it. */
function hasPhrase(res: ServerResponse): boolean {
  return res.req.httpVersionMajor !== 2;
}

/** `writeHead` takes an object, a list of pairs, or names and values in one flat list. */
function byName(given: object): OutgoingHttpHeaders {
  const list: unknown[] = Array.isArray(given) ? given : Object.entries(given);
  const flat = Array.isArray(list[0]) ? list.flat() : list;
  const headers: Record<string, string[]> = Object.create(null);
  for (let at = 0; at < flat.length; at += 2) {
    (headers[String(flat[at]).toLowerCase()] ??= []).push(...[flat[at + 1]].flat().map(String));
  }
  // Middleware such as compression() expects a lone value to be a string.
  return Object.fromEntries(
    Object.entries(headers).map(([name, values]) => [name, values.length > 1 ? values : values[0]]),
  );
}
