import Anthropic from '@anthropic-ai/sdk';
import { describe, expect, test } from '@jest/globals';
import express from 'express';
import OpenAI from 'openai';
import Stripe from 'stripe';
import { guardedApp } from './guarded-app.js';

const apiKey = 'sk_test_dummy';
const keyed = { headers: { 'Idempotency-Key': 'k' } };

const CLIENTS = {
  stripe(url, name, options = { idempotencyKey: 'k' }) {
    const { hostname: host, port } = new URL(url);
    const stripe = new Stripe(apiKey, { host, port, protocol: 'http', telemetry: false });
    return stripe.customers.create({ name }, options);
  },
  openai: (baseURL, input) => new OpenAI({ apiKey, baseURL }).responses.create({ input }, keyed),
  '@anthropic-ai/sdk': (baseURL, content) =>
    new Anthropic({ apiKey, authToken: null, baseURL }).messages.create(
      { model: 'any', max_tokens: 1, messages: [{ role: 'user', content }] },
      keyed,
    ),
};

/** A server whose first response is lost on the way, after the write has been made. */
async function lossyApp(options) {
  const requests = [];
  const count = (req, _res, next) => requests.push(req) && next();
  const app = await guardedApp({
    before: [count, express.json(), express.urlencoded({ extended: true })],
    handler(req, res, run) {
      if (run === 1) req.socket.destroy();
      res.json({ id: `run-${run}` });
    },
    ...options,
  });
  return { ...app, requests };
}

describe.each(Object.entries(CLIENTS))('%s', (_, call) => {
  test('retries a lost response, and gets the first answer', async () => {
    const { url, runs, requests } = await lossyApp();
    expect((await call(url, 'hello')).id).toBe('run-1');
    expect([requests.length, runs.length]).toEqual([2, 1]);
  });

  test('retries a write that is still running until it has the answer', async () => {
    const { url, runs, nextDecision } = await lossyApp({
      waitMs: 1,
      handler: (req) => void req.socket.destroy(),
    });
    const refused = nextDecision('refuse');
    const result = call(url, 'hello');
    await refused;
    runs[0].res.json({ id: 'late' });
    expect((await result).id).toBe('late');
    expect(runs).toHaveLength(1);
  });

  test('throws our message, and does not retry, when the answer cannot be replayed', async () => {
    const { url, runs, requests } = await lossyApp({ maxResponseBytes: 1 });
    await expect(call(url, 'hello')).rejects.toThrow('cannot be replayed');
    expect([requests.length, runs.length]).toEqual([2, 1]);
  });

  test('throws our message when a key is reused', async () => {
    const { url } = await lossyApp({ handler: (_req, res) => res.json({}) });
    await call(url, 'hello');
    await expect(call(url, 'goodbye')).rejects.toThrow('a different request');
  });
});

test('stripe is protected by the key that it makes up by itself', async () => {
  const { url } = await lossyApp();
  expect((await CLIENTS.stripe(url, 'hello', { maxNetworkRetries: 1 })).id).toBe('run-1');
});
