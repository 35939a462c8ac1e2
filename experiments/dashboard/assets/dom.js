// DOM helpers. Strings always become text nodes, so that a name from the user's data is never parsed as markup.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

function getElement(selector) {
  return document.querySelector(selector);
}

/** `children` are nodes, strings or arrays of them. Falsy children are skipped. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

function createSvgElement(tag, attributes, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function createButton(content, onClick, attributes = {}) {
  const button = createElement("button", { type: "button", ...attributes }, content);
  button.addEventListener("click", onClick);
  return button;
}

function createTag(text, isWarning = false) {
  return createElement("span", { class: isWarning ? "tag warning" : "tag" }, text);
}

/** Like `replaceChildren`, but a child that stays is not detached, so it keeps the keyboard focus. */
function updateChildren(parent, children) {
  const retainedChildren = new Set(children);
  for (const child of [...parent.children]) {
    if (!retainedChildren.has(child)) child.remove();
  }
  let nextChild = parent.firstElementChild;
  for (const child of children) {
    if (child === nextChild) nextChild = child.nextElementSibling;
    else parent.insertBefore(child, nextChild);
  }
}

const cachedElements = new Map();

/** Returns the element that `create` returned in the first call with `key`. */
function getCachedElement(key, create) {
  if (!cachedElements.has(key)) cachedElements.set(key, create());
  return cachedElements.get(key);
}

/** Replaces the paragraphs in the `.notes` of a section. Falsy `notes` are skipped. */
function renderNotes(sectionId, notes) {
  const paragraphs = notes.filter(Boolean).map((note) => createElement("p", { class: "note" }, note));
  getElement(`#${sectionId} .notes`).replaceChildren(...paragraphs);
}

function createTableRow([heading, ...cells]) {
  const toElement = (cell) => (cell instanceof HTMLTableCellElement ? cell : createElement("td", {}, cell));
  const cellElements = cells.map(toElement);
  return createElement("tr", {}, createElement("th", { scope: "row" }, heading), cellElements);
}

/** Replaces the contents of `table`. Each row is its heading followed by its cells, which are <td> elements or text. */
function fillTable(table, headings, rows) {
  const headingElements = headings.map((heading) => createElement("th", { scope: "col" }, heading));
  table.replaceChildren(
    createElement("thead", {}, createElement("tr", {}, headingElements)),
    createElement("tbody", {}, rows.map(createTableRow)),
  );
}

/** Returns "1 run" or "2 runs". */
function formatCount(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Joins the first few of `names`, and counts the others. */
function formatNames(names, maxCount = 5) {
  const text = names.slice(0, maxCount).join("; ");
  return names.length > maxCount ? `${text}; and ${names.length - maxCount} more` : text;
}
