// The title of the results table, and the sentences that state how it was computed and what it leaves out.

function listTableLevels(table) {
  return getUniqueValues([...table.levels.values()].flat()).sort();
}

function formatTableTitle(table) {
  const phrases = [table.layout.metrics.map((metric) => DATA.metrics.get(metric).label).join("; ")];
  const levels = listTableLevels(table);
  if (levels.length > 0 && ![...table.rowAxes, ...table.layout.columns].includes(LEVEL_AXIS)) {
    phrases.push(levels.length === 1 ? `at ${levels[0]}` : `mean over ${levels.join(", ")}`);
  }
  if (table.runs.some((run) => run.isSynthetic)) {
    phrases.push(table.runs.every((run) => run.isSynthetic) ? "on synthetic data" : "partly on synthetic data");
  }
  return phrases.join(", ");
}

function describeAssignments(pairs) {
  return [...pairs].map(([axis, values]) => `${formatAxisName(axis)} = ${[values].flat().join(", ")}`).join("; ");
}

function describeMeans(table) {
  const counts = formatRange(table.cells.map((cell) => cell.estimate.count));
  if (counts === "1") return "Each value is from n = 1 seed.";
  return `Mean over n = ${counts} seeds ± the half-width of its 95 % confidence interval (Student's t).`;
}

function describeIntervals(differences) {
  return [...Map.groupBy(differences, (difference) => difference.kind)].map(([kind, group]) => {
    const images = group[0].numImages ? ` (${formatRange(group.map((entry) => entry.numImages))} images)` : "";
    return `${kind === "seeds" ? "†, " : ""}${DATA.intervalLabels[kind]}${images}`;
  });
}

function describeBaseline(table) {
  const baseline = describeAssignments(table.layout.baseline);
  const differences = table.cells.map((cell) => cell.difference).filter(Boolean);
  if (!baseline || table.cells.every((cell) => cell.isBaseline)) return [];
  if (differences.length === 0) return [`No differences: the baseline, ${baseline}, has no comparable finished run.`];

  const isHidden = !table.cells.some((cell) => cell.isBaseline);
  const isSameData = [...table.baselines].every(([experiment, other]) => experiment.datasets === other.datasets);
  const hasOmittedReplicates = table.cells.some(
    (cell) => cell.difference && cell.metricKeys.some((key) => DATA.omittedReplicateKeys.includes(key)),
  );
  return [
    `Baseline: ${baseline}${isHidden ? " (hidden by the filters)" : ""}, on ${isSameData ? "the same" : "other"} data.`,
    `The 95 % interval of a difference from it: ${describeIntervals(differences).join("; ")}.`,
    "↑ and ↓: above and below the baseline, with an interval that excludes zero.",
    hasOmittedReplicates &&
      "The page has no room for the bootstrap of this metric. `partwise table` gives the interval over test images.",
    table.cells.some((cell) => !cell.difference && !cell.isBaseline) &&
      "A cell without a difference has no single comparable baseline.",
  ];
}

function describeSelection(table) {
  const { filters, merge, meanOver, onlyColumns } = table.layout;
  const countedRuns = new Set(
    table.cells.flatMap((cell) => {
      const runs = cell.experiments.flatMap((experiment) => experiment.runs);
      return runs.filter((run) => cell.metricKeys.every((key) => run.metrics.has(key)));
    }),
  );
  const omittedNames = table.runs.filter((run) => !countedRuns.has(run)).map((run) => run.name);
  const omissionReason = onlyColumns.length > 0 ? "are in none of these columns" : "lack the metric or a level";
  const labeledAxes = [...table.rowAxes, ...table.layout.columns, ...merge];
  const hiddenFactors = listFactors(table.runs).filter(
    (factor) => !labeledAxes.includes(factor) && new Set(table.runs.map((run) => getFactorValue(run, factor))).size > 1,
  );
  const baselineRuns = [...new Set(table.baselines.values())].flatMap((experiment) => experiment.runs);
  const codeVersionCount = new Set([...table.runs, ...baselineRuns].map((run) => run.sourceHash)).size;
  return [
    `Filters: ${describeAssignments(filters) || "none"}.`,
    merge.length > 0 && `Averaged regardless of ${merge.join(", ")}.`,
    meanOver && `Mean: over all values of ${formatAxisName(meanOver)}, for the seeds that have them all.`,
    omittedNames.length > 0 && `Left out, since they ${omissionReason}: ${formatNames(omittedNames)}.`,
    labeledAxes.includes(DATA_VERSION_FACTOR) && "Each data version is a different set of images or labels.",
    hiddenFactors.length > 0 && `The cells also differ in ${hiddenFactors.map(formatAxisName).join(", ")}.`,
    codeVersionCount > 1 && `The runs are from ${codeVersionCount} versions of the model code.`,
  ];
}

function describeTable(table) {
  if (table.cells.length === 0) return ["No run that passes the filters has the metric at every selected level."];
  const bestNote = table.cells.some((cell) => cell.isBest) && "Bold: the best comparable value.";
  const sentences = [describeMeans(table), ...describeBaseline(table), bestNote, ...describeSelection(table)];
  return [...sentences.filter(Boolean), ...DATA.notes];
}
