// The trials without a result, with the progress of those that are running.
const MAX_TRIAL_COUNT = 50;
const STATUS_ORDER = ["running", "failed", "unreadable", "unfinished", "pruned"];
const PROGRESS_METRICS = ["train/loss", "train/error", "val/mAP"];

function formatDuration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 60) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function describeProgress({ phase, epoch, totalEpochs, step, totalSteps, metrics, secondsLeft, device, host }) {
  const metricNames = PROGRESS_METRICS.filter((name) => Object.hasOwn(metrics, name));
  const phrases = [
    phase,
    totalEpochs ? epoch > 0 && `epoch ${epoch} of ${totalEpochs}` : totalSteps && `step ${step} of ${totalSteps}`,
    ...metricNames.map((name) => `${name} ${Number(metrics[name].toPrecision(4))}`),
    secondsLeft !== null && `${formatDuration(secondsLeft)} left`,
    `${device} on ${host}`,
  ];
  return phrases.filter(Boolean).join(" · ");
}

/** The element is updated in place, so that an open log stays open. */
function renderTrial({ name, status, log, progress }) {
  const details = getCachedElement(`trial ${name}`, () =>
    createElement("details", {}, createElement("summary"), createElement("pre")),
  );
  const [summary, logElement] = details.children;
  summary.replaceChildren(name, createTag(status, ["failed", "unreadable", "unfinished"].includes(status)));
  if (progress) {
    const fractionAttribute = progress.fraction === null ? {} : { value: progress.fraction };
    const description = createElement("small", {}, describeProgress(progress));
    summary.append(createElement("progress", fractionAttribute), description);
  }
  const logText = log || "No log was written.";
  if (logElement.textContent !== logText) logElement.textContent = logText;
  return details;
}

function renderUnfinishedRuns() {
  getElement("#unfinished").hidden = DATA.unfinishedRuns.length === 0;
  const getRank = (run) => [...STATUS_ORDER, run.status].indexOf(run.status);
  const sortedRuns = DATA.unfinishedRuns.toSorted((first, second) => getRank(first) - getRank(second));
  const { items, controls } = limitItems("unfinished", sortedRuns, MAX_TRIAL_COUNT, "trials");
  updateChildren(getElement("#unfinished .trials"), items.map(renderTrial));
  updateChildren(getElement("#unfinished .limit"), controls);
}
