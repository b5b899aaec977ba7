import { MockLanguageModelV4 } from 'ai/test';

/** A model that says its first words at once, and its last once it is `released`. */
export function twoPartModel({ first, released, onCall }) {
  async function* parts() {
    yield { type: 'text-start', id: 't' };
    yield { type: 'text-delta', id: 't', delta: first };
    await released;
    yield { type: 'text-delta', id: 't', delta: 'last words' };
    yield { type: 'text-end', id: 't' };
    const usage = { inputTokens: { total: 1 }, outputTokens: { total: 4 } };
    yield { type: 'finish', finishReason: { unified: 'stop' }, usage };
  }
  return new MockLanguageModelV4({
    async doStream(call) {
      onCall(call);
      return { stream: ReadableStream.from(parts()) };
    },
  });
}
