// The controls of the results table, and the filters, which also apply to the charts and the examples.
const NONE_OPTION = [[], "None"];

/** Returns a <select> for a list field of the view. `options` are [list, text] pairs, to which its value is added. */
function renderListSelect(field, label, options, onChange = (list) => updateView({ [field]: list })) {
  const selectedList = view[field];
  const extraLists = [task.defaultView[field], selectedList].filter((list) => list.length > 0);
  const textsByJson = new Map(options.map(([list, text]) => [JSON.stringify(list), text]));
  for (const list of extraLists.filter((extraList) => !textsByJson.has(JSON.stringify(extraList)))) {
    textsByJson.set(JSON.stringify(list), list.join(", "));
  }
  const selectList = (json) => onChange(JSON.parse(json));
  return renderSelect(field, label, [...textsByJson], JSON.stringify(selectedList), selectList);
}

function toOptions(values) {
  return values.map((value) => [[value], value]);
}

/** Selecting a column axis for the rows transposes the table. */
function setRows(rows) {
  const remainingColumns = layout.columns.filter((axis) => !rows.includes(axis));
  const isTransposed = remainingColumns.length < layout.columns.length;
  updateView({ rows, columns: isTransposed ? [...remainingColumns, ...layout.rows] : view.columns });
}

function setColumns(columns) {
  updateView({ columns, rows: view.rows.filter((axis) => !columns.includes(axis)) });
}

/** The options are each value of each factor, and then each row, which is one baseline for all the others. */
function listBaselineOptions(table) {
  const isComparable = ([factor, values]) => values.length > 1 && !view.merge.includes(factor);
  const factorValues = [...task.factorValues].filter(isComparable);
  const assignmentLists = factorValues.flatMap(([factor, values]) => values.map((value) => [[factor, value]]));
  if (table.rowAxes.length > 1 && table.rowAxes.every((axis) => task.factorValues.has(axis))) {
    const rows = table.rows.filter((row) => !row.includes(MEAN_VALUE));
    assignmentLists.push(...rows.map((row) => row.map((value, index) => [table.rowAxes[index], value])));
  }
  return assignmentLists.map((assignments) => [assignments.map(formatAssignment), describeAssignments(assignments)]);
}

function renderControls(table) {
  const axes = listAvailableAxes(layout.metrics, view.merge);
  const costs = task.metrics.filter((metric) => DATA.metrics.get(metric).isCost);
  const factors = [...task.factorValues.keys()];
  const meanAxes = axes.filter((axis) => axis !== METRIC_AXIS);
  const controls = [
    renderListSelect("metric", "Metric", toOptions(task.metrics)),
    renderListSelect("rows", "Rows", [[[], "Automatic"], ...toOptions(axes)], setRows),
    renderMultiSelect("columns", "Columns", axes, layout.columns, "None", setColumns),
    renderListSelect("baseline", "Baseline", [NONE_OPTION, ...listBaselineOptions(table)]),
    renderListSelect("meanOver", "Mean over", [NONE_OPTION, ...toOptions(meanAxes)]),
    renderMultiSelect("merge", "Merge", factors, view.merge, "None", (merge) => updateView({ merge })),
    costs.length > 0 &&
      renderMultiSelect("extra", "Costs", costs, layout.extras, "None", (extra) => updateView({ extra })),
  ];
  updateChildren(getElement("#controls"), controls.filter(Boolean));
}

function renderFilters() {
  const filters = parseFilters(view.filter);
  const setFilter = (axis, values) => {
    const newFilters = new Map(filters).set(axis, values);
    const assignments = [...newFilters].flatMap(([name, items]) => items.map((item) => [name, item]));
    updateView({ filter: assignments.map(formatAssignment) });
  };
  const controls = [...listFilterValues()]
    .filter(([, values]) => values.length > 0)
    .map(([axis, values]) => {
      const onChange = (selectedValues) => setFilter(axis, selectedValues);
      return renderMultiSelect(`filter ${axis}`, axis, values, filters.get(axis) ?? [], "All", onChange);
    });
  const resetButton = getCachedElement("reset", () => createButton("Reset view", () => resetView(task.name)));
  updateChildren(getElement("#filters"), [...controls, resetButton]);
}

/** Detectors and categorizers are not comparable, so the page shows one task at a time. */
function renderTaskButtons() {
  const buttons = DATA.tasks.map(({ name, runs }) => {
    const button = getCachedElement(`task ${name}`, () => createButton("", () => resetView(name)));
    button.textContent = `${name[0].toUpperCase()}${name.slice(1)}, ${formatCount(runs.length, "run")}`;
    button.ariaPressed = name === task.name;
    return button;
  });
  updateChildren(getElement("#tasks"), buttons.length > 1 ? buttons : []);
}
