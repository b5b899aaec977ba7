import { createHash } from 'node:crypto';
import type { IncomingMessage } from 'node:http';
import { drainUnread, tapBody } from './tap.js';

const BOUNDARY = /^multipart\/.*?;\s*boundary\s*=\s*(?:"([^"]+)"|([^\s;]+))/i;

interface BodyHash {
  update(chunk: Buffer): unknown;
  digest(encoding: 'base64url'): string;
}

/** The digest of a body that streams past to the handler. None of the body is kept. */
export class Upload {
  /** Undefined if the body never arrived whole. */
  readonly digest: Promise<string | undefined>;

  constructor(private readonly req: IncomingMessage) {
    const [, quoted, bare] = BOUNDARY.exec(req.headers['content-type'] ?? '') ?? [];
    const boundary = quoted ?? bare;
    const hash: BodyHash = boundary ? new MultipartHash(boundary) : createHash('sha256');
    const arrived = tapBody(req, (chunk) => {
      hash.update(chunk);
      return true;
    });
    this.digest = arrived.then((whole) => (whole ? hash.digest('base64url') : undefined));
  }

  /** The digest, once the handler has answered: perhaps without reading the body to its end. */
  finish(withinMs: number): Promise<string | undefined> {
    drainUnread(this.req);
    return new Promise((resolve) => {
      const deadline = setTimeout(resolve, withinMs, undefined).unref();
      void this.digest.then(resolve).then(() => clearTimeout(deadline));
    });
  }
}

/** Hashes the parts and where each ends, but not the boundary, which a retry picks afresh. */
class MultipartHash {
  readonly #content = createHash('sha256');
  readonly #cuts = createHash('sha256');
  readonly #delimiter: Buffer;
  /** What may be the start of a delimiter. The first one lacks its line break (RFC 2046 §5.1.1). */
  #tail = Buffer.from('\r\n');
  #length = 0;

  constructor(boundary: string) {
    this.#delimiter = Buffer.from(`\r\n--${boundary}`, 'latin1');
  }

  update(chunk: Buffer): void {
    const delimiter = this.#delimiter;
    const bytes = Buffer.concat([this.#tail, chunk]);
    let start = 0;
    for (let at; (at = bytes.indexOf(delimiter, start)) !== -1; start = at + delimiter.length) {
      this.#add(bytes.subarray(start, at));
      this.#cuts.update(`${this.#length},`);
    }
    const safe = Math.max(start, bytes.length - delimiter.length + 1);
    this.#add(bytes.subarray(start, safe));
    this.#tail = bytes.subarray(safe);
  }

  digest(encoding: 'base64url'): string {
    return this.#cuts.update(this.#content.update(this.#tail).digest()).digest(encoding);
  }

  #add(bytes: Buffer): void {
    this.#content.update(bytes);
    this.#length += bytes.length;
  }
}
