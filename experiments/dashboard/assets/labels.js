// Draws an image with its detections as SVG. Boxes are [left, top, right, bottom].
const DRAWING_WIDTH = 440; // In SVG units, whatever the size of the image
const LABEL_FONT_SIZE = 13;
const LABEL_HEIGHT = 17;
const LABEL_PADDING = 3;
const LABEL_GRID_STEP = 10;
const textMeasurer = document.createElement("canvas").getContext("2d");
textMeasurer.font = `${LABEL_FONT_SIZE}px system-ui, sans-serif`;

function measureLabelWidth(text) {
  return Math.ceil(textMeasurer.measureText(text).width) + 2 * LABEL_PADDING;
}

/** Returns the name and the score, with the name truncated if the label would be wider than the drawing. */
function formatDetectionLabel({ label, score }) {
  const characters = [...label.replace(/\s+/g, " ").trim()];
  let text = `${characters.join("")} ${score.toFixed(2)}`;
  let length = Math.min(characters.length, DRAWING_WIDTH);
  while (measureLabelWidth(text) > DRAWING_WIDTH) {
    length -= 1;
    text = `${characters.slice(0, length).join("")}… ${score.toFixed(2)}`;
  }
  return text;
}

function areOverlapping(first, second) {
  return first[0] < second[2] && second[0] < first[2] && first[1] < second[3] && second[1] < first[3];
}

function computeBoxDistance(first, second) {
  const horizontalGap = Math.max(0, first[0] - second[2], second[0] - first[2]);
  const verticalGap = Math.max(0, first[1] - second[3], second[1] - first[3]);
  return Math.hypot(horizontalGap, verticalGap);
}

/**
 * Returns a box for the label of `box` that overlaps none of `labelBoxes`: at a corner of `box` if possible, and
 * otherwise as near as possible. If the image is full, it lies below `imageHeight`.
 */
function placeLabel(box, labelWidth, labelBoxes, imageHeight) {
  const [left, top, right, bottom] = box;
  const maxLeft = DRAWING_WIDTH - labelWidth;
  const maxTop = imageHeight - LABEL_HEIGHT;
  const createLabelBox = (x, y) => [x, y, x + labelWidth, y + LABEL_HEIGHT];
  const isFree = (candidate) => !labelBoxes.some((labelBox) => areOverlapping(candidate, labelBox));

  const cornerCandidates = [top - LABEL_HEIGHT, bottom, top, bottom - LABEL_HEIGHT].flatMap((y) =>
    [left, right - labelWidth].map((x) => createLabelBox(clamp(x, 0, maxLeft), clamp(y, 0, maxTop))),
  );
  const cornerBox = cornerCandidates.find(isFree);
  if (cornerBox) return cornerBox;

  const gridCandidates = [];
  for (let y = 0; y <= maxTop || gridCandidates.length === 0; y += LABEL_GRID_STEP) {
    for (let x = 0; x <= maxLeft; x += LABEL_GRID_STEP) {
      if (isFree(createLabelBox(x, y))) gridCandidates.push(createLabelBox(x, y));
    }
  }
  const distances = gridCandidates.map((candidate) => computeBoxDistance(candidate, box));
  return gridCandidates[distances.indexOf(Math.min(...distances))];
}

function createSvgRectangle([left, top, right, bottom], attributes) {
  return createSvgElement("rect", { x: left, y: top, width: right - left, height: bottom - top, ...attributes });
}

/** Returns the outline of `box`, and a line from its nearest point to the center of `labelBox`. */
function createOutline(box, labelBox, color) {
  const x1 = (labelBox[0] + labelBox[2]) / 2;
  const y1 = (labelBox[1] + labelBox[3]) / 2;
  const line = createSvgElement("line", { x1, y1, x2: clamp(x1, box[0], box[2]), y2: clamp(y1, box[1], box[3]) });
  const attributes = { class: "outline", fill: "none", stroke: color, "stroke-width": 1.8 };
  return createSvgElement("g", attributes, createSvgRectangle(box, {}), line);
}

function createLabel(text, labelBox, color) {
  const [left, top, right] = labelBox;
  const textAttributes = {
    x: left + LABEL_PADDING,
    y: top + LABEL_FONT_SIZE,
    textLength: right - left - 2 * LABEL_PADDING, // Glyph widths vary with the scale of the drawing.
    "font-size": LABEL_FONT_SIZE,
    fill: "white",
  };
  const background = createSvgRectangle(labelBox, { fill: color });
  return createSvgElement("g", { class: "label" }, background, createSvgElement("text", textAttributes, text));
}

/**
 * Returns an <svg> of the image at `imageUrl` with `detections`, which are {box, label, score} in the pixels of
 * `imageSize`. The index of a label in `classNames` determines its color.
 */
function drawDetections(imageUrl, imageSize, detections, classNames) {
  const scale = DRAWING_WIDTH / imageSize[0];
  const imageHeight = imageSize[1] * scale;
  const labelBoxes = [];
  const outlines = [];
  const labels = [];
  for (const detection of detections) {
    const box = detection.box.map((coordinate) => coordinate * scale);
    const color = getColor(classNames.indexOf(detection.label));
    const text = formatDetectionLabel(detection);
    const labelBox = placeLabel(box, measureLabelWidth(text), labelBoxes, imageHeight);
    labelBoxes.push(labelBox);
    outlines.push(createOutline(box, labelBox, color));
    labels.push(createLabel(text, labelBox, color));
  }
  const height = Math.max(imageHeight, ...labelBoxes.map((labelBox) => labelBox[3]));
  const image = createSvgElement("image", { href: imageUrl, width: DRAWING_WIDTH, height: imageHeight });
  return createSvgElement("svg", { viewBox: `0 0 ${DRAWING_WIDTH} ${height}` }, image, outlines, labels);
}
