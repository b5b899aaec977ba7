import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import type { Request } from 'express';

interface MulterFile {
  fieldname?: string;
  originalname?: string;
  mimetype?: string;
  buffer?: Buffer;
  destination?: string;
  path?: string;
}

interface WithFiles {
  file?: MulterFile;
  files?: MulterFile[] | Record<string, MulterFile | MulterFile[]>;
}

/**
 * What identifies the files that multer took out of the body, without the names that it made up.
 * Undefined if their content went where we cannot read it.
 */
export async function describeFiles(req: Request): Promise<unknown[] | undefined> {
  const { file, files = [] } = req as WithFiles;
  const described = [];
  for (const each of [file ?? [], ...Object.values(files)].flat()) {
    const content = each.buffer ?? (await digestOnDisk(each));
    if (content === undefined) return undefined;
    described.push([each.fieldname, each.originalname, each.mimetype, content]);
  }
  return described;
}

async function digestOnDisk({ destination, path }: MulterFile): Promise<string | undefined> {
  // Cloud storage engines also set `path`, to a URL.
  if (destination === undefined || path === undefined) return undefined;
  const hash = createHash('sha256');
  await pipeline(createReadStream(path), hash);
  return (hash.read() as Buffer).toString('base64url');
}
