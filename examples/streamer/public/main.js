// What each button does.
import { clear, fail, onPress } from './actions.js';
import { api, isUnsettled, write } from './api.js';
import { byId, element, messageSlot } from './dom.js';
import { onSignIn, signInByLink } from './sign-in.js';
import { current, isBusy, isOver, refresh, select } from './view.js';

const PROMPTS = {
  twice: 'Write a short note that says the release is on Friday.',
  drop: 'Count slowly from one to ten.',
  flood: 'Flood the search tool from one subagent, while another searches twice.',
  run: 'Run node --version.',
};

const box = byId('prompt');
const inputOf = ({ id }) => `sessions/${id}/input`;
const press = (id, slot, work) => onPress(byId(id), byId(`${slot}-message`), work);
const replayNote = (what, { replayed }) =>
  replayed && `That ${what} had already arrived. Its answer was replayed, and nothing ran twice.`;

async function createSession() {
  const answer = await write('sessions');
  await select(answer.id);
  return answer;
}

/** The session on show, or a new one if that is over. A retry goes where its first try went. */
async function sessionFor(input) {
  const usable = current && (!isOver(current) || isUnsettled(inputOf(current), { input }));
  if (!usable) await createSession();
  byId('scroller').scrollTop = 0;
  return current;
}

async function send(session, input) {
  try {
    return await write(inputOf(session), { input });
  } catch (error) {
    // The page must know of the turn that is in the way, to see when it ends.
    if (error.status) await refresh();
    throw error;
  }
}

/** Keeps a failed prompt that cannot go back into the box, with the session that it was for. */
function setAside(session, input, error) {
  const [again, discard] = [element('button', '', 'Try again'), element('button', '', 'Discard')];
  const message = messageSlot();
  const row = element('div', 'unsent', element('q', '', input), again, discard, message);
  onPress(discard, message, () => row.remove());
  onPress(again, message, async () => {
    session ??= await sessionFor(input);
    const answer = await send(session, input).catch((refusal) => {
      if (refusal.status === 404 || refusal.status === 410) session = undefined;
      throw refusal;
    });
    row.remove();
    if (answer.replayed && current?.id === session.id) {
      current.transcript.note(replayNote('prompt', answer));
    }
  });
  byId('unsent').append(row);
  fail(message, error);
}

press('send', 'send', async () => {
  const input = box.value;
  if (!input.trim()) throw new Error('Type a prompt first.');
  // The box is emptied now, and never later, when it may hold the next prompt.
  box.value = '';
  let session;
  try {
    session = await sessionFor(input);
    return replayNote('prompt', await send(session, input));
  } catch (error) {
    if (box.value || (session && session.id !== current?.id)) {
      return setAside(session, input, error);
    }
    box.value = input;
    throw error;
  }
});
box.oninput = () => clear(byId('send-message'));
box.onkeydown = (event) => {
  if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId('send').click();
};

press('new', 'new', async () => {
  const answer = await createSession();
  box.focus();
  return replayNote('request', answer);
});
press('stop', 'send', async () => {
  await api('POST', `sessions/${current.id}/interrupt`).catch((error) => {
    throw Object.assign(error, { ofTurn: true });
  });
  await refresh();
});

press('delete', 'delete', () => {
  byId('confirm-title').textContent = current.title ?? 'Empty session';
  byId('really-delete').value = current.id;
  byId('confirm').showModal();
});
// The transcript stays on show, so that no other session slides under the pointer.
press('really-delete', 'delete', async () => {
  await api('DELETE', `sessions/${byId('really-delete').value}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
  await refresh();
  byId('confirm').close();
});

/** Each demo sends its prompt, and stays busy until the page shows the turn. */
function demo(id, play = send) {
  press(id, 'demo', async () => {
    const answer = await play(await sessionFor(PROMPTS[id]), PROMPTS[id]);
    await refresh();
    return answer && replayNote('prompt', answer);
  });
}
demo('flood');
demo('run');
demo('twice', async (session, input) => {
  const answers = await Promise.all([send(session, input), send(session, input)]);
  const replays = answers.filter(({ replayed }) => replayed).length;
  if (current !== session) return;
  session.transcript.note(`Sent twice with one key: ${2 - replays} ran, ${replays} replayed.`);
});
demo('drop', async (session, input) => {
  const answer = await send(session, input);
  setTimeout(() => {
    if (current !== session || !isBusy(session)) return;
    session.transcript.note('Connection dropped. The agent carries on.');
    session.stream.drop(() => session.transcript.note('Resuming after the last event seen.'));
  }, 1400);
  return answer;
});

async function start() {
  await signInByLink();
  const linked = /^#session=([\w-]+)$/.exec(location.hash)?.[1];
  await (linked ? select(linked) : refresh());
}
onSignIn(start);
window.onhashchange = start;
await start();
