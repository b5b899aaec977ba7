import type { Request, Response } from 'express';
import { keyInBody } from '../key.js';
import { keyFinder } from './key-finder.js';
import { tapBody } from './tap.js';

/** What throws, or emits an error, on a response that has been sent. */
const WRITERS = [
  'setHeader',
  'setHeaders',
  'appendHeader',
  'removeHeader',
  'writeHead',
  'write',
  'end',
];

export interface HiddenKeyOutcomes {
  /** The body has shown no key so far. */
  pass(): void;
  /** May follow `pass`. The app's parser then never gets to the body's end. */
  refuse(): void;
  /** The key showed only once the app had parsed the body. */
  missed(): void;
}

/** Watches a body that is still unread, and has no key header, for a key on its way to the app. */
export function watchForHiddenKey(
  req: Request,
  res: Response,
  field: string,
  outcomes: HiddenKeyOutcomes,
): void {
  const finds = keyFinder(req.headers['content-type'] ?? '', field);
  let found = false;

  function look(chunk: Buffer): boolean {
    found ||= finds!(chunk);
    return true;
  }

  /** To the parser, this is a client that went away: something that each must handle already. */
  function withholdEnd(): boolean {
    if (!found || res.headersSent) return false;
    res.setHeader('Connection', 'close').once('close', () => req.destroy());
    outcomes.refuse();
    // The app may answer that abort, and a throw from one of its callbacks would end the process.
    for (const name of WRITERS) Object.assign(res, { [name]: () => res });
    return true;
  }

  if (finds) void tapBody(req, look, withholdEnd);
  if (found) return outcomes.refuse();
  res.once('close', () => {
    if (keyInBody(req.body, field) !== undefined) outcomes.missed();
  });
  outcomes.pass();
}
