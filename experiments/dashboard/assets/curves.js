// The chart of training curves.

/** Returns the value of `curve` at `step`, which lies within its steps, by linear interpolation. */
function interpolateCurve({ steps, values }, step) {
  const index = steps.findIndex((other) => other >= step);
  if (steps[index] === step) return values[index];
  const fraction = (step - steps[index - 1]) / (steps[index] - steps[index - 1]);
  return values[index - 1] + fraction * (values[index] - values[index - 1]);
}

/** Returns the points of the mean of `curves`, over the steps that all of them cover. */
function computeMeanCurve(curves) {
  const firstStep = Math.max(...curves.map(({ steps }) => steps[0]));
  const lastStep = Math.min(...curves.map(({ steps }) => steps.at(-1)));
  const allSteps = getUniqueValues(curves.flatMap(({ steps }) => steps)).sort((first, second) => first - second);
  return allSteps
    .filter((step) => step >= firstStep && step <= lastStep)
    .map((step) => ({ x: step, estimate: computeMeanInterval(curves.map((curve) => interpolateCurve(curve, step))) }));
}

function getCurve(run, curveName) {
  const curve = Object.hasOwn(run.curves, curveName) ? run.curves[curveName] : undefined;
  return curve?.steps.length > 0 ? curve : undefined;
}

function createSingleRunTrace(series, run, curveName, width) {
  const { steps, values } = getCurve(run, curveName);
  const trace = createLineTrace({ ...series, label: `${series.label}, seed ${run.seed}` }, steps, values);
  return { ...trace, line: { ...trace.line, width } };
}

/** The mean would jump where a seed ends. So it ends there too, and the longer seeds are also drawn on their own. */
function createCurveTraces(series, curveName, bounds) {
  const runs = series.runs.filter((run) => getCurve(run, curveName));
  if (!runs.every(isFinished)) return runs.map((run) => createSingleRunTrace(series, run, curveName, 2));
  const points = computeMeanCurve(runs.map((run) => getCurve(run, curveName)));
  const longerRuns = runs.filter((run) => getCurve(run, curveName).steps.at(-1) !== points.at(-1)?.x);
  const runTraces = longerRuns.map((run) => createSingleRunTrace(series, run, curveName, 0.7));
  return [createBandTrace(series, points, bounds), createMeanTrace(series, points), ...runTraces];
}

/** Returns a row for the unfinished `trials` of each setting. A run outside a sweep is a row of its own. */
function groupTrials(trials) {
  const getLabel = ({ name, factors, status }) =>
    `${factors.size > 0 ? formatLabel([...factors.keys()], [...factors.values()]) : name} (${status})`;
  return [...Map.groupBy(trials, getLabel)].map(([label, runs]) => ({ label, variant: "[]", runs }));
}

function drawTrainingChart(finishedRuns, unfinishedRuns) {
  const trials = unfinishedRuns.filter((run) => Object.keys(run.curves).length > 0);
  const runs = [...finishedRuns, ...trials];
  const curveNames = getUniqueValues(runs.flatMap((run) => Object.keys(run.curves)));
  const curveName = findFirstAvailable([view.curve, "train/loss", "train/error"], curveNames) ?? curveNames[0];
  const curveSelect = renderSelect("curve", "Curve", curveNames, curveName, (curve) => updateView({ curve }));
  updateChildren(getElement("#curves form"), curveNames.length > 0 ? [curveSelect] : []);

  const bounds = getMetricBounds(curveName ?? "", runs.flatMap((run) => getCurve(run, curveName)?.values ?? []), 1);
  const finishedRows = groupRuns(finishedRuns);
  const hasUnequalSeeds = finishedRows.some((row) => {
    const lastSteps = row.runs.map((run) => getCurve(run, curveName)?.steps.at(-1));
    return getUniqueValues(lastSteps.filter(Number.isFinite)).length > 1;
  });
  const plottedRows = finishedRows.filter((row) => row.runs.some((run) => getCurve(run, curveName)));
  const omittedRuns = plottedRows.flatMap((row) => row.runs.filter((run) => !getCurve(run, curveName)));
  const errors = [...finishedRuns, ...unfinishedRuns].map((run) => run.curveError).filter(Boolean);
  const isRunning = (run) => run.status === "running";
  drawChart("curves", {
    rows: [
      ...groupTrials(trials.filter(isRunning)),
      ...finishedRows,
      ...groupTrials(trials.filter((run) => !isRunning(run))),
    ],
    hasPoints: (series) => series.runs.some((run) => getCurve(run, curveName)),
    createTraces: (series) => createCurveTraces(series, curveName, bounds),
    xAxis: { title: { text: "Step" } },
    yAxis: { title: curveName ?? "", bounds },
    notes: [
      hasUnequalSeeds && "A mean ends with its shortest seed. Thin lines are the longer seeds.",
      trials.length > 0 && "Dotted lines are unfinished trials, which are in no mean.",
      omittedRuns.length > 0 &&
        `In no mean, since they lack this curve: ${formatNames(omittedRuns.map((run) => run.name))}.`,
      errors.length > 0 && formatNames(errors),
    ],
  });
}
