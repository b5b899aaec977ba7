// Prints how much heap a session takes that was begun by a request of 14 kB.
import { once } from 'node:events';
import express from 'express';
import { harnessGuard } from '../../lib/index.js';

const SESSIONS = 600;
const gates = [{ name: 'g', blocks: [{ kind: 'write' }], openedBy: [{ tool: 'a_long*' }] }];

async function main() {
  const server = express().use(harnessGuard({ gates })).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const url = `http://127.0.0.1:${server.address().port}/check`;

  async function heapAfter(round) {
    for (let serial = 0; serial < SESSIONS; serial++) {
      const name = `a_long_enough_name_${round}_${serial}`;
      const fields = { session_id: name, agent_id: name, call_id: name, harness: name, cwd: name };
      const padding = ' '.repeat(14_000);
      const query = new URLSearchParams({ ...fields, tool: name, padding });
      const body = JSON.stringify({ ...fields, tool: name + padding });
      const response = await (serial % 2
        ? fetch(url, { method: 'POST', body })
        : fetch(`${url}?${query}`));
      if (!(await response.json()).allow) throw new Error('A call was denied.');
    }
    globalThis.gc();
    await new Promise(setImmediate);
    globalThis.gc();
    return process.memoryUsage().heapUsed;
  }
  const warm = await heapAfter('warm');
  console.log(String(((await heapAfter('weighed')) - warm) / SESSIONS));
  server.close().closeAllConnections();
}
void main();
