const MAX_TEXT_LENGTH = 128;

/** Remembers a function's results for short texts, and starts afresh when it has too many. */
export function memoized<Result extends {}>(work: (text: string) => Result, maxEntries = 4096) {
  const results = new Map<string, Result>();
  return (text: string): Result => {
    if (text.length > MAX_TEXT_LENGTH) return work(text);
    let result = results.get(text);
    if (result !== undefined) return result;
    if (results.size >= maxEntries) results.clear();
    const copy = copyOf(text);
    results.set(copy, (result = work(copy)));
    return result;
  };
}

/** This makes V8 copy it. A slice of a long URL or header would keep all of that alive. */
export function copyOf(text: string): string {
  return ` ${text}`.slice(1);
}
