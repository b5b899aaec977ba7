/**
 * Puts a faulty network under an ioredis client. Its `state` is `up`, `cut`, `hanging` or
 * `losing answers`, for all scripts or `only` for those that match a pattern. While it is `deaf`,
 * messages are only counted as `missed`.
 * `sent` has each script's arguments. `hold(pattern)` keeps the scripts that match from Redis, and
 * counts them as `held`, until the function that it returns is called.
 */
export function unreliable(client) {
  const network = { state: 'up', deaf: false, missed: 0, sent: [], held: 0 };
  let holding;
  network.hold = (pattern) => {
    let release;
    holding = { pattern, released: new Promise((resolve) => (release = resolve)) };
    return release;
  };
  for (const method of ['evalshaBuffer', 'evalBuffer']) {
    const send = client[method].bind(client);
    client[method] = async (script, keyCount, args) => {
      const state = network.only?.test(args) === false ? 'up' : network.state;
      if (state === 'cut') throw new Error('The network is cut.');
      if (state === 'hanging') return new Promise(() => {});
      if (holding?.pattern.test(args) && ++network.held) await holding.released;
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
