const BEYOND_LATIN_1 = /[\u0100-\uffff]/;

/** What a string's characters take on the heap. One beyond Latin-1 makes V8 double them all. */
export function bytesOfText(text: string | undefined): number {
  if (!text) return 0;
  return BEYOND_LATIN_1.test(text) ? 2 * text.length : text.length;
}
