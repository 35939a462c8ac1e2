// The text of numbers, rows, columns and shell commands.
const MAX_NUMBER_LENGTH = 8; // Longer numbers, as a search samples them, are rounded.

function formatAxisName(axis) {
  return axis.replace(/^(model|data|trainer)\./, "");
}

function formatNumber(value, metric, withSign = false) {
  const { scale, decimalCount } = DATA.metrics.get(metric);
  const text = (value * scale).toFixed(decimalCount).replace(/^-(?=[0.]+$)/, "");
  return withSign && !text.startsWith("-") ? `+${text}` : text;
}

function formatEstimate({ mean, halfWidth }, metric, withSign = false) {
  const text = formatNumber(mean, metric, withSign);
  return halfWidth === undefined ? text : `${text} ± ${formatNumber(halfWidth, metric)}`;
}

/** If `withName` is set, a bare number or boolean follows the name of `axis`. */
function formatAxisValue(axis, value, withName) {
  if (value === MEAN_VALUE) return "mean";
  if (axis === METRIC_AXIS) return DATA.metrics.get(value).label;
  const isNumber = value.trim() !== "" && Number.isFinite(Number(value));
  const isRounded = isNumber && axis.includes(".") && value.includes(".") && value.length > MAX_NUMBER_LENGTH;
  const text = isRounded ? String(Number(Number(value).toPrecision(5))) : value;
  const isBare = isNumber || ["true", "false", "null"].includes(value);
  return withName && isBare ? `${formatAxisName(axis)} ${text}` : text;
}

/** Returns the label of a row, a column or a series that has `values` on `axes`. */
function formatLabel(axes, values, withNames = axes.length > 1) {
  const labels = values.map((value, index) => formatAxisValue(axes[index], value, withNames));
  const shownLabels = labels.filter((label) => label !== MISSING_VALUE && label !== "");
  return shownLabels.join(" · ") || (axes.length > 0 ? MISSING_VALUE : "All runs");
}

function formatRange(counts) {
  const sortedCounts = counts.toSorted((first, second) => first - second);
  return getUniqueValues([sortedCounts[0], sortedCounts.at(-1)]).join(" to ");
}

function quoteShellArgument(argument) {
  return /^[\w@%+:,./-][\w@%+=:,./-]*$/.test(argument) ? argument : `'${argument.replaceAll("'", "'\\''")}'`;
}

function formatCommand(commandArguments) {
  return ["partwise", ...commandArguments].map(quoteShellArgument).join(" ");
}
