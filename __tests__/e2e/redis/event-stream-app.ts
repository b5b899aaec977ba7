import express from 'express';
import { eventStream } from 'sessionward';

export function buildApp({ name, registry }) {
  const streamOf = (req) => eventStream({ registry, id: req.params.id });
  return express()
    .use(express.json())
    .get('/events/:id', (req, res) => streamOf(req).serve(req, res))
    .post('/events/:id', (req, res) => {
      for (const line of req.body.lines) streamOf(req).send('line', `${name} ${line}`);
      res.json({});
    })
    .post('/events/:id/delete', async (req, res) => {
      streamOf(req).send('line', 'on its way');
      await streamOf(req).delete();
      res.json({});
    })
    .post('/events/:id/end', (req, res) => res.json({ ended: streamOf(req).end('end') }));
}
