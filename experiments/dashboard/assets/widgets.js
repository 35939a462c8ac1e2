// Form controls. Each is created once and then updated in place, so that it keeps the keyboard focus.

/** Returns a labeled <select>, which `key` identifies. Each of `options` is a value or a [value, text] pair. */
function renderSelect(key, label, options, selectedValue, onChange) {
  const control = getCachedElement(`select ${key}`, () =>
    createElement("label", {}, label, createElement("select", { "aria-label": label })),
  );
  const select = control.lastElementChild;
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const optionsJson = JSON.stringify(pairs);
  if (select.optionsJson !== optionsJson) {
    select.optionsJson = optionsJson;
    select.replaceChildren(...pairs.map(([, text]) => createElement("option", {}, text)));
  }
  select.selectedIndex = Math.max(0, pairs.findIndex(([value]) => value === selectedValue));
  select.onchange = () => onChange(pairs[select.selectedIndex][0]);
  return control;
}

function renderCheckbox(key, label, isChecked, onChange) {
  const control = getCachedElement(`checkbox ${key}`, () =>
    createElement("label", { class: "checkbox" }, createElement("input", { type: "checkbox" }), createElement("span")),
  );
  const [input, text] = control.children;
  text.textContent = label;
  input.checked = isChecked;
  input.onchange = () => onChange(input.checked);
  return control;
}

function createDropdown(label) {
  const summary = createElement("summary");
  const menu = createElement("div", { class: "menu", role: "group", "aria-label": label });
  const details = createElement("details", { name: "dropdown" }, summary, menu);
  details.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    details.open = false;
    summary.focus();
  });
  document.addEventListener("pointerdown", (event) => {
    if (!details.contains(event.target)) details.open = false;
  });
  return createElement("div", { class: "dropdown" }, label, details);
}

/** Returns a dropdown with a checkbox for each of `values`. `emptyText` names the empty selection. */
function renderMultiSelect(key, label, values, selectedValues, emptyText, onChange) {
  const control = getCachedElement(`dropdown ${key}`, () => createDropdown(label));
  const details = control.lastElementChild;
  const [summary, menu] = details.children;
  summary.textContent = selectedValues.join(", ") || emptyText;
  summary.ariaLabel = `${label}: ${summary.textContent}`;

  const renderValueCheckbox = (value) =>
    renderCheckbox(JSON.stringify([key, value]), value, selectedValues.includes(value), (isChecked) =>
      onChange(isChecked ? [...selectedValues, value] : selectedValues.filter((other) => other !== value)),
    );
  // A search has as many values as trials, so the menu is filled only while it is open.
  details.ontoggle = () => {
    if (!details.open) return;
    const resetCheckbox = renderCheckbox(key, emptyText, selectedValues.length === 0, () => onChange([]));
    updateChildren(menu, [resetCheckbox, ...values.map(renderValueCheckbox)]);
    menu.style.left = "0";
    const overflowPixels = menu.getBoundingClientRect().right - document.documentElement.clientWidth;
    menu.style.left = `${-Math.max(0, overflowPixels)}px`;
  };
  details.ontoggle();
  return control;
}

/** Returns a button that shows `image`, and enlarges it in the page's dialog. */
function createEnlargeButton(image, caption) {
  const enlargeImage = () => {
    getElement("#enlarged h2").textContent = caption;
    getElement("#enlarged .scroll").replaceChildren(image.cloneNode(true));
    getElement("#enlarged").showModal();
  };
  return createButton(image, enlargeImage, { class: "enlarge", "aria-label": `Enlarge ${caption}` });
}
