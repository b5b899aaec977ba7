import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import picomatch from 'picomatch';
import { compileGlob } from '../../lib/harness/gates/glob.js';
import { guardedApp } from './guarded-app.js';

const joined = (pieces, maxLength) =>
  fc.array(fc.constantFrom(...pieces), { minLength: 1, maxLength }).map((each) => each.join(''));
const SYNTAX =
  String.raw`* * ** **/ /** / / ? a a B - . .. ./ é [a-c] [^a] [!a] [[:upper:]] {a,b*} {,/a}
  {1..3} (a|b) @(a|.) +(a|ab) *(a|b) ?(a) !(a) !(*.a) \* + $ [ ] ( ) { }`.split(/\s+/);
const LETTERS = Array.from('aaabAB///..-2É*\n𝒳');

test.each([[{}], [{ bash: true }]])('a glob matches what picomatch matches, with %j', (options) => {
  let matched = 0;
  const texts = fc.array(joined(LETTERS, 6), { minLength: 30, maxLength: 30 });
  const property = fc.property(joined(SYNTAX, 5), texts, (pattern, samples) => {
    const regExp = picomatch.makeRe(pattern, {
      ...options,
      dot: true,
      windows: false,
      flags: 'is',
    });
    const glob = compileGlob(pattern, options);
    const expected = samples.filter((text) => regExp.test(text));
    expect(samples.filter((text) => glob(text))).toEqual(expected);
    expect(samples.filter((text) => glob(`x/${text}`, [2]))).toEqual(expected);
    matched += expected.length;
  });
  fc.assert(property, { seed: 20_270_102, numRuns: 2000 });
  expect(matched).toBeGreaterThan(1000);
});

test('a glob with more states than are kept still matches', () => {
  const glob = compileGlob('????????????a*');
  const property = fc.property(
    fc.stringMatching(/^[ab]{40}$/),
    (text) => glob(text) === (text[12] === 'a'),
  );
  expect(fc.check(property, { seed: 1, numRuns: 300 }).failed).toBe(false);
});

// With backtracking, or any other quadratic step, none of these would end within the time-out.
const paths = (path) => ({ tool_name: 'Write', tool_input: { paths: Array(60).fill(path) } });
const shell = (command) => ({ tool_name: 'Bash', tool_input: { command } });
const marks = (count) => `a${'\u0301'.repeat(count)}${'\u0316'.repeat(count)}`;
test.each([
  ['a name of hyphens', { path: '**/*-*-*-*.sql' }, paths('-'.repeat(4000))],
  ['deep folders', { path: '**/src/**/test/**/*.ts' }, paths('src/test/'.repeat(450))],
  ["a tool's name", { tool: '*_*_*_*_*_*x' }, { tool_name: '_'.repeat(500) }],
  ['combining marks', { path: 'a' }, shell(`cd ${marks(120_000)} && apply_patch`)],
  ['substitutions in delimiters', { command: 'ls' }, shell('$(<<A'.repeat(600))],
  ['open braces', { command: 'ls' }, shell('$[${x:-a['.repeat(25_000))],
  ['substitutions on continued lines', { command: 'ls' }, shell('$\\\n(<\\\n<A'.repeat(2000))],
  [
    'a long wrapper',
    { command: 'bash check.sh' },
    shell(`bash -c "${'a;'.repeat(9990)}" ${'-x '.repeat(80_000)}`),
  ],
])('judges %s in linear time', async (_, matcher, call) => {
  const { as } = await guardedApp({
    gates: [{ name: 'g', blocks: [matcher], openedBy: [matcher] }],
  });
  expect((await as('claude').begin(call)).answer).toEqual({});
});
