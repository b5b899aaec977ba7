// A stand-in for a model, so that the examples need no API key. Replace it with a provider's.
import { setTimeout as sleep } from 'node:timers/promises';
import { MockLanguageModelV4 } from 'ai/test';

const WORD_MS = Number(process.env.WORD_MS ?? 200);
const REMARK =
  'I answer slowly, so that you have time to drop the connection, resume this turn, or stop it.';

type Call = Parameters<MockLanguageModelV4['doStream']>[0];
type Stream = Awaited<ReturnType<MockLanguageModelV4['doStream']>>['stream'];
type Part = Stream extends ReadableStream<infer Each> ? Each : never;

/** Repeats the last message, one word at a time. It counts each word as one token. */
export const model = new MockLanguageModelV4({
  doStream: async (call) => ({ stream: streamOf(answer(call)) }),
});

async function* answer({ prompt, abortSignal }: Call): AsyncGenerator<Part> {
  const messages = prompt.map(({ content }) =>
    typeof content === 'string'
      ? content
      : content.map((part) => (part.type === 'text' ? part.text : '')).join(' '),
  );
  const words = wordsOf(`You said: "${messages.at(-1)}". ${REMARK}`);

  yield { type: 'text-start', id: 'text' };
  for (const delta of words) {
    await sleep(WORD_MS, undefined, { signal: abortSignal });
    yield { type: 'text-delta', id: 'text', delta };
  }
  yield { type: 'text-end', id: 'text' };

  const [input, output] = [wordsOf(messages.join(' ')).length, words.length];
  yield {
    type: 'finish',
    finishReason: { unified: 'stop', raw: undefined },
    usage: {
      inputTokens: { total: input, noCache: input, cacheRead: 0, cacheWrite: 0 },
      outputTokens: { total: output, text: output, reasoning: 0 },
    },
  };
}

function wordsOf(text: string): string[] {
  return text.match(/\S+\s*/g) ?? [];
}

function streamOf(parts: AsyncGenerator<Part>): Stream {
  return new ReadableStream({
    async pull(controller) {
      const { done, value } = await parts.next();
      if (done) controller.close();
      else controller.enqueue(value);
    },
  });
}
