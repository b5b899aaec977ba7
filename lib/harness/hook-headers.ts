/** Names the event of a generated hook, for when its body is too large or too broken to say. */
export const EVENT_HEADER = 'x-hook-event';

/** How long a generated pre-tool hook waits for its answer. */
export const TIMEOUT_HEADER = 'x-hook-timeout-ms';
