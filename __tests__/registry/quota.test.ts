import { expect, test } from '@jest/globals';
import { Quota } from '../../lib/registry/quota.js';

test('one owner gets its share, and gets it back once however often it is given back', () => {
  const quota = new Quota({ each: 2, total: 10 });
  const giveBack = quota.take('192.0.2.1');
  quota.take('192.0.2.1');
  expect(quota.take('192.0.2.1')).toBeUndefined();
  giveBack();
  giveBack();
  expect(quota.take('192.0.2.1', 2)).toBeUndefined();
  expect(quota.take('192.0.2.1')).toBeDefined();
});

test("a crowd of addresses fills its own total, and leaves the principals' alone", () => {
  const quota = new Quota({ each: 1, total: 2 });
  const owners = [
    '192.0.2.1',
    '192.0.2.2',
    '192.0.2.3',
    'principal:a',
    'principal:b',
    'principal:c',
  ];
  expect(owners.map((owner) => Boolean(quota.take(owner)))).toEqual([
    true,
    true,
    false,
    true,
    true,
    false,
  ]);
});
