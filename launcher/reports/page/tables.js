function matrix(grid) {
  const senders = data.tasks.filter((task) => data.transfers.some((row) => row.source === task));
  const receivers = data.tasks.filter((task) => data.transfers.some((row) => row.destination === task));
  const roomy = receivers.length <= 6, rowHeight = Math.max(5, Math.min(34, 360 / senders.length));
  const most = data.transfers.reduce((bytes, row) => Math.max(bytes, row.bytes_per_step), 1);
  grid.style.gridTemplate = `20px repeat(${senders.length}, ${rowHeight}px) / auto repeat(${receivers.length}, 1fr)`;
  const labelled = roomy && rowHeight > 12;
  if (!labelled) byId("matrix-note").append(most > 1 ? `; the strongest is ${size(most)}` : "; no bytes were seen");
  grid.style.gap = labelled ? "2px" : "0";
  const cell = (row, column, attributes, text) => {
    const element = add(grid, "div", attributes, text);
    element.style.gridArea = `${row + 2} / ${column + 2}`;
    return element;
  };
  // Where there is no room for every label, some stand for the rest.
  senders.forEach((task, row) => {
    if (row % Math.ceil(14 / rowHeight) === 0) {
      cell(row, -1, { class: "muted", style: "padding-right: 6px; place-content: center end" }, shortName(task));
    }
  });
  receivers.forEach((task, column) => {
    if (column % Math.ceil(receivers.length / 6) === 0) cell(-1, column, { class: "muted" }, shortName(task));
  });
  add(grid, "div", { style: "grid-area: 2 / 2 / -1 / -1; background: var(--stripe)" });
  for (const row of data.transfers) {
    const strength = 18 + 82 * Math.sqrt(row.bytes_per_step / most);
    const label = row.bytes_per_step === null ? "?" : size(row.bytes_per_step);
    const element = cell(senders.indexOf(row.source), receivers.indexOf(row.destination), {
      class: "flow", style: `background: color-mix(in srgb, var(--transfer) ${strength}%, var(--card))`,
    }, labelled ? label : "");
    explain(element, () => `${shortName(row.source)} to ${shortName(row.destination)}: ${size(row.bytes_per_step)} in `
      + `${duration(row.ms_per_step * 1000)}\n${row.count_per_step} tensors; the largest is ${row.largest}`);
  }
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], cellOf = (row) => row.cells[heading.cellIndex];
  const isNumber = body.rows.length > 0 && "value" in cellOf(body.rows[0]).dataset;
  const current = heading.getAttribute("aria-sort"), descending = current ? current === "ascending" : isNumber;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const order = (a, b) => (isNumber
    ? a.dataset.value - b.dataset.value
    : a.textContent.localeCompare(b.textContent, undefined, { numeric: true }));
  body.append(...[...body.rows].sort((a, b) => order(cellOf(a), cellOf(b)) * (descending ? -1 : 1)));
}

if (data.transfers.length) matrix(byId("matrix"));
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.tabIndex = 0;
  heading.onclick = () => sortBy(heading);
  heading.onkeydown = (event) => event.key === "Enter" && sortBy(heading);
}
