import { expect, test } from '@jest/globals';
import { guardedApp, TESTS } from './guarded-app.js';

const agentOf = async (gate = TESTS, harness = 'claude', session = {}) =>
  (await guardedApp({ gates: [gate] })).as(harness, session);

/** The lines for which `judge` gives true. */
async function those(lines, judge) {
  const found = [];
  for (const line of lines) if (await judge(line)) found.push(line);
  return found;
}

test('finds a command wherever the shell would run it', async () => {
  const lines = [
    'git push',
    'cd x && git -C y push',
    'git -c a=b --no-pager push origin main',
    'git --git-dir .git push',
    '/usr/bin/git push',
    'GIT_TRACE=1 git   push',
    'g"i"t \'push\'',
    '\\git pu\\sh',
    "git $'pu\\x73h'",
    'git \\\n push',
    'git \\\r\n push\r\nls\r\n',
    '\uFEFFgit push',
    'ls | git push',
    'false || git push &',
    '(cd x; { git push; }) > log',
    'echo "$(git push)"',
    'echo `git push`',
    'x=$(git push) ls',
    'echo ${x:-$(git push)}',
    'cat <(git push)',
    'ls > "$(git push)"',
    'cat <<END\n$(git push)\nEND',
    'if true; then for x in 1; do git push; done; fi',
    'f() { git push; }; f',
    'time git push',
    'bash -c "git push"',
    'bash -o pipefail -lc \'sh -c "git push"\'',
    'eval git push',
    'bash <<END\ngit push\nEND',
    'echo git push | sh',
    'env -i -u X A=1 git push',
    'env -S "git push"',
    'sudo -Eu root git push',
    'nohup nice -n 5 timeout -s KILL 30 git push',
    'echo origin | xargs -n 1 -I {} git push {}',
    'find . -name x -exec git push \\;',
    'pwsh -Command "git push"',
    `${'env '.repeat(50)}git push`,
    'npx git@latest push',
    'npm exec -- git push',
    'pnpm exec git push',
    'uv run --with x git push',
    'direnv exec . git push',
    'pipenv run git push',
    'mise exec node@24 python@3.13 -- git push',
    'mise x -c "git push"',
    'yarn workspace web exec git push',
    'pnpm -r --filter web exec git push',
    'pnpm -w exec git push',
    'pnpm -c exec "git push"',
    'git {push,}',
    '{git,push}',
    'next="git push origin"; $next',
    'next=(git push); "${next[@]}"',
    'for step in "git fetch" "git push"; do eval "$step"; done',
    'next="git fetch && git push"; eval "$next"',
    'G="git -C app"; sudo $G push',
    'G=git; false && G=echo; $G push',
    'G=$(which git); $G push',
    'flock .lock git push',
    'git -C "$folder" push',
    'git --no-pager "$action"',
    '$GIT push',
    'git $FLAGS push',
    'git "$action"',
    'git push "unterminated',
    'if git push',
  ];
  expect(await those(lines, (await agentOf()).mayRun)).toEqual([]);
});

test('does not take words about a command for the command', async () => {
  const lines = [
    'echo "git push"',
    'echo git push',
    "echo '$(git push)'",
    'ls # git push',
    'git commit -m push',
    'git commit -m "then git push"',
    'git stash push',
    'git log --grep push',
    'git --no-pager stash push',
    'git -C "$folder" status',
    'command -v git push',
    'git pushed',
    'git "{push,}"',
    'note="git push"; echo $note',
    'G="git -C app"; $G stash push',
    'git status; push',
    "cat <<'END'\n$(git push)\nEND",
    'sudo -u git ls push',
    'bash -c "echo git push"',
    '$EDITOR notes',
    'eval "$(ssh-agent)"',
    'echo "unterminated',
    '# nothing',
  ];
  expect(await those(lines, (await agentOf()).mayRun)).toEqual(lines);
});

test("matches a pattern's options in any place and spelling", async () => {
  const blocks = [{ command: 'git push --force' }, { command: 'rm -rf' }];
  const { mayRun } = await agentOf({ name: 'force', blocks });
  const lines = ['git push origin --force', 'rm -fr x', 'rm x -r -f', 'git push', 'rm -r x'];
  expect(await those(lines, mayRun)).toEqual(['git push', 'rm -r x']);
});

