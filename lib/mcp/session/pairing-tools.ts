import type { McpSettings } from '../options.js';
import { type Outcome, RpcCode } from '../protocol/messages.js';
import { isObject } from '../protocol/parse.js';

export const CONNECT = 'connect_session';
export const DISCONNECT = 'disconnect_session';
/** The lists that pairing may change. */
export const LISTS = ['tools', 'prompts', 'resources'];
const MAX_TOKEN_LENGTH = 16_384;

/** A client follows list changes only if the handshake said that there may be some. */
export function withChangingLists(result: Record<string, unknown>): Outcome {
  const capabilities: Record<string, unknown> = { tools: {}, ...(result.capabilities as object) };
  for (const list of LISTS) {
    capabilities[list] &&= { ...(capabilities[list] as object), listChanged: true };
  }
  return { result: { ...result, capabilities } };
}

/** Adds the router's tools to the first page of a server's, which may have none until it pairs. */
export function withPairingTools({ pairing }: McpSettings, outcome: Outcome): Outcome {
  if (outcome.error && outcome.error.code !== RpcCode.methodNotFound) return outcome;
  const listed = (outcome.result?.tools ?? []) as { name: string }[];
  const tools = [
    {
      name: CONNECT,
      description:
        typeof pairing === 'object'
          ? pairing.description
          : "Connects this session to the user's account. Ask the user for their token.",
      inputSchema: {
        type: 'object',
        properties: { token: { type: 'string', description: 'The token that the user gave.' } },
        required: ['token'],
      },
    },
    {
      name: DISCONNECT,
      description: "Disconnects this session from the user's account, and forgets their token.",
      inputSchema: { type: 'object', properties: {} },
    },
    ...listed.filter(({ name }) => name !== CONNECT && name !== DISCONNECT),
  ];
  return { result: { ...outcome.result, tools } };
}

/** People paste a token with the spaces round it, or with its scheme. */
export function tokenOf(input: unknown): string | undefined {
  const token = isObject(input) ? input.token : undefined;
  if (typeof token !== 'string' || token.length > MAX_TOKEN_LENGTH) return undefined;
  return token.trim().replace(/^bearer\s+/i, '');
}
