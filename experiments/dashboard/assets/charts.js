// The charts of test metrics. Each shows the filtered runs, with 95 % confidence intervals over seeds.
const CLASS_AP_PREFIX = "test/AP/";
const CLASS_GROUP_WIDTH = 0.6;

/**
 * Groups `runs` into sorted rows whose runs differ only in their seed, in merged factors and in `xFactors`.
 * A row is {label, variant, runs}, where `variant` identifies its values of the factors that its color does not.
 */
function groupRuns(runs, xFactors = []) {
  const experiments = groupExperiments(runs, layout.merge);
  const colorFactor = getColorFactor();
  const leadingAxes = experiments[0]?.factors.has(colorFactor) && !xFactors.includes(colorFactor) ? [colorFactor] : [];
  const axes = selectRowAxes(experiments, { rows: leadingAxes, columns: xFactors });
  const getValues = (run) => axes.map((axis) => getFactorValue(run, axis));
  const runsByKey = Map.groupBy(runs, (run) => JSON.stringify(getValues(run)));
  const keys = sortKeys([...runsByKey.values()].map(([run]) => getValues(run)), axes, task);
  return keys.map((values) => ({
    label: formatLabel(axes, values, true),
    variant: JSON.stringify(values.slice(leadingAxes.length)),
    runs: runsByKey.get(JSON.stringify(values)),
  }));
}

/** Returns the keys that the table averages for `metric`: one for each selected level, or else the metric itself. */
function listSelectedKeys(runs, metric) {
  const levels = findLevels(runs, metric, parseFilters(view.filter));
  return levels.length > 0 ? levels.map((level) => insertLevel(metric, level)) : [metric];
}

/** Returns the mean over `metricKeys` with its interval over seeds, in the unit that the page shows. */
function estimateOverSeeds(runs, metricKeys) {
  const scale = DATA.metrics.get(splitLevel(metricKeys[0])[0]).scale;
  return computeMeanInterval([...collectEstimates([{ runs }], metricKeys).values()].map(({ value }) => value * scale));
}

function createMetricAxis(runs, metric, metricKeys) {
  const { label, scale } = DATA.metrics.get(metric);
  const values = runs.flatMap((run) => metricKeys.map((key) => scale * run.metrics.get(key))).filter(Number.isFinite);
  return { title: label, bounds: getMetricBounds(metric, values, scale) };
}

function describeLevels(metricKeys) {
  const levels = getUniqueValues(metricKeys.map((key) => splitLevel(key)[1]).filter(Boolean)).sort();
  return levels.length > 0 && (levels.length === 1 ? `At ${levels[0]}.` : `Mean over ${levels.join(", ")}.`);
}

function drawOcclusionChart(runs) {
  const metric = [...layout.metrics, "test/mAP"].find((name) => listLevels(runs, [name]).length > 1);
  if (metric === undefined) return hideChart("occlusion");
  const levels = listLevels(runs, [metric]);
  const metricKeys = levels.map((level) => insertLevel(metric, level));
  const yAxis = createMetricAxis(runs, metric, metricKeys);
  const createTraces = (series) => {
    const estimates = metricKeys.map((key) => estimateOverSeeds(series.runs, [key]));
    const points = estimates.map((estimate, index) => ({ x: levels[index], estimate }));
    return createErrorBarTrace(series, points, yAxis.bounds);
  };
  drawChart("occlusion", {
    rows: groupRuns(runs),
    hasPoints: (series) => series.runs.some((run) => metricKeys.some((key) => run.metrics.has(key))),
    createTraces,
    xAxis: { title: { text: "Occlusion level" }, type: "category", categoryorder: "category ascending" },
    yAxis,
  });
}

function drawBudgetChart(runs) {
  const getBudget = (run) => Number(run.factors.get(BUDGET_FACTOR));
  const budgets = getUniqueValues(runs.map(getBudget).filter((budget) => budget > 0));
  budgets.sort((first, second) => first - second);
  if (budgets.length < 2) return hideChart("budget");
  const [metric] = layout.metrics;
  const metricKeys = listSelectedKeys(runs, metric);
  const yAxis = createMetricAxis(runs, metric, metricKeys);
  const listPoints = (series) =>
    budgets.map((budget) => {
      const pointRuns = series.runs.filter((run) => getBudget(run) === budget);
      return { x: budget, estimate: estimateOverSeeds(pointRuns, metricKeys) };
    });
  const unlimitedCount = runs.filter((run) => !(getBudget(run) > 0)).length;
  drawChart("budget", {
    rows: groupRuns(runs, [BUDGET_FACTOR]),
    hasPoints: (series) => listPoints(series).some((point) => point.estimate),
    createTraces: (series) => createErrorBarTrace(series, listPoints(series), yAxis.bounds),
    xAxis: { type: "log", tickvals: budgets, title: { text: "Part budget" } },
    yAxis,
    notes: [
      describeLevels(metricKeys),
      unlimitedCount > 0 && `Without a budget: ${formatCount(unlimitedCount, "run")}.`,
    ],
  });
}

function drawClassApChart(runs) {
  const allMetrics = listMetricKeys(runs).map((key) => splitLevel(key)[0]);
  const metrics = getUniqueValues(allMetrics.filter((metric) => metric.startsWith(CLASS_AP_PREFIX)));
  if (metrics.length === 0) return hideChart("class-ap");
  const keyLists = metrics.map((metric) => listSelectedKeys(runs, metric));
  const yAxis = { title: "AP, %", bounds: [0, 100] };
  const createTraces = (series, seriesIndex, seriesCount) => {
    const offset = CLASS_GROUP_WIDTH * ((seriesIndex + 0.5) / seriesCount - 0.5);
    const estimates = keyLists.map((keys) => estimateOverSeeds(series.runs, keys));
    const points = estimates.map((estimate, index) => ({ x: index + offset, estimate }));
    return { ...createErrorBarTrace(series, points, yAxis.bounds), mode: "markers", hoverinfo: "y+name" };
  };
  const classNames = metrics.map((metric) => escapePlotlyText(metric.slice(CLASS_AP_PREFIX.length)));
  drawChart("class-ap", {
    rows: groupRuns(runs),
    hasPoints: (series) => keyLists.some((keys) => estimateOverSeeds(series.runs, keys)),
    createTraces,
    xAxis: {
      tickvals: [...classNames.keys()],
      ticktext: classNames,
      ticklabeloverflow: "allow",
      tickangle: -40,
      range: [-0.5, classNames.length - 0.5],
    },
    yAxis,
    notes: [describeLevels(keyLists.flat())],
    usesSymbols: true,
  });
}
