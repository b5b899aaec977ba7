/** @jest-config-loader esbuild-register */
import type { Config } from 'jest';

const moduleNameMapper = {
  '^sessionward$': '<rootDir>/lib/index.ts',
  '^sessionward/redis$': '<rootDir>/lib/store/redis/index.ts',
  '^(\\.{1,2}/.*)\\.js$': '$1',
};

const project: Config = {
  roots: ['<rootDir>/__tests__', '<rootDir>/lib'],
  transform: { '\\.[jt]s$': ['@swc/jest', { jsc: { target: 'es2023' } }] },
  // These are ESM-only.
  transformIgnorePatterns: ['/node_modules/(?!(?:unbash|jose)/)'],
  moduleNameMapper,
};

const TEST = '.*\\.test\\.ts$';
/** These start their own processes, or never touch Express. */
const SLOW = ['/__tests__/e2e/', '/__tests__/store/(?!memory)'];
const quick: Config = { ...project, testRegex: TEST, testPathIgnorePatterns: SLOW };

const config: Config = {
  testTimeout: 20_000,
  projects: [
    { ...quick, displayName: 'express5' },
    {
      ...quick,
      displayName: 'express4',
      moduleNameMapper: { ...moduleNameMapper, '^express$': 'express4' },
    },
    {
      ...project,
      displayName: 'slow',
      testRegex: SLOW.map((folder) => folder + TEST),
    },
  ],
};

module.exports = config;
