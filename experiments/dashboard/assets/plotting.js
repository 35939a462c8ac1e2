// Draws series with Plotly. A series is {label, color, dash, symbol, runs}, and a point is {x, estimate}, where
// `estimate` is a result of `computeMeanInterval`. `bounds` is the [minimum, maximum] that a metric can have.
const MAX_SERIES_COUNT = 12;
const DASHES = ["solid", "dash", "dashdot", "longdash", "longdashdot"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star"];
const SYMBOL_CHARACTERS = "●■◆▲✖▼★";
const BAND_OPACITY_HEX = "26";
const AXIS_STYLE = { gridcolor: "#edf0f5", zeroline: false, automargin: true };
const CHART_TIMEOUT_MS = 3000;
const AXIS_PADDING_FRACTION = 0.05;

// The arguments of `Plotly.react` by chart element, for the charts that are not drawn yet
const pendingCharts = new Map();
const documentParsed = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
let plotlyLoaded;
let isDrawing = false;

/** Resolves when a chart comes near the viewport, or after a timeout, so that a printed page has its charts. */
function waitForVisibleChart() {
  return new Promise((resolve) => {
    const resolveIfVisible = (entries) => entries.some((entry) => entry.isIntersecting) && resolve();
    const observer = new IntersectionObserver(resolveIfVisible, { rootMargin: "100px" });
    for (const chart of document.querySelectorAll(".chart")) observer.observe(chart);
    setTimeout(resolve, CHART_TIMEOUT_MS);
  });
}

/** Loads Plotly from its embedded source. The browser compiles a script with a URL outside of the main thread. */
function loadPlotly() {
  const source = new Blob([getElement("#plotly-source").textContent], { type: "text/javascript;charset=utf-8" });
  const script = createElement("script", { src: URL.createObjectURL(source) });
  document.body.append(script);
  return new Promise((resolve) => script.addEventListener("load", resolve));
}

function waitForPaint() {
  return new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}

/** Draws one chart per frame, so that the table appears first and the controls respond in between. */
async function drawPendingCharts() {
  if (isDrawing) return;
  isDrawing = true;
  await documentParsed;
  await waitForPaint();
  getElement("main").ariaBusy = "true";
  plotlyLoaded ??= waitForVisibleChart().then(loadPlotly); // Running it blocks the controls for up to a second.
  await plotlyLoaded;
  for (const [chart, { traces, plotLayout }] of pendingCharts) {
    pendingCharts.delete(chart);
    const size = { width: chart.clientWidth, height: chart.clientHeight };
    Plotly.react(chart, traces, { ...plotLayout, ...size }, { displayModeBar: false });
    await waitForPaint();
  }
  isDrawing = false;
  getElement("main").ariaBusy = "false";
}

const chartResizeObserver = new ResizeObserver((entries) => {
  for (const { target: chart } of entries) {
    const isResized = chart.layout && chart.clientWidth > 0 && chart.clientWidth !== chart.layout.width;
    if (isResized) Plotly.relayout(chart, { width: chart.clientWidth });
  }
});

/** Plotly interprets a subset of HTML in labels. */
function escapePlotlyText(text) {
  return text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** Returns a series for each row of `groupRuns`. Rows of one color differ in their dashes and symbols. */
function createSeries(rows) {
  const variants = getUniqueValues(rows.map((row) => row.variant));
  return rows.map(({ label, variant, runs }) => {
    const variantIndex = variants.indexOf(variant);
    const dash = runs.every(isFinished) ? DASHES[variantIndex % DASHES.length] : "dot";
    return { label, color: getRunColor(runs[0]), dash, symbol: SYMBOLS[variantIndex % SYMBOLS.length], runs };
  });
}

/** Returns the ends of the confidence interval, within `bounds`. */
function clipInterval({ mean, halfWidth = 0 }, bounds) {
  return [clamp(mean - halfWidth, ...bounds), clamp(mean + halfWidth, ...bounds)];
}

function createLineTrace(series, x, y) {
  return {
    x,
    y,
    name: escapePlotlyText(series.label),
    mode: x.length > 1 ? "lines" : "markers",
    line: { color: series.color, dash: series.dash },
    marker: { size: 7, color: series.color, symbol: series.symbol },
    cliponaxis: false,
  };
}

function createMeanTrace(series, points) {
  return createLineTrace(series, points.map((point) => point.x), points.map((point) => point.estimate.mean));
}

function createErrorBarTrace(series, allPoints, bounds) {
  const points = allPoints.filter((point) => point.estimate);
  const trace = createMeanTrace(series, points);
  const intervals = points.map((point) => clipInterval(point.estimate, bounds));
  const errorBars = {
    array: intervals.map(([, high], index) => high - trace.y[index]),
    arrayminus: intervals.map(([low], index) => trace.y[index] - low),
    color: series.color,
    thickness: 1.2,
    width: intervals.some(([low, high]) => high > low) ? 3 : 0,
  };
  return { ...trace, mode: "lines+markers", error_y: errorBars };
}

function createBandTrace(series, points, bounds) {
  const steps = points.map((point) => point.x);
  const intervals = points.map((point) => clipInterval(point.estimate, bounds));
  return {
    x: [...steps, ...steps.toReversed()],
    y: [...intervals.map(([, high]) => high), ...intervals.map(([low]) => low).toReversed()],
    mode: "lines",
    line: { width: 0 },
    fill: "toself",
    fillcolor: series.color + BAND_OPACITY_HEX,
    hoverinfo: "skip",
  };
}

/** Returns the range of the values and error bars of `traces`, with padding that stays within `bounds`. */
function computeAxisRange(traces, bounds) {
  let minimum = Infinity;
  let maximum = -Infinity;
  for (const { y, error_y: errorBars } of traces) {
    for (const [index, value] of y.entries()) {
      minimum = Math.min(minimum, value - (errorBars?.arrayminus[index] ?? 0));
      maximum = Math.max(maximum, value + (errorBars?.array[index] ?? 0));
    }
  }
  const padding = AXIS_PADDING_FRACTION * (maximum - minimum || Math.abs(maximum) || 1);
  return [clamp(minimum - padding, ...bounds), clamp(maximum + padding, ...bounds)];
}

function createSymbolSample({ color, symbol }) {
  const character = SYMBOL_CHARACTERS[SYMBOLS.indexOf(symbol)];
  return createElement("span", { class: "symbol", style: `color: ${color}` }, character);
}

function createLineSample({ color, dash }) {
  const dashArray = { dot: "3 3", dash: "7 4", dashdot: "7 3 2 3", longdash: "13 4", longdashdot: "13 3 2 3" }[dash];
  const attributes = { x2: 28, y1: 5, y2: 5, stroke: color, "stroke-width": 3, "stroke-dasharray": dashArray ?? "" };
  return createSvgElement("svg", { width: 28, height: 10 }, createSvgElement("line", attributes));
}

function hideChart(sectionId) {
  getElement(`#${sectionId}`).hidden = true;
  pendingCharts.delete(getElement(`#${sectionId} .chart`));
}

/**
 * Draws a chart with its legend and notes, or hides the section if there is nothing to show.
 *
 * `createTraces(series, seriesIndex, seriesCount)` returns a trace or an array of traces, and `hasPoints(series)`
 * whether they would have points. `yAxis` is {title, bounds}. With `usesSymbols`, the legend has no lines.
 */
function drawChart(sectionId, { rows, hasPoints, createTraces, xAxis, yAxis, notes = [], usesSymbols = false }) {
  const allSeries = createSeries(rows);
  const drawableSeries = allSeries.filter(hasPoints);
  const section = document.getElementById(sectionId);
  const chart = section.querySelector(".chart");
  chart.hidden = drawableSeries.length === 0;
  section.hidden = chart.hidden && !notes.some(Boolean);

  const { items: visibleSeries, controls } = limitItems(sectionId, drawableSeries, MAX_SERIES_COUNT, "series");
  const emptyLabels = allSeries.filter((series) => !hasPoints(series)).map((series) => series.label);
  const createSample = usesSymbols ? createSymbolSample : createLineSample;
  const legendItems = visibleSeries.map((series) => createElement("li", {}, createSample(series), series.label));
  section.querySelector(".legend").replaceChildren(...legendItems);
  updateChildren(section.querySelector(".limit"), controls);
  renderNotes(sectionId, [emptyLabels.length > 0 && `No values for: ${formatNames(emptyLabels)}.`, ...notes]);
  pendingCharts.delete(chart);
  if (chart.hidden) return;

  const traces = visibleSeries.flatMap((series, index) => createTraces(series, index, visibleSeries.length));
  const plotLayout = {
    font: { family: "system-ui, sans-serif", color: "#1b2230" },
    margin: { l: 52, r: 10, t: 10, b: 40 },
    showlegend: false,
    uirevision: location.hash, // The zoom survives new data, but not another view.
    hoverlabel: { namelength: -1 },
    xaxis: { ...AXIS_STYLE, ...xAxis },
    yaxis: {
      ...AXIS_STYLE,
      title: { text: escapePlotlyText(yAxis.title) },
      range: computeAxisRange(traces, yAxis.bounds),
      minallowed: Number.isFinite(yAxis.bounds[0]) ? yAxis.bounds[0] : undefined,
      maxallowed: Number.isFinite(yAxis.bounds[1]) ? yAxis.bounds[1] : undefined,
      hoverformat: ".4~g",
    },
  };
  pendingCharts.set(chart, { traces, plotLayout });
  chartResizeObserver.observe(chart);
  drawPendingCharts();
}
