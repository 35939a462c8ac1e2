// Experiments and their baselines. This mirrors experiments/results/comparison.py, and is tested against it.
// An experiment is {factors, runs, datasets}. Its runs differ only in their seed, and in merged factors.

function groupExperiments(runs, mergedFactors) {
  const factors = listFactors(runs).filter((factor) => !mergedFactors.includes(factor));
  const groups = Map.groupBy(runs, (run) => JSON.stringify(factors.map((factor) => getFactorValue(run, factor))));
  return [...groups.values()].map((groupRuns) => ({
    factors: new Map(factors.map((factor) => [factor, getFactorValue(groupRuns[0], factor)])),
    runs: groupRuns,
    datasets: getDatasetsKey(groupRuns),
  }));
}

function getDatasetsKey(runs) {
  return JSON.stringify(getUniqueValues(runs.map((run) => run.dataset)).sort());
}

function hasValues(experiment, values) {
  return [...values].every(([factor, value]) => experiment.factors.get(factor) === value);
}

/** Returns the one of `allCandidates` to compare `experiment` with, or undefined unless exactly one qualifies. */
function findBaseline(experiment, allCandidates, baselineFactors) {
  let candidates = allCandidates;
  for (const [factor, value] of experiment.factors) {
    if (!DATA.sweptFactors.includes(factor) || baselineFactors.includes(factor) || value === MISSING_VALUE) continue;
    candidates = candidates.filter((candidate) => [value, MISSING_VALUE].includes(candidate.factors.get(factor)));
  }
  if (!baselineFactors.some(isDataFactor)) {
    candidates = candidates.filter((candidate) => candidate.datasets === experiment.datasets);
  }
  for (const [factor, value] of experiment.factors) {
    const agreeingCandidates = candidates.filter((candidate) => candidate.factors.get(factor) === value);
    if (agreeingCandidates.length > 0) candidates = agreeingCandidates;
  }
  return candidates.length === 1 ? candidates[0] : undefined;
}

/** Returns a Map from seed to the mean over `experiments` and `metricKeys`, for the seeds that have all of them. */
function collectEstimates(experiments, metricKeys, withReplicates = false) {
  const getEstimate = (run, key) => ({
    value: run.metrics.get(key),
    replicates: withReplicates ? getReplicates(run, key) : undefined,
  });
  const estimateRun = (run) => averageEstimates(metricKeys.map((key) => getEstimate(run, key)));
  const runsBySeed = experiments.map((experiment) => {
    const completeRuns = experiment.runs.filter((run) => metricKeys.every((key) => run.metrics.has(key)));
    return Map.groupBy(completeRuns, (run) => run.seed);
  });
  const seeds = [...runsBySeed[0].keys()].filter((seed) => runsBySeed.every((groups) => groups.has(seed)));
  const estimateSeed = (seed) =>
    averageEstimates(runsBySeed.map((groups) => averageEstimates(groups.get(seed).map(estimateRun))));
  return new Map(seeds.map((seed) => [seed, estimateSeed(seed)]));
}
