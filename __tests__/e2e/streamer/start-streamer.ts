import { afterEach, jest } from '@jest/globals';
import { root, scratchFolder } from '../../support/package.js';
import { spawnStreamer } from './streamer-process.js';

jest.setTimeout(120_000);

const stops = [];

afterEach(() => Promise.all(stops.splice(0).map((stop) => stop())));

/** Runs the example until the test ends, with its demo agent and none of the caller's settings. */
export async function startStreamer(settings = {}, { cwd = root, command } = {}) {
  const workspace = scratchFolder();
  const env = { PATH: process.env.PATH, HOME: process.env.HOME, WORKSPACE: workspace, ...settings };
  const streamer = await spawnStreamer({ cwd, env, command, after: (stop) => stops.push(stop) });
  return { ...streamer, workspace };
}
