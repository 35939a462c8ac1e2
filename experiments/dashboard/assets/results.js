// Renders the results table.
const MAX_ROW_COUNT = 200;
const MAX_COLUMN_COUNT = 40;
const LEVEL_DESCRIPTIONS = new Map([
  ["L0", "unoccluded"],
  ["L1", "20–40 % occluded"],
  ["L2", "40–60 % occluded"],
  ["L3", "60–80 % occluded"],
]);

/** Returns the mean of `cost` over the runs of each of `cells`, as one value or a range. */
function formatCost(cells, cost) {
  const means = cells.filter(Boolean).map((cell) => {
    const runs = cell.experiments.flatMap((experiment) => experiment.runs);
    return computeMean(runs.map((run) => run.metrics.get(cost)).filter(Number.isFinite));
  });
  const sortedMeans = means.filter(Number.isFinite).sort((first, second) => first - second);
  if (sortedMeans.length === 0) return MISSING_VALUE;
  return getUniqueValues([sortedMeans[0], sortedMeans.at(-1)].map((mean) => formatNumber(mean, cost))).join("–");
}

/** A table without row axes has one row, which is named after its method if it has only one. */
function formatOnlyRowLabel(table) {
  const factor = getColorFactor();
  const values = getUniqueValues(table.runs.map((run) => getFactorValue(run, factor)));
  return values.length === 1 && values[0] !== MISSING_VALUE ? formatLabel([factor], values, true) : "All runs";
}

/**
 * Returns {rowHeading, columns, rows} for the page and the exports. A column is {label, level}, and a row is
 * {label, cells}. A cell is one of `table.cells`, the text of a cost, or undefined.
 */
function arrangeTable(table) {
  const { columns: columnAxes, metrics, extras } = table.layout;
  const cellsByPosition = new Map(table.cells.map((cell) => [JSON.stringify([cell.row, cell.column]), cell]));
  const rowKeys = table.rows.toSorted((first, second) => first.includes(MEAN_VALUE) - second.includes(MEAN_VALUE));
  const rows = rowKeys.map((row) => ({
    label: row.length > 0 ? formatLabel(table.rowAxes, row) : formatOnlyRowLabel(table),
    isMean: row.includes(MEAN_VALUE),
    cells: table.columns.map((column) => cellsByPosition.get(JSON.stringify([row, column]))),
  }));
  const columns = table.columns.map((column) => ({
    label: columnAxes.length > 0 ? formatLabel(columnAxes, column, true) : DATA.metrics.get(metrics[0]).label,
    level: column[columnAxes.indexOf(LEVEL_AXIS)],
  }));

  // A cost belongs to a method, so it is a row if the methods are columns.
  const getLabel = (cost) => DATA.metrics.get(cost).label;
  if (findComparedColumnAxis(table) === undefined) {
    columns.push(...extras.map((cost) => ({ label: getLabel(cost) })));
    for (const { cells } of rows) cells.push(...extras.map((cost) => formatCost(cells, cost)));
  } else {
    const costCells = columns.map((_, index) => {
      const filledRows = rows.filter((row) => row.cells[index]);
      const meanRows = filledRows.filter((row) => row.isMean);
      return (meanRows.length > 0 ? meanRows : filledRows).map((row) => row.cells[index]);
    });
    for (const cost of extras) {
      rows.push({ label: getLabel(cost), cells: costCells.map((cells) => formatCost(cells, cost)) });
    }
  }
  return { rowHeading: table.rowAxes.map(formatAxisName).join(" · "), columns, rows };
}

/** Returns the difference with an arrow if it is significant, and a dagger if its interval covers only the seeds. */
function formatDifference({ difference, metric }) {
  const arrow = isSignificant(difference) && (difference.mean > 0 ? "↑" : "↓");
  const dagger = difference.kind === "seeds" && "†";
  return [formatEstimate(difference, metric, true), arrow, dagger].filter(Boolean).join(" ");
}

