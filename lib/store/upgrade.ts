import type { IncomingMessage } from 'node:http';
import type { Records } from './contract.js';

/**
 * A store brings an earlier release's data into today's format as it is asked for. These tell it
 * what it cannot work out alone, where that release gave something another owner or name.
 */
export interface Upgrade {
  noteRequest(req: IncomingMessage, owner: string): void;
  /** `name` is what events call the flood guard. */
  noteGuard(guard: { id: string; name: string; named: boolean }): void;
  /** Call these just before the record is looked for. False means that the store is down. */
  adoptWrite(
    write: { session: string | undefined; target: string; key: string },
    to: RecordName,
  ): Promise<boolean>;
  adoptMcpSession(session: { id: string; mount: string }, to: RecordName): Promise<boolean>;
}

export interface RecordName {
  records: Records;
  owner: string;
  key: string;
}
