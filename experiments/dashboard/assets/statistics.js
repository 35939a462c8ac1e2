// Means and 95 % confidence intervals. This mirrors experiments/results/bootstrap.py, and is tested against it.
// An estimate is {value, replicates}, where the optional `replicates` is {key, numImages, values}.

function computeSum(values) {
  return values.reduce((total, value) => total + value, 0);
}

function computeMean(values) {
  return computeSum(values) / values.length;
}

function computeVariance(values) {
  const mean = computeMean(values);
  return computeSum(values.map((value) => (value - mean) ** 2)) / (values.length - 1);
}

function subtractArrays(first, second) {
  return first.map((value, index) => value - second[index]);
}

function averageArrays(arrays) {
  const means = new Float64Array(arrays[0].length);
  for (const array of arrays) {
    for (let index = 0; index < means.length; index++) means[index] += array[index] / arrays.length;
  }
  return means;
}

/** Returns the squared half-width of the t interval of the mean of `values`. */
function computeSeedTerm(values) {
  return (DATA.tQuantiles[values.length] ** 2 * computeVariance(values)) / values.length;
}

/** Returns {count, mean, halfWidth}, or undefined for no values. A single value has no `halfWidth`. */
function computeMeanInterval(values) {
  const count = values.length;
  if (count === 0) return undefined;
  return { count, mean: computeMean(values), halfWidth: count > 1 ? Math.sqrt(computeSeedTerm(values)) : undefined };
}

/** Returns the mean of one seed's `estimates`, such as those of several occlusion levels. */
function averageEstimates(estimates) {
  if (estimates.length === 1) return estimates[0];
  const value = computeMean(estimates.map((estimate) => estimate.value));
  const replicates = estimates.map((estimate) => estimate.replicates);
  if (!replicates.every(Boolean)) return { value };
  const key = getUniqueValues(replicates.map((entry) => entry.key)).sort().join("+");
  const numImages = Math.min(...replicates.map((entry) => entry.numImages));
  return { value, replicates: { key, numImages, values: averageArrays(replicates.map((entry) => entry.values)) } };
}

/** Returns the share of the variance of the mean of `matrix`, which has a row per seed, that the seeds do not share. */
function computeInteractionVariance(matrix) {
  const means = averageArrays(matrix);
  return computeMean(matrix.map((row) => computeVariance(subtractArrays(row, means)))) / (matrix.length - 1);
}

/**
 * Returns {mean, halfWidth, kind, count, numImages} for the difference between two Maps from seed to estimate, or
 * undefined if one is empty. `kind` is a key of DATA.intervalLabels.
 */
function compareGroups(estimates, baselineEstimates) {
  if (estimates.size === 0 || baselineEstimates.size === 0) return undefined;
  const commonSeeds = [...estimates.keys()].filter((seed) => baselineEstimates.has(seed));
  const isPaired = commonSeeds.length > 1;
  const groups = [estimates, baselineEstimates].map((group) =>
    isPaired ? commonSeeds.map((seed) => group.get(seed)) : [...group.values()],
  );
  const count = Math.min(...groups.map((group) => group.length));
  const getIndependentSamples = ([first, second], subtract) => {
    if (count === 1) return [];
    return isPaired ? [first.map((item, index) => subtract(item, second[index]))] : [first, second];
  };

  const values = groups.map((group) => group.map((estimate) => estimate.value));
  const mean = computeMean(values[0]) - computeMean(values[1]);
  const seedTerm = computeSum(getIndependentSamples(values, (first, second) => first - second).map(computeSeedTerm));

  const replicates = groups.flat().map((estimate) => estimate.replicates);
  if (!replicates.every((entry) => entry && entry.key === replicates[0].key)) {
    return count === 1 ? { mean, kind: "none", count } : { mean, halfWidth: Math.sqrt(seedTerm), kind: "seeds", count };
  }

  const numImages = Math.min(...replicates.map((entry) => entry.numImages));
  const matrices = groups.map((group) => group.map((estimate) => estimate.replicates.values));
  const imageVariance = computeVariance(subtractArrays(...matrices.map(averageArrays)));
  const sampleMatrices = getIndependentSamples(matrices, subtractArrays);
  const interactionVariance = computeSum(sampleMatrices.map(computeInteractionVariance));
  const imageFactor = (DATA.tQuantiles[numImages] ** 2 * numImages) / (numImages - 1);
  const halfWidth = Math.sqrt(imageFactor * imageVariance + Math.max(0, seedTerm - imageFactor * interactionVariance));
  return { mean, halfWidth, kind: count === 1 ? "images" : "bootstrap", count, numImages };
}

/** One seed is never enough, since another could reverse the sign. */
function isSignificant(difference) {
  return difference.count > 1 && Math.abs(difference.mean) > difference.halfWidth;
}
