export type RequestId = string | number;
export type Params = Record<string, unknown> & { _meta?: Record<string, unknown> };

export interface RpcNotification {
  jsonrpc: '2.0';
  method: string;
  params?: Params | undefined;
}

export interface RpcRequest extends RpcNotification {
  id: RequestId;
}

export type Outcome =
  | { result: Record<string, unknown>; error?: undefined }
  | { error: { code: number; message: string; data?: unknown }; result?: undefined };

export type RpcResponse = { jsonrpc: '2.0'; id: RequestId } & Outcome;

export type Message = RpcRequest | RpcNotification | RpcResponse;

export const RpcCode = {
  parseError: -32700,
  invalidRequest: -32600,
  methodNotFound: -32601,
  invalidParams: -32602,
  internalError: -32603,
  serverError: -32000,
  sessionNotFound: -32001,
  missingClientCapability: -32021,
  unsupportedVersion: -32022,
} as const;

const LISTS = new Set(['tools/list', 'prompts/list', 'resources/list', 'resources/templates/list']);

export function isRequest(message: Message): message is RpcRequest {
  return 'method' in message && 'id' in message;
}

export function isList(method: string): boolean {
  return LISTS.has(method);
}

export function isListChange({ method }: RpcNotification): boolean {
  return method.endsWith('/list_changed');
}

export function failure(code: number, message: string): Outcome {
  return { error: { code, message } };
}

export function toolText(text: string): { result: Record<string, unknown> } {
  return { result: { content: [{ type: 'text', text }] } };
}

/** A refusal that the model reads. SDK clients throw on an HTTP error, and the model sees none. */
export function toolError(text: string): { result: Record<string, unknown> } {
  return { result: { ...toolText(text).result, isError: true } };
}

export function notificationJson(method: string, params?: Params): string {
  return JSON.stringify({ jsonrpc: '2.0', method, params });
}

export function resultJson(id: RequestId, result: string): string {
  return `{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":${result}}`;
}

export function responseJson(id: RequestId, { result, error }: Outcome): string {
  return (
    jsonOf({ jsonrpc: '2.0', id, result, error }) ??
    responseJson(id, failure(RpcCode.internalError, 'The result cannot be written as JSON.'))
  );
}

/** Undefined for what JSON cannot hold, and for nesting that overflows the stack. */
export function jsonOf(value: unknown): string | undefined {
  try {
    return JSON.stringify(value);
  } catch {
    return undefined;
  }
}
