// The view: what the controls select. The fragment of the URL stores the fields that differ from their defaults.
// Each of these fields is a list of strings. An item of `baseline` or `filter` reads "axis=value".
const LIST_FIELDS = ["metric", "rows", "columns", "baseline", "filter", "meanOver", "merge", "extra", "expanded"];
const TEXT_FIELDS = ["task", "curve", "image", "figureRun", "figure", "firstRun", "secondRun", "imageLevel"];

// The user's choices. `renderPage` derives the others from it: the selected entry of DATA.tasks, the choices with
// their defaults, and the argument of `computeTable`.
let choices = {};
let task;
let view;
let layout;

function readChoices() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  choices = {};
  for (const field of [...LIST_FIELDS, ...TEXT_FIELDS].filter((name) => parameters.has(name))) {
    const isList = LIST_FIELDS.includes(field);
    choices[field] = isList ? getUniqueValues(parameters.getAll(field).filter(Boolean)) : parameters.get(field);
  }
}

function writeChoices() {
  const parameters = new URLSearchParams();
  for (const [field, value] of Object.entries(choices)) {
    const items = [value].flat();
    for (const item of items.length > 0 ? items : [""]) parameters.append(field, item);
  }
  history.replaceState(null, "", `#${parameters}`);
}

function updateView(changes) {
  for (const [field, value] of Object.entries(changes)) {
    const isDefault = value === undefined || JSON.stringify(value) === JSON.stringify(task.defaultView[field]);
    if (isDefault) delete choices[field];
    else choices[field] = value;
  }
  writeChoices();
  renderPage();
}

/** Returns to the defaults of the task `taskName`. */
function resetView(taskName) {
  choices = {};
  updateView({ task: taskName === DATA.tasks[0].name ? undefined : taskName });
}

function formatAssignment([axis, value]) {
  return `${axis}=${value}`;
}

function parseAssignment(text) {
  const [axis, ...valuePieces] = text.split("=");
  return [axis, valuePieces.join("=")];
}

function parseFilters(assignments) {
  const groups = Map.groupBy(assignments.map(parseAssignment), ([axis]) => axis);
  return new Map([...groups].map(([axis, pairs]) => [axis, pairs.map(([, value]) => value)]));
}

function listAvailableAxes(metrics, merge) {
  const axes = [...task.factorValues.keys()].filter((factor) => !merge.includes(factor));
  if (listLevels(task.runs, metrics).length > 0) axes.push(LEVEL_AXIS);
  if (metrics.length > 1) axes.push(METRIC_AXIS);
  return axes;
}

/** Returns the layout of `view`, without the axes that the runs lack, as `resolve_view` does. */
function resolveLayout() {
  const knownMetrics = view.metric.filter((metric) => DATA.metrics.has(metric));
  const metrics = knownMetrics.length > 0 ? knownMetrics : task.defaultView.metric;
  const axes = listAvailableAxes(metrics, view.merge);
  const columns = view.columns.filter((axis) => axes.includes(axis));
  const rows = view.rows.filter((axis) => axes.includes(axis) && !columns.includes(axis));
  if (axes.includes(METRIC_AXIS) && ![...rows, ...columns].includes(METRIC_AXIS)) columns.unshift(METRIC_AXIS);
  const meanOver = findFirstAvailable(view.meanOver, axes);
  if (meanOver && ![...rows, ...columns].includes(meanOver)) rows.push(meanOver);
  const filters = parseFilters(view.filter);
  if (!axes.includes(LEVEL_AXIS)) filters.delete(LEVEL_AXIS);
  const hasPresetAxes = !["metric", "rows", "columns"].some((field) => field in choices);
  return {
    metrics,
    rows,
    columns,
    baseline: new Map(view.baseline.map(parseAssignment)),
    filters,
    meanOver,
    merge: view.merge,
    extras: view.extra.filter((metric) => task.metrics.includes(metric)),
    onlyColumns: hasPresetAxes ? task.onlyColumns.map(parseFilters) : [],
  };
}

function resolveView() {
  task = DATA.tasks.find(({ name }) => name === choices.task) ?? DATA.tasks[0];
  view = { ...task.defaultView, ...choices };
  layout = resolveLayout();
}

/** Returns the values of each axis that can be filtered, including those of unfinished trials. */
function listFilterValues() {
  const filterValues = new Map(task.factorValues);
  const trials = DATA.unfinishedRuns;
  for (const factor of listFactors(trials)) {
    const trialValues = trials.map((trial) => getFactorValue(trial, factor));
    filterValues.set(factor, getUniqueValues([...(filterValues.get(factor) ?? []), ...trialValues]));
  }
  filterValues.set(LEVEL_AXIS, listLevels(task.runs, layout.metrics));
  const seeds = getUniqueValues(task.runs.map((run) => run.seed));
  return filterValues.set(SEED_AXIS, seeds.sort((first, second) => first - second));
}

/** Returns the names in the URL that no run has, as in a link to another version of the page. */
function listUnknownChoices() {
  const filterValues = listFilterValues().set(LEVEL_AXIS, task.levels);
  const isKnownAxis = (axis) => filterValues.has(axis) || axis === METRIC_AXIS;
  const isKnownValue = ([axis, value]) => filterValues.get(axis)?.includes(value);
  const getChoices = (...fields) => fields.flatMap((field) => choices[field] ?? []);
  return [
    ...getChoices("task").filter((name) => name !== task.name),
    ...getChoices("metric").filter((metric) => !task.metrics.includes(metric)),
    ...getChoices("rows", "columns", "meanOver", "merge").filter((axis) => !isKnownAxis(axis)),
    ...getChoices("baseline", "filter").filter((assignment) => !isKnownValue(parseAssignment(assignment))),
    ...getChoices("figureRun", "firstRun", "secondRun").filter((name) => !DATA.runs.some((run) => run.name === name)),
  ];
}

/** Returns the first `maxCount` of `allItems` unless the user has asked for all, and the `controls` that ask. */
function limitItems(sectionId, allItems, maxCount, noun) {
  if (allItems.length <= maxCount) return { items: allItems, controls: [] };
  const isExpanded = view.expanded.includes(sectionId);
  const otherIds = view.expanded.filter((id) => id !== sectionId);
  const label = `Show all ${allItems.length} ${noun}, not only the first ${maxCount}`;
  const checkbox = renderCheckbox(`expand ${sectionId}`, label, isExpanded, (isChecked) =>
    updateView({ expanded: isChecked ? [...otherIds, sectionId] : otherIds }),
  );
  return { items: isExpanded ? allItems : allItems.slice(0, maxCount), controls: [checkbox] };
}
