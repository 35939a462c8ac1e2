// The colors of series and of classes. White text is legible on each.
const COLORS = [
  "#2459c4", "#c75f00", "#12885a", "#c62f3e", "#7a4fc2", "#8a5a3c", "#c2418f", "#5d6779", "#777a05", "#08839a",
];
const GOLDEN_ANGLE_DEGREES = 137.508;

/** Returns "#rrggbb"; gray for -1. Beyond COLORS, the hue advances by the golden angle, so that no color repeats. */
function getColor(index) {
  if (index < COLORS.length) return COLORS[index] ?? "#3b4252";
  const hue = (index * GOLDEN_ANGLE_DEGREES) % 360;
  const lightness = 0.26 + 0.07 * (index % 3);
  const channels = [0, 8, 4].map((offset) => {
    const sector = (offset + hue / 30) % 12;
    const intensity = lightness * (1 - 0.7 * clamp(Math.min(sector - 3, 9 - sector), -1, 1));
    return Math.round(255 * intensity).toString(16).padStart(2, "0");
  });
  return `#${channels.join("")}`;
}

/** Returns the factor that names the method: the first one of the rows or the baseline that does not select data. */
function getColorFactor() {
  const factors = [...layout.rows, ...layout.baseline.keys(), ...task.factorValues.keys(), ...DATA.colorValues.keys()];
  const availableFactors = factors.filter((factor) => DATA.colorValues.has(factor) && !layout.merge.includes(factor));
  return availableFactors.find((factor) => !isDataFactor(factor)) ?? availableFactors[0];
}

/** The color does not depend on the filters, on the chart, or on which trials have finished. */
function getRunColor(run) {
  const factor = getColorFactor();
  return getColor(DATA.colorValues.get(factor)?.indexOf(run.factors.get(factor)) ?? 0);
}

function createSwatch(run) {
  return createElement("span", { class: "swatch", style: `background: ${getRunColor(run)}` });
}
