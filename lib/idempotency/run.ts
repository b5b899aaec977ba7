import { deserialize, serialize } from 'node:v8';
import type { CallerLike } from '../registry/caller.js';
import type { Claim } from './claim.js';
import { reportRefusal, reportReplay } from './events.js';
import { fingerprint } from './fingerprint.js';
import { checkKey } from './key.js';
import { type Admission, ledgerOf } from './ledger.js';
import type { IdempotencySettings } from './options.js';
import { type Refusal, refusal } from './refusals.js';
import { writeOf } from './write.js';

/** A replayed `value` is a structured clone of the first. */
export type RunResult<Value> = { outcome: 'ran' | 'replayed'; value: Value } | Refusal;

/** No request has this target, so its keys never meet those of a route. */
const TARGET = 'run';

export async function runOnce<Value>(
  settings: IdempotencySettings,
  source: CallerLike,
  givenKey: unknown,
  payload: unknown,
  work: () => Value | PromiseLike<Value>,
): Promise<RunResult<Value>> {
  const { core, required, bodyField } = settings;
  const caller = core.callers.callerOf(source);
  const key = checkKey(givenKey) ?? (required ? refusal('idempotency_key_missing') : undefined);
  if (key === undefined) return { outcome: 'ran', value: await work() };

  const admit = () => {
    if (typeof key === 'object') return key;
    const request = fingerprint('', payload, bodyField);
    if (request === undefined) return refusal('idempotency_body_too_deep');
    return ledgerOf(core).admit(writeOf(caller, TARGET, key, request), settings);
  };
  // An answer that is written in one step is never there to follow.
  const admission = (await admit()) as Exclude<Admission, { outcome: 'follow' }>;

  if (admission.outcome === 'claimed') {
    return { outcome: 'ran', value: await perform(admission.claim, work) };
  }
  if (admission.outcome === 'refused') {
    reportRefusal(core, admission, caller);
    return admission;
  }
  reportReplay(core, 'stored', caller);
  // Buffers in the value are views of these bytes, so each replay gets its own.
  return { outcome: 'replayed', value: deserialize(Buffer.from(admission.answer.body)) as Value };
}

async function perform<Value>(
  claim: Claim,
  work: () => Value | PromiseLike<Value>,
): Promise<Value> {
  // No connection says when the caller has gone, so `ttlMs` counts from the start.
  claim.abandon();
  let value: Value;
  try {
    value = await work();
  } catch (error) {
    await claim.release();
    throw error;
  }
  claim.accept('', true);
  try {
    claim.append(serialize(value), undefined, true);
  } catch {
    // The work is done, though its value cannot be cloned.
    claim.lose();
  }
  await claim.end();
  return value;
}
