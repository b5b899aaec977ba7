import type { IncomingMessage } from 'node:http';
import { types } from 'node:util';
import * as z from 'zod';
import { Refusal } from '../refusal.js';

const LOOPBACK_ORIGIN = /^https?:\/\/(?:localhost|127(?:\.\d{1,3}){3}|\[::1\])(?::\d+)?$/i;

export const FOREIGN_ORIGIN = new Refusal(
  'origin_not_allowed',
  'This Origin may not call this route. The server can list it in allowedOrigins.',
);

/**
 * The web pages that may call a route: origins, in which `*` stands for subdomains or for the port,
 * and regular expressions; or a function that decides.
 *
 * @example
 * allowedOrigins: ['https://app.example.com', 'https://*.example.com', 'http://localhost:*']
 */
export type AllowedOrigins = readonly (string | RegExp)[] | ((origin: string) => boolean);

const ORIGIN_PATTERN = /^([a-z][\w+.-]*:\/\/)(\*\.)?([^/*\s]+?)(:\*)?\/?$/i;

/** Undefined if the text is neither an origin nor a pattern of one. */
function patternOf(text: string): RegExp | undefined {
  const [, scheme, subdomains, authority, anyPort] = ORIGIN_PATTERN.exec(text.trim()) ?? [];
  if (!URL.canParse(`${scheme}${authority}`)) return undefined;
  const escaped = (plain: string) => plain.replace(/\W/g, '\\$&');
  const host = escaped(new URL(`${scheme}${authority}`).host);
  const [before, after] = [subdomains ? '(?:[\\w-]+\\.)+' : '', anyPort ? '(?::\\d+)?' : ''];
  return new RegExp(`^${escaped(scheme!)}${before}${host}${after}$`, 'i');
}

const EXPECTED =
  'expected a function, or a list of origins such as https://app.example.com, ' +
  'patterns such as https://*.example.com, and regular expressions';

/**
 * The routers' `allowedOrigins` option. Parsing it yields the check. Only browsers send `Origin`,
 * and it is never compared with `Host`, which a DNS rebinding page controls too.
 */
export const allowedOriginsOption = z
  .custom<AllowedOrigins>((given) => typeof given === 'function' || Array.isArray(given), EXPECTED)
  .optional()
  .transform((allowed = [LOOPBACK_ORIGIN], { issues }) => {
    const patterns: RegExp[] = [];
    for (const [index, input] of typeof allowed === 'function' ? [] : allowed.entries()) {
      const pattern = types.isRegExp(input) ? input : patternOf(String(input));
      if (pattern) patterns.push(pattern);
      else issues.push({ code: 'custom', message: EXPECTED, input, path: [index] });
    }
    return function allowsOrigin({ headers }: IncomingMessage, page = headers.origin): boolean {
      if (page === undefined) return true;
      // An async function's promise must not pass for a yes.
      if (typeof allowed === 'function') return (allowed(page) as unknown) === true;
      // Unlike `test`, this ignores where a global expression last matched.
      return patterns.some((pattern) => page.search(pattern) >= 0);
    };
  });

/**
 * The origin of the page behind a GET, for a route on which that changes state. An image, a frame,
 * a link or a form sends no `Origin`, may hide its `Referer`, and over plain HTTP has no Sec-Fetch
 * headers. No page can change the User-Agent that they send.
 */
export function pageBehind({ headers }: IncomingMessage): string | undefined {
  const { origin, referer = '', 'user-agent': agent = '' } = headers;
  // PowerShell's web client also calls itself Mozilla.
  const saysBrowser = agent.startsWith('Mozilla/') && !agent.includes('PowerShell/');
  if (origin !== undefined || !(saysBrowser || headers['sec-fetch-site'])) return origin;
  return URL.canParse(referer) ? new URL(referer).origin : 'null';
}
