// Renders the page whenever the view or the data changes.

function renderSummary() {
  const counts = [formatCount(DATA.runs.length, "finished run")];
  for (const [status, runs] of Map.groupBy(DATA.unfinishedRuns, (run) => run.status)) {
    counts.push(`${runs.length} ${status}`);
  }
  getElement("#summary").textContent = counts.join(" · ");
}

function renderFinishedRuns(table) {
  renderTaskButtons();
  renderControls(table);
  renderResults(table);
  renderPublishedResults();
  drawOcclusionChart(table.runs);
  drawBudgetChart(table.runs);
  drawClassApChart(table.runs);
  renderExamples(table.runs);
  renderFigure();
  renderRunPair(table);
}

/** With `keepsResults`, the sections about finished runs stay as they are, and so do a selection and the focus. */
function renderPage(keepsResults = false) {
  resolveView();
  const hasResults = task.runs.length > 0;
  getElement("#view").hidden = false;
  getElement("#controls").hidden = !hasResults;
  getElement("#results").hidden = !hasResults;
  renderSummary();
  renderFilters();
  renderUnfinishedRuns();
  const unknownChoices = listUnknownChoices();
  const note = `The link asks for what no run has: ${formatNames(unknownChoices)}.`;
  renderNotes("view", [unknownChoices.length > 0 && note]);

  const table = computeTable(task, layout);
  if (hasResults && !keepsResults) renderFinishedRuns(table);
  const trials = DATA.unfinishedRuns.filter((run) =>
    matchesFilters(new Map(run.factors).set(SEED_AXIS, run.seed), layout.filters),
  );
  drawTrainingChart(table.runs, trials);
}

function renderLocation() {
  readChoices();
  renderPage();
}

loadData(getElement("#data").textContent);
renderLocation();
window.addEventListener("hashchange", renderLocation);
if (DATA.isWatched) startWatching();
