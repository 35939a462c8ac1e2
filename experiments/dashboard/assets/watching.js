// Keeps a page of `partwise dashboard --watch` current. A script cannot read a local file, so the page loads its own
// file in a hidden frame, which sends its data if that has changed (update_frame.js).
const POLL_INTERVAL_MS = 2000;

function requestUpdate() {
  // The query also keeps the browser from using its cache.
  const query = new URLSearchParams({ version: DATA.version, time: Date.now() });
  const url = new URL(`?${query}`, location.href);
  const frame = createElement("iframe", { name: "partwise-update", src: url, hidden: "" });
  getElement("#update-frame").replaceChildren(frame);
}

function startWatching() {
  let requestTime = 0;
  let isWaiting = false;
  window.addEventListener("message", ({ source, data: { isWatched, json } }) => {
    if (source !== getElement("#update-frame iframe")?.contentWindow) return;
    isWaiting = false;
    getElement("#watch-status").textContent = isWatched ? "Live" : "No longer updated";
    if (json === undefined) return;
    const { resultsVersion, notes } = DATA;
    loadData(json);
    renderPage(DATA.resultsVersion === resultsVersion && DATA.notes.join() === notes.join());
  });
  setInterval(() => {
    // A large page can take longer to load than one interval.
    const isPending = isWaiting && Date.now() - requestTime < 10 * POLL_INTERVAL_MS;
    if (document.hidden || isPending) return;
    isWaiting = true;
    requestTime = Date.now();
    requestUpdate();
  }, POLL_INTERVAL_MS);
  getElement("#watch-status").textContent = "Live";
}
