import { join } from 'node:path';
import { expect, jest, test } from '@jest/globals';
import { eventsOf, open, toolCall } from '../../mcp/support/wire.js';
import { describeRedis, until } from '../../support/redis.js';
import { useFleet } from './fleet.js';
import { connectMcp } from './mcp-client.js';

jest.setTimeout(90_000);

const steps = (from, to) => Array.from({ length: to - from + 1 }, (_, index) => from + index);
const summaryOf = (messages) =>
  messages.map(({ params, result }) => params?.progress ?? params?.data ?? result.content[0].text);

describeRedis('MCP streams on three processes', () => {
  const fleet = useFleet({ size: 3, app: join(__dirname, 'mcp-app.ts') });

  /** One session, as it is reached on each instance. */
  async function openSession() {
    const session = await open(`${fleet.one.url}/mcp`);
    return [fleet.one, fleet.two, fleet.three].map(({ url }) => session.at(`${url}/mcp`));
  }

  async function take(stream, count) {
    const messages = [];
    while (messages.length < count) messages.push(await stream.next());
    return summaryOf(messages);
  }

  test('a silent call that is cut is resumed elsewhere, even after its writer has gone', async () => {
    const [one, two] = await openSession();
    const reader = (await one.send(toolCall('slow'))).body.getReader();
    const [, id] = /^id: (.+)$/m.exec(Buffer.from((await reader.read()).value).toString());
    await reader.cancel();
    const resumed = await two.listen(id);
    fleet.one.release();
    expect(summaryOf(await resumed.rest())).toEqual(['one']);
    await fleet.one.kill();
    expect(summaryOf(await (await two.listen(id)).rest())).toEqual(['one']);
  });

  test('a call hops between readers and through an outage, with nothing lost or doubled', async () => {
    const [one, two, three] = await openSession();
    const first = eventsOf(await one.send(toolCall('count')));
    const seen = await take(first, 10);
    const second = await two.listen(first.lastEventId);
    seen.push(...(await take(second, 20)));
    const { lastEventId } = second;
    await fleet.two.kill();
    const third = await three.listen(lastEventId);
    seen.push(...(await take(third, 20)));

    await fleet.redis.server.stop();
    fleet.one.release();
    await fleet.redis.server.start();
    seen.push(...summaryOf(await third.rest()));
    expect(seen).toEqual([...steps(1, 100), 'one']);
  });

  test('a connected client gets its whole answer while Redis is down', async () => {
    const [one] = await openSession();
    const stream = eventsOf(await one.send(toolCall('count')));
    await take(stream, 50);
    await fleet.redis.server.stop();
    fleet.one.release();
    const rest = await stream.rest().finally(() => fleet.redis.server.start());
    expect(summaryOf(rest)).toEqual([...steps(51, 100), 'one']);
  });

  test("a writer's death fails the SDK client's call, which does not hang", async () => {
    const route = ({ method }) => (method === 'tools/call' ? fleet.one : fleet.two);
    const { client } = await connectMcp(route);
    let eventId;
    const options = { timeout: 80_000, onresumptiontoken: (id) => (eventId = id) };
    const call = client.callTool({ name: 'slow' }, undefined, options).catch((error) => error);
    await until(() => eventId);
    await fleet.one.kill();
    expect((await call).message).toMatch(/stopped before it answered/);
  });

  test('the GET stream hears every instance, and resumes on another after a kill', async () => {
    const [one, two, three] = await openSession();
    const first = await one.listen();
    await two.call('say');
    expect(await take(first, 1)).toEqual(['two']);
    await fleet.one.kill();
    await three.call('say');
    await two.call('say');

    const second = await three.listen(first.lastEventId);
    expect(await take(second, 2)).toEqual(['three', 'two']);
    await fleet.redis.server.stop();
    await two.call('say');
    await fleet.redis.server.start();
    expect(await take(second, 1)).toEqual(['two']);
  });
});
