const RETRY_MS = 2000;
const GLANCE_MS = 300;

// Over HTTP/1.1 a browser opens six connections to a host, for all of its tabs together. So only
// the tab that was used last holds its stream open, and the others look in every two seconds.
const tabs = new BroadcastChannel('streamer');
let inFront = false;
let onStepBack;

function comeToFront() {
  inFront = true;
  // oxlint-disable-next-line unicorn/require-post-message-target-origin -- A channel takes none.
  tabs.postMessage('in front');
}
tabs.onmessage = () => {
  inFront = false;
  onStepBack?.();
};
for (const name of ['focus', 'pointerdown', 'keydown']) addEventListener(name, comeToFront);
if (!document.hidden) comeToFront();

/** Follows a session's events, giving each to the handler of its name. */
export function follow(sessionId, handlers, onLink) {
  let source;
  let lastEventId = '';
  let timer;

  function open() {
    source = new EventSource(`api/sessions/${sessionId}/events?lastEventId=${lastEventId}`);
    source.onopen = onStepBack = () => {
      if (source.readyState !== EventSource.OPEN) return;
      onLink(inFront ? 'live' : 'following');
      clearTimeout(timer);
      if (!inFront) timer = setTimeout(() => (inFront ? onLink('live') : pause()), GLANCE_MS);
    };
    // An EventSource would give up for good at a proxy's 502, so each retry is a new one.
    source.onerror = () => drop();
    for (const [name, handler] of Object.entries(handlers)) {
      source.addEventListener(name, (event) => {
        lastEventId = event.lastEventId;
        handler(JSON.parse(event.data));
      });
    }
    source.addEventListener('end', () => {
      close();
      onLink('ended');
    });
  }

  function close() {
    clearTimeout(timer);
    source.close();
  }

  function pause(onReopen) {
    close();
    timer = setTimeout(() => {
      onReopen?.();
      open();
    }, RETRY_MS);
  }

  function drop(onReopen) {
    pause(onReopen);
    onLink('connecting');
  }

  open();
  return { close, drop };
}
