/** @jest-config-loader esbuild-register */
import type { Config } from 'jest';

const moduleNameMapper = {
  '^sessionward$': '<rootDir>/lib/index.ts',
  '^sessionward/redis$': '<rootDir>/lib/store/redis/index.ts',
  '^(\\.{1,2}/.*)\\.js$': '$1',
};

const project: Config = {
  roots: ['<rootDir>/__tests__', '<rootDir>/lib'],
  testMatch: ['**/*.test.ts'],
  transform: { '\\.[jt]s$': ['@swc/jest', { jsc: { target: 'es2023' } }] },
  // These are ESM-only.
  transformIgnorePatterns: ['/node_modules/(?!(?:unbash|jose)/)'],
  moduleNameMapper,
};

const config: Config = {
  testTimeout: 20_000,
  projects: [
    { ...project, displayName: 'express5' },
    {
      ...project,
      displayName: 'express4',
      moduleNameMapper: { ...moduleNameMapper, '^express$': 'express4' },
      // These start their own processes or never touch Express.
      testPathIgnorePatterns: ['/node_modules/', '/__tests__/e2e/', '/__tests__/store/'],
    },
  ],
};

module.exports = config;
