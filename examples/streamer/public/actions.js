import { element } from './dom.js';

/** The failure that each message slot shows. */
const failures = new Map();

/**
 * Gives a button its three states. It is busy while `work` runs and takes no second press. Then
 * `slot` shows the text that `work` returned, if any, or why it failed.
 */
export function onPress(button, slot, work) {
  button.onclick = async (event) => {
    event.preventDefault();
    // The second half of a double click may land on whatever has moved under the pointer.
    if (event.detail > 1 || button.ariaBusy === 'true' || button.ariaDisabled === 'true') return;
    clear(slot);
    button.ariaBusy = true;
    try {
      const done = await work();
      if (done) say(slot, done, 'done');
    } catch (error) {
      fail(slot, error);
    } finally {
      button.ariaBusy = false;
    }
  };
}

export function fail(slot, error) {
  say(slot, error.message, 'failed');
  failures.set(slot, error);
  if (error.status !== 429) return;
  setTimeout(() => clearIf((shown) => shown === error), error.retryAt - Date.now());
}

export function clear(slot) {
  failures.delete(slot);
  slot.replaceChildren();
}

/** Takes down each failure whose cause has passed. */
export function clearIf(hasPassed) {
  for (const [slot, error] of failures) if (!slot.isConnected || hasPassed(error)) clear(slot);
}

function say(slot, text, tone) {
  failures.delete(slot);
  const dismiss = element('button', '', '×');
  Object.assign(dismiss, { type: 'button', ariaLabel: 'Dismiss', onclick: () => clear(slot) });
  slot.replaceChildren(element('p', tone, element('span', '', text), dismiss));
}
