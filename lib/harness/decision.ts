/** The answer to a pre-tool event, before a dialect words it. */
export type Decision =
  | { action: 'allow'; nudge?: string | undefined }
  | {
      action: 'deny' | 'ask';
      code: import('../codes.js').DecisionCode;
      reason: string;
      gate?: string;
      hint?: string;
    };

export const ALLOW: Decision = { action: 'allow' };

/** A deny or an ask in one text, as the model reads it. */
export function wordsOf({ reason, hint }: { reason: string; hint?: string }): string {
  return hint === undefined ? reason : `${reason} ${hint}`;
}

/** A window has one nudge, so a denial carries it too. */
export function withNudge(decision: Decision, nudge: string | undefined): Decision {
  if (nudge === undefined) return decision;
  if (decision.action === 'allow') return { action: 'allow', nudge };
  return { ...decision, hint: decision.hint ? `${decision.hint} ${nudge}` : nudge };
}
