// The least of each vendor's streaming API that its harness accepts. `read` gives the user's
// words and the tool results of a request, and `events` words a reply of tool calls, or of text.

const textOf = (content) =>
  typeof content === 'string' ? content : (content ?? []).map((part) => part.text ?? '').join('\n');

const anthropic = {
  path: /^\/v1\/messages/,
  read({ messages, tools }) {
    const parts = messages
      .filter(({ role }) => role === 'user')
      .flatMap(({ content }) => (typeof content === 'string' ? { text: content } : content));
    const results = parts.filter(({ type }) => type === 'tool_result');
    return {
      hasTools: tools?.length > 0,
      words: textOf(parts),
      results: results.map(({ content }) => textOf(content)),
    };
  },
  events(calls, text, id, { model }) {
    const usage = { input_tokens: 1, output_tokens: 1 };
    const blocks = calls.map(({ name, input }, index) => ({
      start: { type: 'tool_use', id: `toolu_${id}_${index}`, name, input: {} },
      delta: { type: 'input_json_delta', partial_json: JSON.stringify(input) },
    }));
    if (text)
      blocks.push({ start: { type: 'text', text: '' }, delta: { type: 'text_delta', text } });
    const message = {
      id: `msg_${id}`,
      type: 'message',
      role: 'assistant',
      model,
      content: [],
      usage,
    };
    return [
      { type: 'message_start', message },
      ...blocks.flatMap(({ start, delta }, index) => [
        { type: 'content_block_start', index, content_block: start },
        { type: 'content_block_delta', index, delta },
        { type: 'content_block_stop', index },
      ]),
      { type: 'message_delta', delta: { stop_reason: text ? 'end_turn' : 'tool_use' }, usage },
      { type: 'message_stop' },
    ];
  },
};

const openai = {
  path: /^\/v1\/responses/,
  read({ input }) {
    const said = input.filter(({ role, type }) => role === 'user' || type === 'agent_message');
    const results = input.filter(({ type }) => type?.endsWith('_call_output'));
    return {
      hasTools: true,
      words: JSON.stringify(said),
      results: results.map(({ output }) => textOf(output)),
    };
  },
  events(calls, text, id) {
    const items = calls.map(({ namespace, name, input }, index) => ({
      call_id: `call_${id}_${index}`,
      name,
      ...(typeof input === 'string'
        ? { type: 'custom_tool_call', input }
        : { type: 'function_call', namespace, arguments: JSON.stringify(input) }),
    }));
    const content = [{ type: 'output_text', text }];
    if (text) items.push({ type: 'message', role: 'assistant', id: `msg_${id}`, content });
    const usage = { input_tokens: 1, output_tokens: 1, total_tokens: 2 };
    return [
      { type: 'response.created', response: { id: `resp_${id}` } },
      ...items.map((item) => ({ type: 'response.output_item.done', item })),
      { type: 'response.completed', response: { id: `resp_${id}`, usage } },
    ];
  },
};

const chatCompletions = {
  path: /^\/v1\/chat\/completions/,
  read({ messages, tools }) {
    const textsOf = (who) =>
      messages.filter(({ role }) => role === who).map(({ content }) => textOf(content));
    return { hasTools: tools?.length > 0, words: textsOf('user').join(), results: textsOf('tool') };
  },
  events(calls, text, id, { model }) {
    const tool_calls = calls.map(({ name, input }, index) => ({
      index,
      id: `call_${id}_${index}`,
      type: 'function',
      function: { name, arguments: JSON.stringify(input) },
    }));
    const chunk = { id: `chat_${id}`, object: 'chat.completion.chunk', created: 1, model };
    const delta = { role: 'assistant', ...(text ? { content: text } : { tool_calls }) };
    const finish_reason = text ? 'stop' : 'tool_calls';
    const usage = { prompt_tokens: 1, completion_tokens: 1, total_tokens: 2 };
    return [
      { ...chunk, choices: [{ index: 0, delta, finish_reason: null }] },
      { ...chunk, choices: [{ index: 0, delta: {}, finish_reason }], usage },
    ];
  },
};

const google = {
  path: /:streamGenerateContent/,
  read({ contents, tools }) {
    const parts = contents.filter(({ role }) => role === 'user').flatMap((turn) => turn.parts);
    const responses = parts.flatMap(({ functionResponse }) => functionResponse?.response ?? []);
    const results = responses.map(({ output, error }) => output ?? error);
    return { hasTools: tools?.length > 0, words: textOf(parts), results };
  },
  events(calls, text) {
    const parts = text
      ? [{ text }]
      : calls.map(({ name, input }) => ({ functionCall: { name, args: input } }));
    const usageMetadata = { promptTokenCount: 1, candidatesTokenCount: 1, totalTokenCount: 2 };
    return [
      { candidates: [{ content: { role: 'model', parts }, finishReason: 'STOP' }], usageMetadata },
    ];
  },
};

export const MODEL_APIS = [anthropic, openai, chatCompletions, google];
