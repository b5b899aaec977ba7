/** What `GET /state` and the snapshot show of one harness session. Times are in milliseconds. */
export interface HarnessSessionState {
  owner: string;
  session: string;
  harness?: string | undefined;
  /** Where the session began. */
  cwd?: string | undefined;
  startedAt?: number | undefined;
  /** Set from the harness's end event until the session is resumed. */
  endedAt?: number | undefined;
  /** `openedBy` is a tool's name, a matcher's `command`, or "mark". */
  openGates: { name: string; agent?: string | undefined; openedAt: number; openedBy: string }[];
  lastCheck?: { at: number; tool: string } | undefined;
  lastBlock?: { at: number; tool: string; code: string; gate?: string | undefined } | undefined;
  blockCount: number;
}
