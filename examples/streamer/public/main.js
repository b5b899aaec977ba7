import { api, follow } from './api.js';
import { showDecision } from './decisions.js';
import { action, byId, element } from './dom.js';
import { createTranscript } from './transcript.js';

const AGENTS = { demo: 'Scripted demo agent', claude: 'Claude Code' };
const PROMPTS = {
  twice: 'Write a short note that says the release is on Friday.',
  drop: 'Count slowly from one to ten.',
  flood: 'Flood the search tool from one subagent, while another searches twice.',
  run: 'Run node --version.',
};

/** The session on show: `{ id, state, stream, transcript }`. */
let current;

function select(id) {
  current?.stream.close();
  current = undefined;
  history.replaceState(null, '', id ? `#session=${id}` : location.pathname);
  byId('decisions').replaceChildren();
  const transcript = createTranscript(byId('transcript'), (approvalId, approve) =>
    api('POST', `sessions/${id}/approvals/${approvalId}`, { approve }),
  );
  if (id) current = { id, transcript, stream: follow(id, handlersFor(id, transcript), showLink) };
  showState('idle');
}

function handlersFor(id, transcript) {
  const entering = (state, draw) => (data) => {
    draw?.(data);
    showState(state);
  };
  return {
    ...transcript,
    prompt: entering('running', transcript.prompt),
    done: entering('idle'),
    end: entering('ended', transcript.end),
    decision: (decision) => showDecision(byId('decisions'), decision),
    // What began in the gap may still be going on, so ask.
    gap(data) {
      transcript.gap(data);
      current.state = 'unknown';
      action(async () => {
        const { approvals } = await api('GET', `sessions/${id}/approvals`);
        const { state } = await api('GET', `sessions/${id}`);
        if (current?.transcript !== transcript) return;
        approvals.forEach(transcript.approval);
        if (current.state === 'unknown') showState(state);
      })();
    },
  };
}

function showLink(state = '') {
  const shown = { textContent: state, className: `pill ${state}`, hidden: !state };
  Object.assign(byId('connection'), shown);
}

let refreshTimer;

function showState(state) {
  if (current) current.state = state;
  // Not `disabled`, which would take the keyboard's focus away from the button just pressed.
  for (const id of ['send', ...Object.keys(PROMPTS)]) byId(id).ariaDisabled = state === 'running';
  byId('stop').ariaDisabled = state !== 'running';
  byId('delete').hidden = !current;
  refreshIn(50);
}

/** The list is polled: a browser allows a host only six connections, so each tab holds one. */
function refreshIn(delayMs) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => {
    refreshIn(5000);
    // The connection state already shows an outage.
    refresh().catch(() => {});
  }, delayMs);
}

async function refresh() {
  const { agent, sessions } = await api('GET', 'sessions').catch((error) => {
    if (error.status === 401) showSignIn();
    throw error;
  });
  byId('agent').textContent = AGENTS[agent];
  const focused = document.activeElement.id;
  byId('sessions').replaceChildren(...sessions.toReversed().map(sessionItem));
  if (focused.startsWith('session-')) byId(focused)?.focus({ preventScroll: true });
  return sessions;
}

function sessionItem({ id, title = 'New session', state, createdAt }) {
  const time = new Date(createdAt).toLocaleTimeString([], { timeStyle: 'short' });
  const status = element('small', state, `${state} · ${time}`);
  const button = element('button', '', element('b', '', title), ' ', status);
  button.id = `session-${id}`;
  button.ariaCurrent = id === current?.id;
  button.onclick = () => select(id);
  return element('li', '', button);
}

async function createSession() {
  const { id } = await api('POST', 'sessions', { idempotencyKey: crypto.randomUUID() });
  select(id);
}

/** Sends copies of one prompt under one key, in a new session if no live one is on show. */
async function send(input, copies = 1) {
  if (!current || current.state === 'ended') await createSession();
  byId('scroller').scrollTop = 0;
  const body = { input, idempotencyKey: crypto.randomUUID() };
  const post = () => api('POST', `sessions/${current.id}/input`, body);
  return Promise.all(Array.from({ length: copies }, post));
}

function showSignIn() {
  current?.stream.close();
  clearTimeout(refreshTimer);
  byId('app').hidden = true;
  byId('sign-in').hidden = false;
  byId('token').focus();
}

async function start(token) {
  const fragment = new URLSearchParams(location.hash.slice(1));
  // A fragment never reaches the server. Take the token out of the address bar all the same.
  token ??= fragment.get('token');
  history.replaceState(null, '', location.pathname);
  try {
    if (token) await api('POST', 'login', {}, { Authorization: `Bearer ${token.trim()}` });
    const sessions = await refresh();
    byId('sign-in').hidden = true;
    byId('app').hidden = false;
    select((sessions.find(({ id }) => id === fragment.get('session')) ?? sessions.at(-1))?.id);
  } catch (error) {
    showSignIn();
    if (token || error.status !== 401) throw error;
  }
}

function onPress(id, handler) {
  let busy = false;
  byId(id).onclick = action(async () => {
    if (busy || byId(id).ariaDisabled === 'true') return;
    busy = true;
    await handler().finally(() => (busy = false));
  });
}

onPress('new', () => createSession().then(() => byId('prompt').focus()));
onPress('stop', () => api('POST', `sessions/${current.id}/interrupt`));
onPress('delete', () => api('DELETE', `sessions/${current.id}`).then(() => start()));
onPress('flood', () => send(PROMPTS.flood));
onPress('run', () => send(PROMPTS.run));
onPress('send', async () => {
  if (!byId('composer').reportValidity()) return;
  await send(byId('prompt').value);
  byId('composer').reset();
});
onPress('twice', async () => {
  const replays = (await send(PROMPTS.twice, 2)).filter(({ replayed }) => replayed).length;
  current.transcript.note(`Sent twice with one key: ${2 - replays} ran, ${replays} replayed.`);
});
onPress('drop', async () => {
  await send(PROMPTS.drop);
  const { stream, transcript } = current;
  await new Promise((resolve) => setTimeout(resolve, 1400));
  if (current?.stream !== stream || current.state === 'ended') return;
  transcript.note('Connection dropped. The agent carries on.');
  stream.drop(2000, () => transcript.note('Resuming after the last event seen.'));
});

byId('prompt').onkeydown = (event) => {
  if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId('send').click();
};
byId('sign-in').onsubmit = action(() =>
  start(byId('token').value).then(() => byId('sign-in').reset()),
);
window.onhashchange = action(() => start());
action(() => start())();
