import { describe, expect, test } from '@jest/globals';
import fc from 'fast-check';
import { denialIn, fixture, guardedApp, PLAN, TESTS } from './guarded-app.js';

const SEEDED = { seed: 20_270_102, numRuns: 150 };
const WRITES = {
  claude: fixture('claude/PreToolUse.Write'),
  codex: fixture('codex/PreToolUse.apply_patch'),
  gemini: fixture('gemini/BeforeTool.write_file'),
  check: { session_id: 's1', tool: 'Write', input: { file_path: 'a.txt' } },
};
const OPTIONAL = ['agent_id', 'tool_use_id', 'call_id', 'harness', 'mcp_context', 'mcp_server'];

async function send(url, body, contentType = 'application/json') {
  const response = await fetch(url, {
    method: 'POST',
    body,
    headers: { 'Content-Type': contentType },
  });
  expect(response.status).toBe(200);
  return response.json();
}

describe.each(Object.keys(WRITES))('/%s', (route) => {
  test('gives the same answer to a payload as other systems write it', async () => {
    const blocks = [{ kind: 'write', path: '**/计划 é.txt' }];
    const { url } = await guardedApp({ gates: [{ ...PLAN, blocks }] });
    const nulls = Object.fromEntries(OPTIONAL.map((name) => [name, null]));
    for (const [name, blocked] of [
      ['计划 é.txt', true],
      ['другой.txt', false],
    ]) {
      const text = (payload) => JSON.stringify(payload, null, 2).replaceAll('a.txt', name);
      const clean = text(WRITES[route]);
      const expected = await send(`${url}/${route}`, clean);
      expect(denialIn(expected)?.includes('"plan" gate') ?? false).toBe(blocked);
      for (const [body, contentType] of [
        [`\uFEFF${clean}`],
        [`${clean.replaceAll('\n', '\r\n').replaceAll('\\n', '\\r\\n')}\r\n`],
        [text({ ...WRITES[route], ...nulls })],
        [clean.normalize('NFD')],
        [clean, 'Application/JSON; charset=UTF-8'],
        [clean, 'application/x-www-form-urlencoded'],
        [Buffer.from(`\uFEFF${clean}`, 'utf16le'), 'application/json; charset=utf-16'],
      ]) {
        expect(await send(`${url}/${route}`, body, contentType)).toEqual(expected);
      }
    }
  });

  test('denies a gated write with any value in any other field, and never faults', async () => {
    const { url, warnings } = await guardedApp({ gates: [PLAN, TESTS] });
    const fields = ['session_id', 'cwd', 'tool_input', 'input', '__proto__', ...OPTIONAL];
    const values = fc.oneof(
      fc.json({ maxDepth: 3 }),
      fc.constantFrom('"__proto__"', '"a\\r\\nb\\t\\u0000"', `"${'9'.repeat(100_000)}"`),
      fc.constant(`${'{"a":'.repeat(20_000)}1${'}'.repeat(20_000)}`),
      fc.constant('{"__proto__":{"kind":"read"},"toString":1,"command":{},"path":[[]]}'),
    );
    const property = fc.asyncProperty(fc.constantFrom(...fields), values, async (field, json) => {
      const body = `${JSON.stringify(WRITES[route]).slice(0, -1)},"${field}":${json}}`;
      expect(denialIn(await send(`${url}/${route}`, body))).toMatch(/^.{10,300}$/);
    });
    await fc.assert(property, SEEDED);
    expect(warnings).toEqual([]);
  });
});

test('a deeply nested input is no fault where it has to identify a call', async () => {
  const { url, warnings } = await guardedApp({ gates: [PLAN] });
  const deep = `${'{"a":'.repeat(20_000)}1${'}'.repeat(20_000)}`;
  const body = `{"session_id":"s1","hook_event_name":"BeforeTool","tool_name":"plan","tool_input":${deep}}`;
  // From Node 25 on, JSON.stringify takes any depth.
  const expected = Number.parseInt(process.versions.node) < 25 ? 'nested too deeply' : 'allowed';
  expect(denialIn(await send(`${url}/gemini`, body)) ?? 'allowed').toContain(expected);
  expect(warnings).toEqual([]);
});

describe('shell lines', () => {
  const quoted = (line) => `'${line.replaceAll("'", `'\\''`)}'`;
  const WRAPPINGS = [
    (line) => `ls && ${line}`,
    (line) => `${line} | cat`,
    (line) => `ls\r\n${line}`,
    (line) => `( ${line} )`,
    (line) => `{ ${line}; } 2>&1`,
    (line) => `echo "$( ${line} )"`,
    (line) => `cat <( ${line} )`,
    (line) => `while true; do ${line}; done`,
    (line) => `case x in x) ${line};; esac`,
    (line) => `sudo env A=1 bash -c ${quoted(line)}`,
    (line) => `eval ${quoted(line)}`,
  ];
  const SYNTAX = [
    '$(',
    '${',
    '$((',
    '(',
    ')',
    '{',
    '}',
    '"',
    "'",
    '`',
    '\\',
    '<<A',
    '\n',
    ' ',
    ';',
    '&',
    '|',
    '[[',
    'if',
    'case',
    'bash -c',
    'x',
    '=',
    '\0',
    '𝒳',
  ];

  test('no nesting hides a blocked command', async () => {
    const agent = (await guardedApp({ gates: [TESTS] })).as('claude');
    const nestings = fc.array(fc.constantFrom(...WRAPPINGS), { maxLength: 8 });
    const property = fc.asyncProperty(nestings, async (wrappings) => {
      const line = wrappings.reduce((inner, wrap) => wrap(inner), 'git push');
      expect((await agent.shell(line)).denial).toContain('"tests" gate');
    });
    await fc.assert(property, SEEDED);
  });

  test('no broken syntax after a blocked command hides it', async () => {
    const agent = (await guardedApp({ gates: [TESTS] })).as('claude');
    const property = fc.asyncProperty(fc.array(fc.constantFrom(...SYNTAX)), async (pieces) => {
      expect((await agent.shell(`git push\n${pieces.join('')}`)).denial).toContain('"tests" gate');
    });
    await fc.assert(property, SEEDED);
  });

  test('no run of one piece of syntax overflows the parser or hides the command after it', async () => {
    const { as, warnings } = await guardedApp({ gates: [TESTS] });
    for (const piece of ['$(', '( ', '{ ', '"$(', '${x:-', 'eval ', 'if ', '! ', 'ls|', '<<A ']) {
      expect([piece, await as('claude').mayRun(`${piece.repeat(20_000)} git push`)]).toEqual([
        piece,
        false,
      ]);
    }
    expect(await as('claude').mayRun(`echo $((${'1+'.repeat(50_000)}1)); git push`)).toBe(false);
    expect(warnings).toEqual([]);
  });
});
