// Exports the current table as CSV, Markdown or LaTeX, escaping names for each format.
// `grid` is a result of `arrangeTable`, with its `table`, `title` and `notes`.
const BYTE_ORDER_MARK = "\ufeff"; // Excel needs it to detect UTF-8.
const CSV_HEADINGS = [
  "metric", "mean", "half_interval", "seeds", "baseline",
  "difference", "difference_half_interval", "difference_interval", "significant",
];
const LATEX_COMMANDS = {
  "\\": "\\textbackslash{}",
  "~": "\\textasciitilde{}",
  "^": "\\textasciicircum{}",
  "<": "\\textless{}",
  ">": "\\textgreater{}",
  "|": "\\textbar{}",
  "·": "\\textperiodcentered{}",
  "–": "--",
  "±": "$\\pm$",
  "↑": "$\\uparrow$",
  "↓": "$\\downarrow$",
  "†": "$\\dagger$",
};

function collapseWhitespace(text) {
  return text.replace(/\s+/g, " ");
}

function escapeCsv(text) {
  // A spreadsheet would evaluate such text as a formula.
  const isFormula = /^\s*[=+\-@\t\r]/.test(text) && !Number.isFinite(Number(text));
  const literalText = isFormula ? `'${text}` : text;
  return `"${literalText.replaceAll('"', '""')}"`;
}

function listCsvStatistics({ metric, estimate, difference }) {
  const { label, scale } = DATA.metrics.get(metric);
  const scaleValue = (value) => (value === undefined ? "" : value * scale);
  const statistics = [escapeCsv(label), scaleValue(estimate.mean), scaleValue(estimate.halfWidth), estimate.count];
  if (!difference) return [...statistics, "", "", "", "", ""];
  return [
    ...statistics,
    escapeCsv(view.baseline.join(", ")),
    scaleValue(difference.mean),
    scaleValue(difference.halfWidth),
    escapeCsv(DATA.intervalLabels[difference.kind]),
    isSignificant(difference) ? "True" : "False",
  ];
}

/** Returns one line for each cell, so that every number has a column of its own. */
function formatCsv({ table, rows }) {
  const { columns, extras } = table.layout;
  const axes = [...table.rowAxes, ...columns].filter((axis) => axis !== METRIC_AXIS);
  const records = [[...axes, ...CSV_HEADINGS, ...extras.map((cost) => DATA.metrics.get(cost).label)].map(escapeCsv)];
  for (const cell of rows.flatMap((row) => row.cells).filter((entry) => typeof entry === "object")) {
    const labels = getAxisValues(cell.values, axes).map((value) => escapeCsv(value === MEAN_VALUE ? "mean" : value));
    records.push([...labels, ...listCsvStatistics(cell), ...extras.map((cost) => formatCost([cell], cost))]);
  }
  return BYTE_ORDER_MARK + records.map((record) => `${record.join(",")}\r\n`).join("");
}

/** Returns the lines of the table, each of which is a list of cells. The first has the headings. */
function listTextLines({ rowHeading, columns, rows }, escapeText, formatBold) {
  const formatCell = (cell) => {
    if (typeof cell !== "object") return escapeText(cell ?? MISSING_VALUE);
    const mean = escapeText(formatEstimate(cell.estimate, cell.metric));
    const difference = cell.difference ? escapeText(` (${formatDifference(cell)})`) : "";
    return (cell.isBest ? formatBold(mean) : mean) + difference;
  };
  const headings = [rowHeading, ...columns.map((column) => column.label)].map(escapeText);
  return [headings, ...rows.map((row) => [escapeText(row.label), ...row.cells.map(formatCell)])];
}

function escapeMarkdown(text) {
  return collapseWhitespace(text).replace(/[\\`*_[\]<>|&$~!#]/g, "\\$&");
}

function formatMarkdown(grid) {
  const [headings, ...rows] = listTextLines(grid, escapeMarkdown, (text) => `**${text}**`);
  const alignments = ["---", ...grid.columns.map(() => "--:")];
  const lines = [headings, alignments, ...rows].map((cells) => `| ${cells.join(" | ")} |\n`);
  return `${escapeMarkdown(grid.title)}\n\n${lines.join("")}\n${grid.notes.map(escapeMarkdown).join("\n")}\n`;
}

function escapeLatex(text) {
  const escapeCharacter = (character) => LATEX_COMMANDS[character] ?? `\\${character}`;
  return `{${collapseWhitespace(text).replace(/[\\~^<>|·–±↑↓†#$%&_{}]/g, escapeCharacter)}}`;
}

function formatLatex(grid) {
  const textLines = listTextLines(grid, escapeLatex, (text) => `\\textbf${text}`);
  const [headings, ...rows] = textLines.map((cells) => `${cells.join(" & ")} \\\\`);
  const lines = [
    "% It needs \\usepackage{booktabs}.",
    "\\begin{table}",
    "\\centering",
    `\\caption${escapeLatex([`${grid.title}.`, ...grid.notes].join(" "))}`,
    `\\begin{tabular}{l${"r".repeat(grid.columns.length)}}`,
    "\\toprule",
    headings,
    "\\midrule",
    ...rows,
    "\\bottomrule",
    "\\end{tabular}",
    "\\end{table}",
  ];
  return `${lines.join("\n")}\n`;
}

const EXPORT_FORMATS = [
  { name: "CSV", extension: "csv", formatTable: formatCsv },
  { name: "Markdown", extension: "md", formatTable: formatMarkdown },
  { name: "LaTeX", extension: "tex", formatTable: formatLatex },
];

function renderExportButtons(grid) {
  return EXPORT_FORMATS.map(({ name, extension, formatTable }) => {
    const button = getCachedElement(`export ${name}`, () => createElement("button", { type: "button" }, name));
    button.onclick = () => {
      const url = URL.createObjectURL(new Blob([formatTable(grid)]));
      createElement("a", { href: url, download: `table.${extension}` }).click();
    };
    return button;
  });
}
