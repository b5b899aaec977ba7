import { expect, test } from '@jest/globals';
import express from 'express';
import request from 'supertest';
import { floodGuard } from 'sessionward';
import { metricsRouter } from '../../examples/metrics.js';
import { testRegistry } from '../support/registry.js';

test('the prom-client recipe counts decisions and entries', async () => {
  const { registry } = testRegistry();
  const app = express().use('/metrics', metricsRouter(registry));
  const { record } = floodGuard({ registry, blockAfter: 1 });
  for (let call = 0; call < 3; call += 1) await record({ principal: 'ann' });

  const { text } = await request(app).get('/metrics').expect(200);
  expect(text).toContain('{part="flood",action="refuse",code="agent_limit_reached"} 2');
  expect(text).toContain('sessionward_entries{part="flood"} 2');
});
