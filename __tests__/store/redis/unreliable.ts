/**
 * Puts a faulty network under an ioredis client. Its `state` is `up`, `cut`, `hanging` or
 * `losing answers`, and while it is `deaf` messages are only counted as `missed`.
 * `sent` has each script's arguments.
 */
export function unreliable(client) {
  const network = { state: 'up', deaf: false, missed: 0, sent: [] };
  for (const method of ['evalshaBuffer', 'evalBuffer']) {
    const send = client[method].bind(client);
    client[method] = async (script, keyCount, args) => {
      const { state } = network;
      if (state === 'cut') throw new Error('The network is cut.');
      if (state === 'hanging') return new Promise(() => {});
      network.sent.push(args);
      const answer = await send(script, keyCount, args);
      if (state === 'losing answers') throw new Error('The answer was lost.');
      return answer;
    };
  }
  const duplicate = client.duplicate.bind(client);
  client.duplicate = (...options) => {
    const connection = duplicate(...options);
    const emit = connection.emit.bind(connection);
    connection.emit = (event, ...rest) =>
      (event === 'message' && network.deaf && ++network.missed) || emit(event, ...rest);
    return connection;
  };
  return network;
}
