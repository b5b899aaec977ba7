import { countRepeat, element, toolName } from './dom.js';

const MAX_ROWS = 200;
const GUARDS = {
  idempotency: 'idempotencyKey',
  turns: 'turnGuard',
  flood: 'floodGuard',
  harness: 'harnessGuard',
  mcp: 'mcpSessionRouter',
};

/** Puts one of the registry's decisions on top of the feed, or counts it if it is a repeat. */
export function showDecision(feed, { part, action, code, tool, agent }) {
  const details = [tool && toolName(tool), agent, action !== 'allow' && code.replaceAll('_', ' ')];
  const row = element(
    'li',
    '',
    element('span', `pill ${action}`, action),
    element('b', '', GUARDS[part]),
    element('span', 'count'),
    element('small', '', details.filter(Boolean).join(' · ')),
  );
  row.signature = row.textContent;

  // One looping call can alternate between two decisions.
  const twin = [...feed.children].slice(0, 2).find((each) => each.signature === row.signature);
  if (twin) countRepeat(twin.querySelector('.count'));
  else feed.prepend(row);
  feed.children[MAX_ROWS]?.remove();
}
