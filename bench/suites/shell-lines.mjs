// Each takes a number, so that no two lines are the same and no cache can answer.

/** Lines of the kinds that coding agents send. A quarter of them change files. */
export const EVERYDAY = [
  (n) => `git log --oneline -${n}`,
  (n) => `ls -la packages/p${n}/src`,
  (n) => `grep -rn "function load${n}" src --include='*.ts' | head -20`,
  (n) => `sed -i 's/limit = ${n}/limit = 0/' src/config.ts`,
  (n) => `cd /work/packages/p${n} && npm run build 2>&1 | tail -30`,
  (n) => `git diff HEAD~${n} --stat`,
  (n) => `sed -n '${n},+40p' src/server/routes.ts`,
  (n) => `mkdir -p notes && cat > notes/${n}.md <<'EOF'\n# Notes\n\nThe cache is stale.\nEOF`,
  (n) => `find . -name '*.test.ts' -not -path './node_modules/*' -mmin -${n} | xargs wc -l`,
  (n) => `go test ./internal/... -run 'TestRetry${n}' -count=1 -v`,
  (n) => `git add -A && git commit -m "$(cat <<'EOF'\nRetry ${n} times\n\nIt was flaky.\nEOF\n)"`,
  (n) => `npx prettier --write src/p${n}.ts && npx tsc --noEmit`,
  (n) => `gh pr view ${n} --json title,state --jq '.state'`,
  (n) => `for f in src/p${n}/*.ts; do echo "== $f"; head -5 "$f"; done`,
  (n) => `python3 -c "import json; print(json.load(open('out/${n}.json'))['total'])"`,
  (n) => `rm -rf dist/p${n} && cp -r templates/base dist/p${n}`,
];

export const compound = (n) =>
  `cd packages/p${n} && git -C . status --short | grep -v lock; echo "at $HOME" > log.txt\n`;

/** Repeats a piece, which is given its place, up to about this many characters. */
function filled(length, piece) {
  let text = '';
  for (let place = 0; text.length < length; place += 1) text += piece(place);
  return text;
}

const nested = (depth, inner) =>
  `${'if true; then ('.repeat(depth)}${inner}${'); fi'.repeat(depth)}`;

/** Long lines, by their shape. */
export const LONG = {
  list: (length) => filled(length, (at) => `(${compound(at).trim()})\n`),
  pipeline: (length) => `cat log${filled(length, (at) => ` | grep -v word${at}`)}`,
  'here-document': (length) =>
    `cat > a.ts <<EOF\n${filled(length, (at) => `const a${at} = f("$HOME", ${at});\n`)}EOF`,
  'inline script': (length) =>
    `python3 - <<'EOF'\n${filled(length, (at) => `s = s.replace("a${at}", f(b))\n`)}open('a', 'w')\nEOF`,
  nesting: (length) => filled(length, (at) => `${nested(50, `echo ${at}`)}\n`),
  substitutions: (length) => filled(length, (at) => `v${at}=$(git rev-parse "HEAD~${at}")\n`),
  'unclosed substitutions': (length) =>
    `${'$('.repeat(6)}${filled(length, (at) => `echo ${at}; `)}`,
  operands: (length) => `rm -f${filled(length, (at) => ` src/old/file-${at}.ts`)}`,
};
