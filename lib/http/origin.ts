import type { IncomingMessage } from 'node:http';
import { z } from 'zod';
import { Refusal } from '../refusal.js';

const LOOPBACK_ORIGIN = /^https?:\/\/(?:localhost|127(?:\.\d{1,3}){3}|\[::1\])(?::\d+)?$/i;

export const FOREIGN_ORIGIN = new Refusal(
  'origin_not_allowed',
  'This Origin may not call this route. The server can list it in allowedOrigins.',
);

const origin = z
  .string()
  .regex(/^[a-z][\w+.-]*:\/\/[^/*\s]+\/?$/i, 'expected an origin, such as https://app.example.com')
  .refine((text) => URL.canParse(text), 'expected a valid host and port')
  .transform((text) => {
    const { protocol, host } = new URL(text);
    return `${protocol}//${host}`.toLowerCase();
  });

/**
 * The routers' `allowedOrigins` option. Parsing it yields the check. Only browsers send `Origin`,
 * and it is never compared with `Host`, which a DNS rebinding page controls too.
 */
export const allowedOriginsOption = z
  .array(origin)
  .optional()
  .transform((origins) => {
    const listed = origins && new Set(origins);
    return function allowsOrigin({ headers }: IncomingMessage, page = headers.origin): boolean {
      if (page === undefined) return true;
      return listed ? listed.has(page.toLowerCase()) : LOOPBACK_ORIGIN.test(page);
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
