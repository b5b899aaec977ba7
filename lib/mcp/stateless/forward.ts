import type { ServerResponse } from 'node:http';
import { sendJson } from '../../http/respond.js';
import { failure, type RequestId, responseJson, RpcCode } from '../protocol/messages.js';
import type { Reply } from '../protocol/reply.js';

const DATA = 'data: ';

/** Writes the SDK's web Response to the client, through a reply that may be streaming already. */
export async function forward(
  response: Response,
  reply: Reply,
  res: ServerResponse,
  id: RequestId | undefined,
): Promise<void> {
  if (response.headers.get('content-type')?.startsWith('text/event-stream')) {
    return forwardEvents(response.body!, reply);
  }
  const json = await response.text();
  if (response.status === 200) return reply.answer(json);
  if (res.headersSent) {
    const refused = failure(RpcCode.serverError, `Refused with status ${response.status}: ${json}`);
    return reply.answer(json.includes('"jsonrpc"') ? json : responseJson(id ?? 0, refused));
  }
  const challenge = response.headers.get('www-authenticate');
  if (challenge) res.setHeader('WWW-Authenticate', challenge);
  sendJson(res, response.status, json);
  reply.answer(undefined);
}

async function forwardEvents(body: ReadableStream<Uint8Array>, reply: Reply): Promise<void> {
  const decoder = new TextDecoder();
  let unfinished = '';
  /** A client that takes no stream gets the last message, which is the answer. */
  let unsent: string | undefined;
  for await (const chunk of body) {
    const lines = (unfinished + decoder.decode(chunk, { stream: true })).split('\n');
    unfinished = lines.pop()!;
    for (const line of lines.filter((each) => each.startsWith(DATA))) {
      const json = line.slice(DATA.length);
      const sending = reply.relate(json);
      unsent = sending ? undefined : json;
      await sending;
    }
  }
  reply.answer(unsent);
}