test("opens a gate only where the line's success is the prerequisite's", async () => {
  const proving = [
    'npm test',
    'npm test\r\n',
    'cd app && CI=1 npm test -- --ci > log 2>&1 && echo done',
    'cd app || exit 1; npm test',
    'ls; (npm test)',
    'yes | npm test',
    'npm test -- -h db.example',
    'npm test -- -v',
    'npm --silent --prefix app test',
    'poetry run npm test',
    'direnv exec . npm test',
    'mise x node@24 -- npm test',
    'uv --directory app run npm test',
    'sudo env A=1 timeout 60 bash -c "npm test"',
    'PY=$(which python3 || which python); $PY --version && npm test',
    'DC="docker compose"; $DC up -d && npm test',
    'for t in node npm bash; do $t --version; done; npm test',
  ];
  const empty = [
    'npm test || true',
    'npm test; true',
    'npm test | tail',
    'npm test &',
    '! npm test',
    'true || npm test',
    'true || npm test && ls',
    'echo $(npm test)',
    'if npm test; then ls; fi',
    'exit 0; npm test',
    'trap "exit 0" EXIT; npm test',
    'set -n; npm test',
    'set -o noexec; npm test',
    'npm() { true; }; npm test',
    'bash -c "npm test; true"',
    'bash -nc "npm test"',
    'xargs -r npm test',
    'command -v npm test',
    'npm test --help',
    'npm test -h',
    'npm test -v',
    'npm test -- --listTests',
    'npm test -- --collect-only',
    'npm -g install test',
    'npm $task',
    't=true; false && t="npm test"; $t',
    'pnpm --dir /tmp/x exec npm test',
    'echo npm test',
    'npm test "',
  ];
  const { as } = await guardedApp({ gates: [TESTS] });
  const opening = await those([...proving, ...empty], async (line) => {
    const agent = as('claude', { session_id: line });
    await agent.run(line);
    return agent.mayRun('git push');
  });
  expect(opening).toEqual(proving);
});

test('judges PowerShell by its words, and lets only a plain line open a gate', async () => {
  const agent = await agentOf();
  const begin = (command) => agent.begin({ tool_name: 'PowerShell', tool_input: { command } });
  const mayRun = async (line) => (await begin(line)).denial === undefined;
  const lines = [
    '& "C:\\Program Files\\Git\\bin\\Git.exe" push',
    'Start-Process git -ArgumentList "push","origin"',
    'if ($?) { git push }',
    'Start-Process git push',
    '"git push" | iex',
    'cd C:\\work\\; git push',
    'echo "C:\\work\\"; git push; echo "done"',
    'echo "a”; git push; echo “b"',
  ];
  const harmless = ['Get-ChildItem | git status', 'git add -A; git commit -m "Fix the push"'];
  expect(await those([...lines, ...harmless], mayRun)).toEqual(harmless);

  await (await begin('npm test; $true')).succeed();
  expect(await mayRun('git push')).toBe(false);
  await (await begin('cd packages\\app; npm test -- "a b.test.ts" 2>&1')).succeed();
  expect(await mayRun('git push')).toBe(true);
});

test("reads Gemini's shell on Windows as PowerShell", async () => {
  const agent = await agentOf(TESTS, 'gemini', { cwd: 'C:\\work' });
  expect(await agent.mayRun('C:\\Git\\git.exe push')).toBe(false);
});

test('reads a command that is given as a list of words', async () => {
  const { mayRun } = await agentOf(TESTS, 'codex');
  expect(await mayRun(['bash', '-lc', "git 'push'"])).toBe(false);
  expect(await mayRun(['echo', "'; git push"])).toBe(true);
});

test("takes Claude Code's Monitor for a shell only where it watches a command", async () => {
  const { begin } = await agentOf();
  const monitor = (tool_input) => begin({ tool_name: 'Monitor', tool_input });
  expect((await monitor({ command: 'git push' })).denial).toBeDefined();
  expect((await monitor({ ws: { url: 'ws://127.0.0.1' } })).answer).toEqual({});
});
