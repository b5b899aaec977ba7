import { EventEmitter, once } from 'node:events';
import { afterEach, jest } from '@jest/globals';
import { createRegistry } from 'sessionward';

const registries = new Set();

afterEach(async () => {
  // Many tests leave a handler running on purpose.
  await Promise.all([...registries].map((registry) => registry.close({ timeoutMs: 0 })));
  registries.clear();
  jest.restoreAllMocks();
});

/** A registry on a clock that the test moves, with its decisions and warning codes collected. */
export function testRegistry(options = {}) {
  const clock = { now: 1_800_000_000_000, advance: (ms) => (clock.now += ms) };
  const registry = createRegistry({ now: () => clock.now, ...options });
  registries.add(registry);

  const decisions = [];
  const events = new EventEmitter();
  registry.on('decision', (event) => {
    decisions.push(event);
    events.emit(event.action, event);
  });
  const nextDecision = async (action) => (await once(events, action))[0];

  const warnings = [];
  jest.spyOn(process, 'emitWarning').mockImplementation((_, { code } = {}) => warnings.push(code));

  return { registry, clock, decisions, nextDecision, warnings };
}

/** Stands in for the app's authentication: `X-Test-Login` names the user. */
export function testLogin(req, _res, next) {
  if (req.headers['x-test-login']) req.user = { id: req.headers['x-test-login'] };
  next();
}
