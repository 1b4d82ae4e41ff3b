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

function filterOps(field) {
  const rows = [...document.querySelectorAll("#ops tbody tr")];
  // A cell that is cut short has its whole text as its title.
  const texts = rows.map((row) => [...row.querySelectorAll(".text")].map((cell) => cell.title || cell.textContent).join(" ").toLowerCase());
  field.oninput = () => {
    const words = field.value.toLowerCase().split(/\s+/).filter(Boolean);
    rows.forEach((row, index) => { row.hidden = !words.every((word) => texts[index].includes(word)); });
    byId("op-matches").textContent = words.length ? `${rows.filter((row) => !row.hidden).length} of ${rows.length}` : "";
  };
}

for (const button of document.querySelectorAll("th button")) button.parentElement.onclick = () => sortBy(button.parentElement);
if (byId("op-filter")) filterOps(byId("op-filter"));