function createDifferenceElement(cell, table) {
  const { difference, metric, experiments } = cell;
  const isImprovement = DATA.metrics.get(metric).isLowerBetter === difference.mean < 0;
  const verdict = isSignificant(difference) ? (isImprovement ? "better" : "worse") : "";
  const title = `${verdict ? `Significantly ${verdict}` : "Not significant"}: ${DATA.intervalLabels[difference.kind]}`;
  const attributes = { class: `difference ${verdict}`, title };
  if (experiments.length > 1) return createElement("small", attributes, formatDifference(cell));
  const [experiment] = experiments;
  const compareRuns = () => openComparison(table.baselines.get(experiment), experiment, cell.values.get(LEVEL_AXIS));
  return createButton(formatDifference(cell), compareRuns, attributes);
}

function createResultCell(cell, table) {
  if (typeof cell !== "object") return cell ?? MISSING_VALUE;
  return createElement(
    "td",
    cell.isBest ? { class: "best" } : {},
    createElement("span", { class: "mean" }, formatEstimate(cell.estimate, cell.metric)),
    createElement("small", { class: "seeds" }, ` n=${cell.estimate.count}`),
    cell.difference && createDifferenceElement(cell, table),
    cell.isBaseline && createElement("small", { class: "baseline" }, "baseline"),
  );
}

function createRowHeading(row, table) {
  const firstCell = row.cells.find((cell) => cell?.experiments);
  const hasColor = firstCell && table.rowAxes.includes(getColorFactor()) && !row.isMean;
  return [hasColor && createSwatch(firstCell.experiments[0].runs[0]), row.label];
}

function createColumnHeading({ label, level }) {
  return [label, LEVEL_DESCRIPTIONS.has(level) && createElement("small", {}, LEVEL_DESCRIPTIONS.get(level))];
}

/** Returns the arguments of `partwise table` that give the current view. */
function listTableArguments() {
  const commandArguments = ["table", ...DATA.directories];
  const addOption = (option, values) => commandArguments.push(option, ...values);
  if (["metric", "rows", "columns"].some((field) => field in choices)) {
    addOption("--metric", layout.metrics);
    addOption("--rows", layout.rows);
    addOption("--columns", layout.columns);
  }
  // The default baseline depends on the other fields.
  if (["baseline", "metric", "rows", "columns", "meanOver", "merge"].some((field) => field in choices)) {
    if (layout.baseline.size === 0) addOption("--no-baseline", []);
    for (const assignment of view.baseline) addOption("--baseline", [assignment]);
  }
  // A filter of the sweep's preset is undone by one that accepts every value.
  const presetAxes = [...parseFilters(task.defaultView.filter).keys()];
  const openFilters = [...listFilterValues()].filter(([axis]) => presetAxes.includes(axis));
  const filters = new Map([...openFilters, ...layout.filters]);
  for (const [axis, values] of filters) {
    for (const value of values) addOption("--filter", [formatAssignment([axis, value])]);
  }
  if ("meanOver" in choices) addOption("--mean-over", [layout.meanOver ?? "none"]);
  if ("merge" in choices) addOption("--merge", layout.merge);
  if ("extra" in choices) addOption("--extra", layout.extras);
  return commandArguments;
}

function renderResults(table) {
  const grid = arrangeTable(table);
  const rows = limitItems("rows", grid.rows, MAX_ROW_COUNT, "rows");
  const columns = limitItems("columns", grid.columns, MAX_COLUMN_COUNT, "columns");
  const rowContents = rows.items.map((row) => [
    createRowHeading(row, table),
    ...row.cells.slice(0, columns.items.length).map((cell) => createResultCell(cell, table)),
  ]);
  fillTable(getElement("#table"), [grid.rowHeading, ...columns.items.map(createColumnHeading)], rowContents);
  updateChildren(getElement("#results .limit"), [...rows.controls, ...columns.controls]);

  const title = formatTableTitle(table);
  const notes = describeTable(table);
  getElement("#table-title").textContent = title;
  getElement("#level-note").hidden = task.levels.length === 0;
  getElement("#table-command").textContent = formatCommand(listTableArguments());
  renderNotes("results", [notes.join(" ")]);
  updateChildren(getElement("#exports"), renderExportButtons({ ...grid, table, title, notes }));
}
