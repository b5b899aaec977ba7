// The chat that `useChat` wraps, in a process of its own since `ai` is ESM-only.
import { AbstractChat, DefaultChatTransport } from 'ai';

class Chat extends AbstractChat {}

function show() {
  const answers = state.messages.filter(({ role }) => role === 'assistant');
  const texts = answers.map(({ parts }) => parts.map(({ text = '' }) => text).join(''));
  return { status: state.status, texts, error: state.error?.message };
}

const state = {
  status: 'ready',
  messages: [],
  snapshot: structuredClone,
  pushMessage: (message) => state.replaceMessage(state.messages.length, message),
  popMessage: () => state.messages.pop(),
  replaceMessage(at, message) {
    state.messages = state.messages.toSpliced(at, 1, message);
    process.send({ shown: show() });
  },
};
const transport = new DefaultChatTransport({ api: process.argv[2] });
let chat = new Chat({ id: 'c', state, transport });

const actions = {
  send: (text) => chat.sendMessage({ text }),
  resume: () => chat.resumeStream(),
  /** A page that is loaded again has the saved messages, and no part of the running answer. */
  reload() {
    state.messages = state.messages.filter(({ role }) => role === 'user');
    chat = new Chat({ id: 'c', state, transport });
    return chat.resumeStream();
  },
};

process.on('message', ({ number, action, text }) => {
  void actions[action](text).then(() => process.send({ number, shown: show() }));
});
process.on('disconnect', () => process.exit());
process.send({ shown: show() });
