// Arranges experiments in rows and columns. This mirrors experiments/results/table.py, and is tested against it.
// `layout` has the fields of a resolved TableView, with Maps for `baseline`, `filters` and each of `onlyColumns`.
const MEAN_VALUE = "\u0000mean"; // The NUL keeps it distinct from the value of any factor.

/** A filter of an axis that the Map `values` lacks does not apply. */
function matchesFilters(values, filters) {
  return [...filters].every(([axis, accepted]) => !values.has(axis) || accepted.includes(values.get(axis)));
}

function getAxisValues(values, axes) {
  return axes.map((axis) => values.get(axis));
}

/** Returns `layout.rows`, and each other factor that has several values in one column. */
function selectRowAxes(experiments, layout) {
  const countGroups = (axes) =>
    new Set(experiments.map((experiment) => JSON.stringify(getAxisValues(experiment.factors, axes)))).size;
  const varyingFactors = [...(experiments[0]?.factors.keys() ?? [])].filter((factor) => {
    const isVersionOfMean = factor === DATA_VERSION_FACTOR && layout.meanOver;
    const fixedAxes = isVersionOfMean ? [...layout.columns, layout.meanOver] : layout.columns;
    return countGroups([...fixedAxes, factor]) > countGroups(fixedAxes);
  });
  return getUniqueValues([...layout.rows, ...varyingFactors]);
}

/** Returns the levels at which any of `runs` has `metric`, among those that pass `filters`. */
function findLevels(runs, metric, filters) {
  return listLevels(runs, [metric]).filter((level) => filters.get(LEVEL_AXIS)?.includes(level) ?? true);
}

function findBaselines(shownExperiments, experiments, baseline) {
  const candidates = experiments.filter((experiment) => hasValues(experiment, baseline));
  const pairs = shownExperiments
    .filter((experiment) => !hasValues(experiment, baseline))
    .map((experiment) => [experiment, findBaseline(experiment, candidates, [...baseline.keys()])]);
  return new Map(pairs.filter(([, baselineExperiment]) => baselineExperiment));
}

/** Yields the metric and the level of each cell of an experiment, with the metric keys that the cell averages. */
function* iterateMetricKeys({ layout, rowAxes, levels }) {
  const hasLevelAxis = [...rowAxes, ...layout.columns].includes(LEVEL_AXIS);
  for (const [metric, metricLevels] of levels) {
    if (metricLevels.length === 0) {
      const isFiltered = layout.filters.has(LEVEL_AXIS) && metric.startsWith("test/");
      if (!isFiltered) yield [metric, "", [metric]];
      continue;
    }
    const levelKeys = metricLevels.map((level) => insertLevel(metric, level));
    if (hasLevelAxis) yield* metricLevels.map((level, index) => [metric, level, [levelKeys[index]]]);
    if (!hasLevelAxis || layout.meanOver === LEVEL_AXIS) yield [metric, MEAN_VALUE, levelKeys];
  }
}

/** Yields the factors of each experiment, and then of each complete mean over a factor, with the experiments. */
function* iterateGroups({ layout, rowAxes }, experiments) {
  yield* experiments.map((experiment) => [experiment.factors, [experiment]]);
  const meanFactor = layout.meanOver;
  if (!meanFactor || meanFactor === LEVEL_AXIS) return;
  const otherAxes = [...rowAxes, ...layout.columns].filter((axis) => axis !== meanFactor);
  const groups = Map.groupBy(experiments, ({ factors }) => JSON.stringify(getAxisValues(factors, otherAxes)));
  const valueCount = new Set(experiments.map(({ factors }) => factors.get(meanFactor))).size;
  for (const group of groups.values()) {
    if (group.length === valueCount) yield [new Map(group[0].factors).set(meanFactor, MEAN_VALUE), group];
  }
}

function computeCell(table, experiments, metric, metricKeys) {
  const baselines = experiments.map((experiment) => table.baselines.get(experiment));
  const hasBaseline = baselines.every(Boolean);
  const estimates = collectEstimates(experiments, metricKeys, hasBaseline);
  if (estimates.size === 0) return undefined;
  const { baseline } = table.layout;
  return {
    metric,
    metricKeys,
    experiments,
    estimate: computeMeanInterval([...estimates.values()].map((estimate) => estimate.value)),
    difference: hasBaseline ? compareGroups(estimates, collectEstimates(baselines, metricKeys, true)) : undefined,
    isBaseline: baseline.size > 0 && experiments.every((experiment) => hasValues(experiment, baseline)),
    isBest: false,
  };
}

