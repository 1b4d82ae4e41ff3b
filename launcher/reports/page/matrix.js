function describeTransfer(row) {
  const tensors = `${row.count_per_step} tensor${row.count_per_step === 1 ? "" : "s"}`;
  const total = row.bytes_per_step === null ? size(null) : `${size(row.bytes_per_step)} in all`;
  return `${shortName(row.source)} to ${shortName(row.destination)}, per step\n`
    + `${tensors}, ${total}, ${duration(row.ms_per_step * 1000)}\n`
    + `Largest: ${row.largest}${row.largest_bytes === null ? "" : `, ${size(row.largest_bytes)}`}`;
}

function matrix(frame) {
  const tasksAt = (end) => {
    const named = new Set(data.transfers.map((row) => row[end]));
    return [...new Set([...data.tasks, ...named])].filter((task) => named.has(task));
  };
  const receivers = tasksAt("destination"), most = data.transfers.reduce((bytes, row) => Math.max(bytes, row.bytes_per_step), 1);
  const table = add(frame, "table"), top = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  const corner = add(top, "th"), flowOfCell = new Map();
  for (const task of receivers) add(top, "th", { scope: "col" }, shortName(task));

  const rows = tasksAt("source").map((task) => {
    const line = add(body, "tr");
    add(line, "th", { scope: "row" }, shortName(task));
    const flows = data.transfers.filter((row) => row.source === task)
      .map((row) => ({ row, x: receivers.indexOf(row.destination), text: () => describeTransfer(row) }))
      .sort((a, b) => a.x - b.x);
    // One cell for each gap: a ring of many tasks is nearly all gaps.
    const gap = (columns) => columns && add(line, "td", { colspan: columns });
    let column = 0;
    for (const flow of flows) {
      const bytes = flow.row.bytes_per_step, style = `--strength: ${18 + 82 * Math.sqrt(bytes / most)}%`;
      gap(flow.x - column);
      flow.cell = add(line, "td", { class: "flow", style }, bytes === null ? "?" : size(bytes));
      flowOfCell.set(flow.cell, flow);
      column = flow.x + 1;
    }
    gap(receivers.length - column);
    return flows;
  });

  explain(frame, {
    rows: () => rows,
    itemAt: (x, y, event) => flowOfCell.get(event.target),
    boxOf: (flow) => flow.cell.getBoundingClientRect(),
    reveal(flow) {
      // The labels stay in place, and would cover it.
      frame.style.scrollPadding = `${corner.offsetHeight + 4}px 0 0 ${corner.offsetWidth + 4}px`;
      flow.cell.scrollIntoView({ block: "nearest", inline: "nearest" });
    },
  });
}

if (data.transfers.length) matrix(byId("matrix"));
