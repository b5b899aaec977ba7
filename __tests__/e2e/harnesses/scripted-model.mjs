import express from 'express';
import { MODEL_APIS } from './model-apis.mjs';
import { listen } from './sandbox.mjs';

/**
 * Serves a model that follows scripts, in the APIs of all the harnesses.
 *
 * `scripts` maps a prompt to its turns, and a conversation follows the script whose prompt its
 * user said last. A turn is a tool call (see `drivers/`), a list of calls for one parallel batch,
 * text that ends the reply, or a function that makes one of those from the tool results so far.
 * After its last turn the model says "Done.".
 *
 * `conversations[prompt]` has what the model last saw: the tool `results`, the whole `request` as
 * text, and how many `requests` it has had.
 */
export async function scriptedModel(t, scripts) {
  const conversations = {};
  let replies = 0;

  async function nextTurn({ hasTools, words, results }, body) {
    const [prompt] = Object.keys(scripts)
      .filter((each) => words.includes(each))
      .sort((a, b) => words.lastIndexOf(b) - words.lastIndexOf(a));
    // A request with no tools is the harness's own, such as for a title.
    if (!hasTools || prompt === undefined) return undefined;
    const requests = (conversations[prompt]?.requests ?? 0) + 1;
    conversations[prompt] = { requests, results, request: JSON.stringify(body) };
    const turn = scripts[prompt][requests - 1];
    return typeof turn === 'function' ? turn(results) : turn;
  }

  async function reply(api, body, res) {
    const turn = (await nextTurn(api.read(body), body)) ?? 'Done.';
    const [calls, text] = typeof turn === 'string' ? [[], turn] : [[turn].flat(), undefined];
    res.type('text/event-stream');
    for (const event of api.events(calls, text, ++replies, body)) {
      res.write(`${event.type ? `event: ${event.type}\n` : ''}data: ${JSON.stringify(event)}\n\n`);
    }
    res.end();
  }

  const app = express().use(express.json({ limit: '32mb' }));
  app.post(/count_?tokens/i, (_req, res) => res.json({ input_tokens: 1, totalTokens: 1 }));
  for (const api of MODEL_APIS) app.post(api.path, (req, res) => reply(api, req.body, res));
  return { url: (await listen(t, app)).url, conversations };
}
