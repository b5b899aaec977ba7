import { z } from 'zod';
import { type Awaitable, isPending } from '../awaitable.js';
import type { Call, ToolCall } from './call.js';
import type { Decision } from './decision.js';

export type RuleResult = undefined | { deny: string } | { ask: string };

/**
 * Judges a call that the gates have let through. Returns nothing to let it pass.
 *
 * @example
 * const noSecrets: Rule = ({ paths }) =>
 *   paths.some((path) => path.endsWith('/.env')) ? { deny: 'Leave .env alone.' } : undefined;
 */
export type Rule = (call: ToolCall) => Awaitable<RuleResult | void>;

export interface RuleContext {
  timeoutMs: number;
  /** Calls the listener if the harness stops waiting, until the result is called. */
  onHangUp(listener: () => void): () => void;
  onError(error: unknown): void;
}

const resultSchema = z.strictObject({ deny: z.string().nullish(), ask: z.string().nullish() });

/** Runs the rules in order, under one deadline. The first deny wins, else the first ask. */
export function runRules(
  rules: readonly Rule[],
  call: Call,
  context: RuleContext,
): Awaitable<Decision | undefined> {
  let asked: Decision | undefined;
  let overdue = false;

  function fail(index: number, error: unknown): Decision {
    if (!overdue) context.onError(error);
    const reason = `The server's rule ${index + 1} failed, so this call is denied.`;
    return { action: 'deny', code: 'rule_failed', reason };
  }

  function heed(result: unknown, index: number): Awaitable<Decision | undefined> {
    if (overdue) return undefined;
    if (result === undefined || result === null) return runFrom(index + 1);
    const { data } = resultSchema.safeParse(result);
    if (!data)
      return fail(index, 'It returned neither undefined, { deny: text } nor { ask: text }.');
    if (typeof data.deny === 'string') return ruled('deny', data.deny);
    if (typeof data.ask === 'string') asked ??= ruled('ask', data.ask);
    return runFrom(index + 1);
  }

  function runFrom(index: number): Awaitable<Decision | undefined> {
    const rule = rules[index];
    if (!rule) return asked;
    let result: ReturnType<Rule>;
    try {
      result = rule(call);
    } catch (error) {
      return fail(index, error);
    }
    if (!isPending(result)) return heed(result, index);
    return Promise.resolve(result).then(
      (value) => heed(value, index),
      (error: unknown) => fail(index, error),
    );
  }

  const decision = runFrom(0);
  if (!isPending(decision)) return decision;
  return new Promise((resolve, reject) => {
    const stopListening = context.onHangUp(giveUp);
    const timer = setTimeout(giveUp, context.timeoutMs);
    function stopWaiting(): void {
      clearTimeout(timer);
      stopListening();
    }
    function giveUp(): void {
      overdue = true;
      stopWaiting();
      const reason = `The server's rules gave no answer in ${context.timeoutMs} ms (ruleTimeoutMs), so this call is denied.`;
      resolve({ action: 'deny', code: 'rule_timeout', reason });
      call.abort();
    }
    void Promise.resolve(decision).finally(stopWaiting).then(resolve, reject);
  });
}

/** Codex runs a tool whose deny has no reason. */
function ruled(action: 'deny' | 'ask', reason: string): Decision {
  return { action, code: 'rule', reason: reason.trim() || "A rule of the server's objects." };
}
