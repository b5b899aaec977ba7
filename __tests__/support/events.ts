import { EventSourceParserStream } from 'eventsource-parser/stream';

/** Opens a stream of server-sent events that hold JSON. `take` reads some, or all that are left. */
export async function watchEvents(url, lastEventId) {
  const headers = lastEventId === undefined ? {} : { 'Last-Event-ID': lastEventId };
  const response = await fetch(url, { headers });
  const reader = response.body
    ?.pipeThrough(new TextDecoderStream())
    .pipeThrough(new EventSourceParserStream())
    .getReader();
  async function take(count = Infinity) {
    const events = [];
    while (events.length < count) {
      const { value, done } = await reader.read();
      if (done) break;
      events.push({ ...value, data: JSON.parse(value.data) });
    }
    return events;
  }
  return { response, take, leave: () => reader.cancel() };
}

export const dataOf = (events) => events.map(({ data }) => data);
