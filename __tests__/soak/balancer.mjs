import { once } from 'node:events';
import { Agent, createServer, request } from 'node:http';
import { pipeline } from 'node:stream';
import { buffer } from 'node:stream/consumers';

/**
 * A round-robin proxy with kept-alive connections. Nobody tells it of a shutdown. As nginx does, it
 * tries the next instance where a connection is refused, or an idle one turns out to be closed.
 */
export async function startBalancer() {
  const agent = new Agent({ keepAlive: true });
  const ports = [];
  let turn = 0;

  function forward(req, body, res) {
    const { method, url: path, headers } = req;
    const port = ports[turn++ % ports.length];
    const upstream = request({ host: '127.0.0.1', port, method, path, headers, agent }).end(body);
    const leave = () => res.writableFinished || upstream.destroy();
    res.on('close', leave);
    upstream.on('response', (answer) => {
      const { connection: _connection, 'keep-alive': _keepAlive, ...passed } = answer.headers;
      res.writeHead(answer.statusCode, passed).flushHeaders();
      pipeline(answer, res, () => {});
    });
    upstream.on('error', ({ code }) => {
      res.off('close', leave);
      if (res.headersSent || res.destroyed) res.destroy();
      else if (code === 'ECONNREFUSED' || upstream.reusedSocket) forward(req, body, res);
      // The listener closed with this connection in its queue, so no instance ever read it.
      else if (code === 'ECONNRESET') forward(req, body, res);
      else res.writeHead(502).end();
    });
  }

  const server = createServer({ keepAliveTimeout: 0 }, (req, res) => {
    buffer(req).then(
      (body) => forward(req, body, res),
      () => res.destroy(),
    );
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return {
    port: server.address().port,
    add: (port) => ports.push(port),
    remove: (port) => ports.splice(ports.indexOf(port), 1),
    close() {
      server.close().closeAllConnections();
      agent.destroy();
    },
  };
}
