// The embedded runs, and accessors for their factors and metrics.
const LEVEL_AXIS = "level";
const METRIC_AXIS = "metric";
const SEED_AXIS = "seed";
const BUDGET_FACTOR = "model.budget";
const DATA_VERSION_FACTOR = "data version";
const MISSING_VALUE = "–";

// The result of `create_page_data`. With --watch, `loadData` replaces it.
let DATA;

/** Factors and metrics become Maps, since their names are the user's text. */
function loadData(json) {
  DATA = JSON.parse(json);
  for (const run of [...DATA.runs, ...DATA.unfinishedRuns]) run.factors = new Map(run.factors);
  for (const run of DATA.runs) {
    const entries = DATA.metricKeyLists[run.metricKeysIndex].map((key, index) => [key, run.metricValues[index]]);
    run.metrics = new Map(entries.filter(([, value]) => value !== null));
  }
  DATA.metrics = new Map(DATA.metrics);
  DATA.colorValues = new Map(DATA.colorValues);
  for (const task of DATA.tasks) {
    task.factorValues = new Map(task.factorValues);
    task.runs = DATA.runs.filter((run) => run.task === task.name && !run.isDuplicate);
  }
}

function getUniqueValues(values) {
  return [...new Set(values)];
}

function clamp(value, minimum, maximum) {
  return Math.max(minimum, Math.min(value, maximum));
}

/** Returns the first of `candidates` that is in `options`, or undefined. */
function findFirstAvailable(candidates, options) {
  return candidates.find((candidate) => options.includes(candidate));
}

/** Returns the typed array whose little-endian bytes are in the base64 `text`. */
function decodeArray(text, ArrayType) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

/** Returns {key, numImages, values}, or undefined if the page has no replicates of this metric of `run`. */
function getReplicates(run, metricKey) {
  const entry = run.replicates?.[metricKey];
  if (!entry) return undefined;
  entry.values ??= Float64Array.from(decodeArray(entry.encodedValues, Float32Array));
  return entry;
}

/** Returns ["test/mAP", "L2"] for "test/L2/mAP". The level of a key that has none is undefined. */
function splitLevel(metricKey) {
  const match = metricKey.match(/^(test|val)\/(L\d)\//);
  return match ? [`${match[1]}/${metricKey.slice(match[0].length)}`, match[2]] : [metricKey, undefined];
}

function insertLevel(metric, level) {
  return metric.replace("/", `/${level}/`);
}

/** Returns the sorted keys of the metrics that any of `runs` has. */
function listMetricKeys(runs) {
  const listIndices = getUniqueValues(runs.map((run) => run.metricKeysIndex));
  return getUniqueValues(listIndices.flatMap((index) => DATA.metricKeyLists[index])).sort();
}

/** Returns the occlusion levels at which any of `runs` has any of `metrics`. */
function listLevels(runs, metrics) {
  const pairs = listMetricKeys(runs).map(splitLevel);
  const matchingPairs = pairs.filter(([metric, level]) => level && metrics.includes(metric));
  return getUniqueValues(matchingPairs.map(([, level]) => level));
}

function listFactors(runs) {
  return getUniqueValues(runs.flatMap((run) => [...run.factors.keys()]));
}

function getFactorValue(run, factor) {
  return run.factors.get(factor) ?? MISSING_VALUE;
}

function isDataFactor(factor) {
  return DATA.dataFactors.includes(factor);
}

function isFinished(run) {
  return run.status === undefined;
}

/** Returns the [minimum, maximum] that `metric` can have, judging by its name and its `values`. */
function getMetricBounds(metric, values, fractionScale) {
  const isFraction = /AP|accuracy|recall|within|calibration_error|^(train|val)\/error$/.test(metric);
  const hasMaximum = isFraction && values.every((value) => value <= fractionScale);
  return [values.every((value) => value >= 0) ? 0 : -Infinity, hasMaximum ? fractionScale : Infinity];
}
