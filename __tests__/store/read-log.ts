/** All that a log holds after the cursor. */
export async function readAll(log, after = 0) {
  const chunks = [];
  for (let pages = 1; ; pages++) {
    const page = await log.read(after);
    chunks.push(...page.chunks);
    after = page.next;
    if (after === page.last) return { chunks, pages, text: Buffer.concat(chunks).toString() };
  }
}

/** Reads only when it is woken, as a response does. `done` gives the log's last state. */
export function follow(log) {
  const reader = { text: '', epoch: undefined };
  let wake;
  const unwatch = log.watch(() => wake());
  const run = async () => {
    for (let after = 0; ;) {
      const woken = new Promise((resolve) => (wake = resolve));
      const page = await log.read(after).catch(() => 'unavailable');
      if (!page && reader.epoch) return 'gone';
      if (page?.chunks) {
        reader.epoch = page.epoch;
        reader.text += Buffer.concat(page.chunks).toString();
        if (page.chunks.length > 0) after = page.next;
        if (page.next < page.last) continue;
        if (page.state !== 'open') return page.state;
      }
      await woken;
    }
  };
  return Object.assign(reader, { done: run().finally(unwatch) });
}
