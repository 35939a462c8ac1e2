// Compares two runs: their settings, and the test images on which their scores differ most.
const DIFFERING_IMAGE_COUNT = 6;
const MAX_DETECTION_COUNT = 10;
const MAX_ENCODED_SCORE = 65535;

/** Shows a run of each of two experiments, with the same seed if possible, at the level of a cell of the table. */
function openComparison(firstExperiment, secondExperiment, level) {
  const findPartner = (run) => secondExperiment.runs.find((other) => other.seed === run.seed);
  const firstRun = firstExperiment.runs.find(findPartner) ?? firstExperiment.runs[0];
  const secondRun = findPartner(firstRun) ?? secondExperiment.runs[0];
  const imageLevel = task.levels.includes(level) ? level : undefined;
  updateView({ firstRun: firstRun.name, secondRun: secondRun.name, imageLevel });
  getElement("#differences").focus({ preventScroll: true });
  getElement("#differences").scrollIntoView();
}

/** Returns a Map from the key and level of each test image of `run` to {run, sampleIndex, fileName, level, score}. */
function listOutcomes(run) {
  const { keys, levels, fileNames } = DATA.testSets[run.outcomes.testSetIndex];
  const outcomes = new Map();
  for (const [sampleIndex, encodedScore] of decodeArray(run.outcomes.encodedScores, Uint16Array).entries()) {
    const level = `L${levels[sampleIndex]}`;
    const score = encodedScore / MAX_ENCODED_SCORE;
    outcomes.set(`${keys[sampleIndex]} ${level}`, { run, sampleIndex, fileName: fileNames[sampleIndex], level, score });
  }
  return outcomes;
}

/** Returns the pair of outcomes on each common image at `level`, or at any level, by decreasing difference. */
function pairOutcomes(runs, level) {
  const [firstOutcomes, secondOutcomes] = runs.map(listOutcomes);
  const pairs = [...firstOutcomes]
    .filter(([id, outcome]) => secondOutcomes.has(id) && (level === undefined || outcome.level === level))
    .map(([id, outcome]) => [outcome, secondOutcomes.get(id)]);
  const getGap = ([first, second]) => Math.abs(first.score - second.score);
  return pairs.sort((first, second) => getGap(second) - getGap(first));
}

function createOutcomeFigure({ run, sampleIndex, score }) {
  const testSet = DATA.testSets[run.outcomes.testSetIndex];
  const thumbnail = testSet.thumbnails[sampleIndex];
  const predictions = run.outcomes.predictions[sampleIndex];
  const caption = `${run.name}: score ${(100 * score).toFixed(1)}`;
  if (!thumbnail || !predictions) return createElement("small", {}, createSwatch(run), caption);
  const categories = predictions.filter(({ box }) => !box).map(({ label }) => label);
  const detections = predictions.filter(({ box }) => box).sort((first, second) => second.score - first.score);
  const note =
    (categories.length > 0 && `Top categories: ${categories.join(", ")}`) ||
    (detections.length > MAX_DETECTION_COUNT && `The top ${MAX_DETECTION_COUNT} of ${detections.length} detections`);
  const example = { size: thumbnail.size, boxes: detections.slice(0, MAX_DETECTION_COUNT), note };
  return createExampleFigure(thumbnail, example, run, caption);
}

function renderDifferingImages(runs, level) {
  const errorRun = runs.find((run) => run.outcomes.error);
  const allPairs = errorRun ? [] : pairOutcomes(runs, level);
  const pairs = allPairs.filter(([first, second]) => first.score !== second.score).slice(0, DIFFERING_IMAGE_COUNT);
  renderGallery("differences", [runs.map((run) => run.name), level], () =>
    pairs.map((pair) => {
      const title = task.levels.length > 0 ? `${pair[0].fileName}, ${pair[0].level}` : pair[0].fileName;
      const figures = pair.map(createOutcomeFigure);
      return createElement("div", { class: "image-pair" }, createElement("h4", {}, title), figures);
    }),
  );

  const hasMissingImages = getElement("#differences .image-pair > small") !== null;
  const imageErrors = errorRun ? [] : runs.map((run) => DATA.testSets[run.outcomes.testSetIndex].error).filter(Boolean);
  renderNotes("differences", [
    errorRun && `${errorRun.name}: ${errorRun.outcomes.error}`,
    !errorRun && allPairs.length === 0 && "The runs have no test image in common.",
    allPairs.length > 0 && pairs.length === 0 && "The runs have the same score on every test image.",
    hasMissingImages && `Not every image is embedded. ${imageErrors[0] ?? ""}`,
    pairs.length > 0 && "A score is from 0 to 100. This command draws more images, with their ground truth:",
  ]);
  const runPaths = runs.map((run) => `${DATA.baseDirectory}/${run.name}`);
  const command = formatCommand(["compare", ...runPaths, ...(level ? ["--level", level.slice(1)] : [])]);
  const isDrawable = pairs.length > 0 || (errorRun && runs.every((run) => run.outcomes.isStored));
  getElement("#compare-command").textContent = isDrawable ? command : "";
}

function renderConfigDifferences([firstRun, secondRun]) {
  const rows = getUniqueValues([...Object.keys(firstRun.config), ...Object.keys(secondRun.config)])
    .filter((key) => firstRun.config[key] !== secondRun.config[key] && !key.startsWith("wandb."))
    .map((key) => [key, firstRun.config[key] ?? MISSING_VALUE, secondRun.config[key] ?? MISSING_VALUE]);
  if (rows.length === 0) rows.push(["None", "", ""]);
  fillTable(getElement("#config-differences"), ["Setting", firstRun.name, secondRun.name], rows);
}

/** By default, the runs are those of the table's first difference. */
function renderRunPair(table) {
  const allRuns = DATA.runs.filter((run) => run.task === task.name);
  getElement("#differences").hidden = allRuns.length < 2;
  if (allRuns.length < 2) return;
  const [experiment, baseline] = [...table.baselines][0] ?? [];
  const findRun = (name) => allRuns.find((run) => run.name === name);
  const firstRun = findRun(view.firstRun) ?? baseline?.runs[0] ?? allRuns[0];
  const candidates = [...(experiment?.runs ?? []), ...allRuns].filter((run) => run !== firstRun);
  const secondRun = findRun(view.secondRun) ?? candidates.find((run) => run.seed === firstRun.seed) ?? candidates[0];
  const level = findFirstAvailable([view.imageLevel], task.levels);

  const names = allRuns.map((run) => run.name);
  const selectRuns = (first, second) => updateView({ firstRun: first, secondRun: second });
  const levelOptions = [[undefined, "All"], ...task.levels];
  const controls = [
    renderSelect("firstRun", "First run", names, firstRun.name, (name) => selectRuns(name, secondRun.name)),
    renderSelect("secondRun", "Second run", names, secondRun.name, (name) => selectRuns(firstRun.name, name)),
    renderSelect("imageLevel", "Level", levelOptions, level, (imageLevel) => updateView({ imageLevel })),
  ];
  updateChildren(getElement("#differences form"), task.levels.length > 0 ? controls : controls.slice(0, 2));
  renderConfigDifferences([firstRun, secondRun]);
  renderDifferingImages([firstRun, secondRun], level);
}
