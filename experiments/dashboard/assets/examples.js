// The sections with images: predictions on one test image, and the figures of one run.
const MAX_EXAMPLE_COUNT = 12;
const FIGURE_TITLES = new Map([
  ["votes", "Votes for each detection"],
  ["heatmaps", "Spatial heatmaps"],
  ["concepts", "Top patches of each concept"],
  ["scale", "Scale ratios"],
  ["gallery", "Parts and their matches"],
  ["sharing", "Sharing between categories"],
  ["box_agreement", "Parts inside object boxes"],
]);

function createPlaceholder(text) {
  return createElement("p", { class: "placeholder" }, text);
}

/** Returns a <figure> of `image`, which is {url} or {error}, with the detections of `run` in `example`. */
function createExampleFigure(image, example, run, caption) {
  const content = image.url
    ? createEnlargeButton(drawDetections(image.url, example.size, example.boxes, DATA.classNames), caption)
    : createPlaceholder(image.error);
  const note = createElement("small", {}, example?.note);
  return createElement("figure", {}, content, createElement("figcaption", {}, createSwatch(run), caption, note));
}

/** Shows the selected test image with the predictions of one run of each row. */
function renderExamples(runs) {
  const imageTitles = new Map(runs.flatMap((run) => run.examples.map((example) => [example.imageId, example.title])));
  getElement("#examples").hidden = imageTitles.size === 0 && !runs.some((run) => run.examplesError);
  const imageId = imageTitles.has(view.image) ? view.image : [...imageTitles.keys()][0];
  const imageSelect = renderSelect("image", "Image", [...imageTitles], imageId, (image) => updateView({ image }));
  updateChildren(getElement("#examples form"), imageTitles.size > 0 ? [imageSelect] : []);

  const findExample = (run) => run.examples.find((example) => example.imageId === imageId);
  const findRun = (row) => row.runs.find(findExample) ?? row.runs.find((run) => run.examplesError);
  const rows = groupRuns(runs);
  const { items: visibleRows, controls } = limitItems("examples", rows.filter(findRun), MAX_EXAMPLE_COUNT, "rows");
  renderGallery("examples", [imageId, visibleRows.map((row) => [row.label, findRun(row).name])], () =>
    visibleRows.map((row) => {
      const run = findRun(row);
      const example = findExample(run);
      const image = example ? DATA.exampleImages[imageId] : { error: run.examplesError };
      return createExampleFigure(image, example, run, `${row.label}, seed ${run.seed}`);
    }),
  );
  updateChildren(getElement("#examples .limit"), controls);
  const otherLabels = rows.filter((row) => !findRun(row)).map((row) => row.label);
  const note = `No predictions on this image from: ${formatNames(otherLabels)}.`;
  renderNotes("examples", [otherLabels.length > 0 && note]);
}

/** Replaces a section's gallery if `contentKey` or the finished runs have changed, so that an image keeps the focus. */
function renderGallery(sectionId, contentKey, createFigures) {
  const gallery = getElement(`#${sectionId} .gallery`);
  const key = JSON.stringify([contentKey, getColorFactor(), DATA.resultsVersion]);
  if (gallery.contentKey !== key) gallery.replaceChildren(...createFigures());
  gallery.contentKey = key;
}

function getFigureTitle(name) {
  return FIGURE_TITLES.get(name) ?? name;
}

function createFigureContent(run, name) {
  const figure = run.figures[name];
  if (!figure) return createPlaceholder(`The page has reached its size limit for figures. See ${run.name}/figures.`);
  if (figure.error) return createPlaceholder(figure.error);
  const image = createElement("img", { src: figure.url, alt: getFigureTitle(name) });
  const button = createEnlargeButton(image, `${getFigureTitle(name)}, ${run.name}`);
  image.addEventListener("error", () => button.replaceWith(createPlaceholder(`${run.name}: this figure is damaged.`)));
  return button;
}

function renderFigure() {
  const runs = task.runs.filter((run) => Object.keys(run.figures).length > 0);
  getElement("#figures").hidden = runs.length === 0;
  if (runs.length === 0) return;

  const isEmbedded = (run) => Object.values(run.figures).some(Boolean);
  const run = runs.find(({ name }) => name === view.figureRun) ?? runs.find(isEmbedded) ?? runs[0];
  const orderedNames = getUniqueValues([...FIGURE_TITLES.keys(), ...Object.keys(run.figures)]);
  const names = orderedNames.filter((name) => Object.hasOwn(run.figures, name));
  const figureName = names.includes(view.figure) ? view.figure : names[0];
  const runOptions = runs.map((other) => [other.name, isEmbedded(other) ? other.name : `${other.name} (not embedded)`]);
  const figureOptions = names.map((name) => [name, getFigureTitle(name)]);
  updateChildren(getElement("#figures form"), [
    renderSelect("figureRun", "Run", runOptions, run.name, (figureRun) => updateView({ figureRun })),
    renderSelect("figure", "Figure", figureOptions, figureName, (figure) => updateView({ figure })),
  ]);
  renderGallery("figures", [run.name, figureName], () => [createFigureContent(run, figureName)]);
  const omittedCount = runs.filter((other) => !isEmbedded(other)).length;
  const note = `To limit the size of the page, the figures of ${formatCount(omittedCount, "run")} are not embedded.`;
  renderNotes("figures", [omittedCount > 0 && note]);
}
