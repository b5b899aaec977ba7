// Claude Code's line protocol, which the demo agent speaks too.
import { randomUUID } from 'node:crypto';
import { z } from 'zod';

const MAX_EXCERPT_LENGTH = 4000;

/** `parent` is the id of the tool call that started a subagent. */
export type Output =
  | { event: 'text'; text: string; parent?: string }
  | { event: 'tool'; id: string; name: string; input: string; parent?: string }
  | { event: 'result'; id: string; ok: boolean; text: string }
  | { event: 'log'; text: string }
  | { event: 'done' };

const block = z.discriminatedUnion('type', [
  z.object({ type: z.literal('text'), text: z.string() }),
  z.object({
    type: z.literal('tool_use'),
    id: z.string(),
    name: z.string(),
    input: z.record(z.string(), z.unknown()),
  }),
  z.object({
    type: z.literal('tool_result'),
    tool_use_id: z.string(),
    is_error: z.boolean().nullish(),
    content: z.union([z.string(), z.array(z.object({ text: z.string().optional() }))]).default(''),
  }),
]);

const envelope = z.object({
  type: z.string(),
  parent_tool_use_id: z.string().nullish(),
  // Blocks that the page has no use for, such as thinking, become null.
  message: z.object({ content: z.array(block.nullable().catch(null)) }).catch({ content: [] }),
});

export function promptMessage(content: string) {
  return { type: 'user', message: { role: 'user', content } };
}

export function interruptMessage() {
  return { type: 'control_request', request_id: randomUUID(), request: { subtype: 'interrupt' } };
}

/** What one line from the child means. A line outside the protocol is shown as it came. */
export function outputsOf(line: string): Output[] {
  try {
    return translate(envelope.parse(JSON.parse(line)));
  } catch {
    return [{ event: 'log', text: excerpt(line) }];
  }
}

function translate({ type, message, parent_tool_use_id }: z.infer<typeof envelope>): Output[] {
  if (type === 'result') return [{ event: 'done' }];
  const parent = parent_tool_use_id ?? undefined;
  return message.content.flatMap((part): Output | [] => {
    if (part?.type === 'text' && type === 'assistant') {
      return { event: 'text', text: part.text, parent };
    }
    if (part?.type === 'tool_use') {
      const { command, file_path, query, description } = part.input;
      const gist = command ?? file_path ?? query ?? description;
      const input = excerpt(typeof gist === 'string' ? gist : JSON.stringify(part.input));
      return { event: 'tool', id: part.id, name: part.name, input, parent };
    }
    if (part?.type === 'tool_result') {
      const { tool_use_id: id, is_error, content } = part;
      const text = Array.isArray(content) ? content.map((item) => item.text).join('\n') : content;
      return { event: 'result', id, ok: !is_error, text: excerpt(text) };
    }
    return [];
  });
}

function excerpt(text: string): string {
  return text.length > MAX_EXCERPT_LENGTH ? `${text.slice(0, MAX_EXCERPT_LENGTH)}…` : text;
}
