// Reads bodies in a process of its own. /hold keeps each one until /release is called.
import express from 'express';
import { readJsonBody } from '../../lib/http/json-body.js';
import { defaultRunningWork } from '../../lib/registry/running-work.js';

const budget = { running: defaultRunningWork, maxBytes: 16 * 2 ** 20 };
const held = [];
const server = express()
  .post('/release', (_req, res) => {
    for (const release of held.splice(0)) release();
    res.end();
  })
  .post('/:action', async (req, res) => {
    const body = await readJsonBody(req, res, { ...budget, owner: req.get('X-Owner') });
    res.status(body.status ?? 200).flushHeaders();
    if (req.params.action === 'hold' && !body.code) await new Promise((done) => held.push(done));
    res.end(body.code ?? typeof body.value);
  })
  .listen(0, '127.0.0.1', () => process.send(server.address().port));
process.on('disconnect', () => process.exit());
