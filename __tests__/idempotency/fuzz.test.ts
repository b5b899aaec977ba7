import { isDeepStrictEqual } from 'node:util';
import { describe, expect, test } from '@jest/globals';
import express from 'express';
import fc from 'fast-check';
import { guardedApp } from './guarded-app.js';

const check = (property, numRuns = 150) => fc.assert(property, { seed: 9, numRuns });
const name = fc.constantFrom('a', 'b', '', "'1:a", '__proto__', 'constructor', 'toJSON', '0');
const { value: jsonText } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 3 },
    fc.constantFrom('null', 'true', '1', '"1"', '"#1;"', '""', '"]"'),
    fc.array(tie('value'), { maxLength: 2 }).map((items) => `[${items.join()}]`),
    fc
      .array(fc.tuple(name, tie('value')), { maxLength: 2 })
      .map((fields) => `{${fields.map(([field, value]) => `"${field}":${String(value)}`).join()}}`),
  ),
}));

function reversed(value) {
  if (Array.isArray(value)) return value.map(reversed);
  if (typeof value !== 'object' || value === null) return value;
  const fields = Object.entries(value).map(([field, inner]) => [field, reversed(inner)]);
  return Object.fromEntries(fields.reverse());
}

test('two payloads are one write exactly when they hold the same data', async () => {
  const { guard } = await guardedApp();
  let trial = 0;
  await check(
    fc.asyncProperty(jsonText, jsonText, async (...texts) => {
      const [first, second] = texts.map((text) => JSON.parse(text));
      const key = String((trial += 1));
      const outcome = async (payload) => (await guard.run({}, key, payload, () => {})).outcome;
      await outcome(first);
      expect(await outcome(reversed(first))).toBe('replayed');
      expect(await outcome(second)).toBe(isDeepStrictEqual(first, second) ? 'replayed' : 'refused');
    }),
    2000,
  );
});

describe.each([
  ['after the parser', { before: [express.json({ limit: '1mb' })] }],
  ['before the parser', { before: [], after: [express.json({ limit: '1mb' })] }],
])('mounted %s', (_, mounting) => {
  test('any key either protects its write, or is refused with its cause', async () => {
    const { send, runs } = await guardedApp(mounting);
    const headerText = fc.string({
      unit: fc.constantFrom(...'"\\;,= \ta\xc3\xa9\xff\x85'.split('')),
    });
    const field = fc.oneof(
      fc.string({ unit: 'binary' }),
      fc.jsonValue({ maxDepth: 2 }),
      fc.constantFrom('__proto__', 'a\r\nb: c', 'x'.repeat(100_000)),
    );
    const request = fc
      .tuple(fc.option(headerText, { freq: 2 }), fc.option(field, { freq: 2 }))
      .filter((keys) => keys.some((key) => key !== null));
    let trial = 0;
    await check(
      fc.asyncProperty(request, async ([key, idempotencyKey]) => {
        const sent = { path: `/${(trial += 1)}`, key, body: { idempotencyKey } };
        const before = runs.length;
        const [first, second] = [await send(sent), await send(sent)];
        expect(`${first.status} ${first.code} ${second.replayed} ${runs.length - before}`).toMatch(
          /^(?:201 undefined true 1|400 idempotency_key_(?:invalid|ambiguous) false 0)$/,
        );
      }),
    );
  });

  test('any body under any type is run once or refused, and never with a 500', async () => {
    const { send } = await guardedApp(mounting);
    const type = fc.constantFrom(
      'application/json',
      'application/json; charset=nonsense',
      'application/x-www-form-urlencoded',
      'multipart/form-data',
      'multipart/form-data; boundary=""',
      'multipart/form-data; boundary=-',
      '',
    );
    const body = fc.oneof(
      jsonText,
      fc.uint8Array().map((bytes) => Buffer.from(bytes)),
    );
    let trial = 0;
    await check(
      fc.asyncProperty(type, body, async (type, body) => {
        const sent = { key: String((trial += 1)), body, headers: { 'Content-Type': type } };
        const [first, second] = [await send(sent), await send(sent)];
        expect(`${first.status} ${second.replayed}`).toMatch(/^(?:201 true|4\d\d false)$/);
      }),
    );
    expect(Object.keys(Object.prototype)).toEqual([]);
  });

  test.each([
    ['arrays', (depth) => '['.repeat(depth) + ']'.repeat(depth)],
    ['objects', (depth) => `${'{"a":'.repeat(depth)}1${'}'.repeat(depth)}`],
  ])('%s may nest 512 deep, and deeper ones are refused', async (_, nested) => {
    const { send } = await guardedApp(mounting);
    expect((await send({ body: nested(512) })).status).toBe(201);
    for (const depth of [513, 100_000]) {
      expect((await send({ body: nested(depth) })).code).toBe('idempotency_body_too_deep');
    }
  });
});