/** Returns the cells that have a value. Each has its `row` and its `column`, and the Map `values` of all axes. */
function computeCells(table, experiments) {
  const { onlyColumns, columns } = table.layout;
  const cells = [];
  for (const [factors, group] of iterateGroups(table, experiments)) {
    for (const [metric, level, metricKeys] of iterateMetricKeys(table)) {
      const values = new Map(factors).set(METRIC_AXIS, metric).set(LEVEL_AXIS, level);
      if (onlyColumns.length > 0 && !onlyColumns.some((filters) => matchesFilters(values, filters))) continue;
      const cell = computeCell(table, group, metric, metricKeys);
      const position = { values, row: getAxisValues(values, table.rowAxes), column: getAxisValues(values, columns) };
      if (cell) cells.push({ ...cell, ...position });
    }
  }
  return cells;
}

/** Returns the distinct `keys`, each of which lists a value for each of `axes`, in order. */
function sortKeys(keys, axes, task, metrics = []) {
  const ranks = axes.map((axis) => {
    const values = axis === LEVEL_AXIS ? ["", ...task.levels] : (task.factorValues.get(axis) ?? metrics);
    return new Map([...values, MEAN_VALUE].map((value, index) => [value, index]));
  });
  const uniqueKeys = [...new Map(keys.map((key) => [JSON.stringify(key), key])).values()];
  return uniqueKeys.sort((first, second) => {
    const index = first.findIndex((value, axisIndex) => value !== second[axisIndex]);
    return ranks[index].get(first[index]) - ranks[index].get(second[index]);
  });
}

/** Returns the factor whose values are compared side by side, or undefined if the comparison is between rows. */
function findComparedColumnAxis({ layout, rowAxes }) {
  if (layout.baseline.size > 0) return layout.columns.find((axis) => layout.baseline.has(axis));
  const isComparable = (axis) => axis !== LEVEL_AXIS && axis !== METRIC_AXIS && !isDataFactor(axis);
  return findFirstAvailable([[...rowAxes, ...layout.columns].find(isComparable)], layout.columns);
}

function markBestCells(table) {
  const comparedAxis = findComparedColumnAxis(table);
  const fixedAxes = [...table.rowAxes, ...table.layout.columns].filter((axis) =>
    comparedAxis ? axis !== comparedAxis : [...table.layout.columns, LEVEL_AXIS, METRIC_AXIS].includes(axis),
  );
  const groups = Map.groupBy(table.cells, (cell) => {
    const datasets = getDatasetsKey(cell.experiments.flatMap((experiment) => experiment.runs));
    const isMean = [...cell.row, ...cell.column].includes(MEAN_VALUE);
    return JSON.stringify([datasets, isMean, getAxisValues(cell.values, fixedAxes)]);
  });
  for (const cells of groups.values()) {
    const means = getUniqueValues(cells.map((cell) => cell.estimate.mean));
    const bestMean = DATA.metrics.get(cells[0].metric).isLowerBetter ? Math.min(...means) : Math.max(...means);
    for (const cell of cells) cell.isBest = means.length > 1 && cell.estimate.mean === bestMean;
  }
}

function computeTable(task, layout) {
  const { filters, merge } = layout;
  const runFilters = new Map([...filters].filter(([axis]) => axis === SEED_AXIS || merge.includes(axis)));
  const runs = task.runs.filter((run) => matchesFilters(new Map(run.factors).set(SEED_AXIS, run.seed), runFilters));
  const allExperiments = groupExperiments(runs, merge);
  const experiments = allExperiments.filter((experiment) => matchesFilters(experiment.factors, filters));
  const shownRuns = experiments.flatMap((experiment) => experiment.runs);
  const table = {
    layout,
    experiments,
    runs: shownRuns,
    rowAxes: selectRowAxes(experiments, layout),
    levels: new Map(layout.metrics.map((metric) => [metric, findLevels(shownRuns, metric, filters)])),
    baselines: findBaselines(experiments, allExperiments, layout.baseline),
  };
  table.cells = computeCells(table, experiments);
  table.rows = sortKeys(table.cells.map((cell) => cell.row), table.rowAxes, task, layout.metrics);
  table.columns = sortKeys(table.cells.map((cell) => cell.column), layout.columns, task, layout.metrics);
  markBestCells(table);
  return table;
}
