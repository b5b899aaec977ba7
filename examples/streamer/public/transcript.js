import { onPress } from './actions.js';
import { countRepeat, element, messageSlot, toolName } from './dom.js';

const MAX_ROWS = 1000;
const END_REASONS = {
  idle: 'The session was idle for too long.',
  unresponsive: 'The agent ignored Stop, so the session was ended.',
  deleted: 'The session was deleted.',
  shutdown: 'The server shut down.',
};

/** Invisible characters could make a command read as a different one. */
const reveal = (text) =>
  text.replace(/[^\P{C}\n\t]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

/** Empties `root`, and returns a function that draws each kind of event in it. */
export function createTranscript(root, answerApproval) {
  const runningCalls = new Map();
  const cards = new Map();
  root.replaceChildren();

  function add(row, parent) {
    const list = runningCalls.get(parent)?.nested ?? root;
    list.append(row);
    if (list.childElementCount > MAX_ROWS) list.firstChild.remove();
  }

  const note = (text, tone = '') => add(element('p', `note ${tone}`, text));

  function tool({ id, name, input, parent }) {
    const counter = element('span', 'count');
    const title = element('div', 'call', element('b', '', toolName(name)), ' ');
    const nested = element('div', 'nested');
    const row = element('div', 'tool', title, nested);
    title.append(element('code', '', input), counter);
    runningCalls.set(id, { row, nested });
    add(row, parent);
  }

  function result({ id, ok, text }) {
    const { row, nested } = runningCalls.get(id) ?? {};
    if (!runningCalls.delete(id)) return;
    row.classList.add(ok ? 'good' : 'bad');
    row.append(element('pre', '', ok ? text : `Failed: ${text}`));
    // A loop would bury everything else, so a call that repeats the last one only counts.
    const previous = row.previousElementSibling;
    row.signature = nested.firstChild ? id : row.textContent;
    if (previous?.signature !== row.signature) return;
    countRepeat(previous.querySelector('.count'));
    row.remove();
  }

  function approval({ id, command, expiresAt }) {
    if (cards.has(id)) return;
    const clock = element('span', 'muted');
    const tick = () => {
      clock.textContent = `Expires in ${Math.max(0, Math.ceil((expiresAt - Date.now()) / 1000))} s`;
      if (clock.isConnected) setTimeout(tick, 250);
    };
    const message = messageSlot();
    const choices = [element('button', 'primary', 'Approve'), element('button', '', 'Deny')];
    onPress(choices[0], message, () => answerApproval(id, true));
    onPress(choices[1], message, () => answerApproval(id, false));
    const footer = element('footer', '', ...choices, clock, message);
    const heading = element('b', '', 'Run this command?');
    cards.set(id, footer);
    add(element('section', 'approval', heading, element('pre', '', reveal(command)), footer));
    // A screen reader should announce the card, and not each second.
    clock.role = 'timer';
    tick();
  }

  function settled({ id, outcome }) {
    const footer = cards.get(id);
    if (!cards.delete(id)) return;
    if (footer.contains(document.activeElement)) root.focus({ preventScroll: true });
    footer.parentElement.classList.add('settled');
    footer.replaceChildren(element('span', `pill ${outcome}`, outcome));
  }

  return {
    note,
    tool,
    result,
    approval,
    settled,
    prompt: ({ text }) => add(element('p', 'prompt', text)),
    text: ({ text, parent }) => add(element('p', 'text', text), parent),
    log: ({ text }) => add(element('pre', 'log', text)),
    interrupt: () => note('Stopped.'),
    gap: ({ missed }) => note(`${missed ?? 'Some'} earlier events are no longer kept.`),
    end: ({ reason, detail }) =>
      reason === 'crashed'
        ? note(`The session crashed. ${detail}`, 'bad')
        : note(END_REASONS[reason]),
  };
}
