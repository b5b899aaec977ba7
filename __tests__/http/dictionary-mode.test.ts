import { expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { floodGuard } from 'sessionward';
import { testRegistry } from '../support/registry.js';

test('a guard leaves req.url and res.sendDate as the app set them', async () => {
  const withoutDate = (_req, res, next) => {
    res.sendDate = false;
    next();
  };
  const guard = floodGuard({ registry: testRegistry().registry });
  const app = express().use('/api', withoutDate, guard, (req, res) => res.json(req.url));
  const { body, headers } = await request(app).get('/api/a?b=1');
  expect([body, headers.date]).toEqual(['/a?b=1', undefined]);
});
