// The results that the papers published.

function renderPublishedResults() {
  const section = getElement("#papers");
  const metricKeys = listMetricKeys(task.runs);
  const publishedTables = DATA.publishedTables.filter((table) => metricKeys.includes(table.required_metric));
  section.hidden = publishedTables.length === 0;
  const elements = publishedTables.map(({ title, columns, rows }) => {
    const formattedRows = rows.map(([label, ...values]) => {
      const cells = columns.map((_, columnIndex) => values[columnIndex]?.toFixed(1) ?? MISSING_VALUE);
      return [label, ...cells];
    });
    const table = createElement("table");
    fillTable(table, ["", ...columns], formattedRows);
    table.prepend(createElement("caption", {}, title));
    return createElement("div", { class: "scroll" }, table);
  });
  section.lastElementChild.replaceChildren(...elements);
}
