function timeline(canvas) {
  const pen = canvas.getContext("2d"), AXIS = 22, crowded = data.tasks.length > 16;
  const ROW = crowded ? 9 : 18, PADDING = crowded ? 2 : 8, MOST_ROWS = crowded ? 1 : 4;
  let call, lanes, height, left, from, to, targets;
  const width = () => canvas.clientWidth - left - 6;
  const x = (us) => left + (us - from) / (to - from) * width();

  function choose(index) {
    call = data.calls[index];
    const rows = data.tasks.map(() => 1);
    for (const [task, row] of call.ops) rows[task] = Math.min(MOST_ROWS, Math.max(rows[task], row + 1));
    height = AXIS;
    lanes = rows.map((count) => {
      const lane = { top: height, height: count * ROW + 2 * PADDING };
      height += lane.height;
      return lane;
    });
    show(0, call.length);
  }

  function show(start, length) {
    const span = Math.max(Math.min(5, call.length), Math.min(call.length, length));
    from = Math.max(0, Math.min(call.length - span, start));
    to = from + span;
    canvas.dataset.span = span;
    draw();
  }

  function zoom(factor, share = 0.5) {
    show(from + (to - from) * share * (1 - factor), (to - from) * factor);
  }

  function draw() {
    const style = getComputedStyle(canvas);
    const colours = Object.fromEntries(["text", "muted", "line", "stripe", "compute", "transfer", "critical"]
      .map((name) => [name, style.getPropertyValue(`--${name}`)]));
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `${crowded ? 10 : 12}px system-ui, sans-serif`;
    pen.textBaseline = "middle";
    left = 18 + Math.min(160, Math.max(...data.tasks.map((task) => pen.measureText(shortName(task)).width)));
    targets = [];
    drawFrame(colours);
    pen.beginPath();
    pen.rect(left, AXIS, width() + 6, height);
    pen.clip();
    // The critical path is drawn last, so that nothing covers it.
    for (const critical of [0, 1]) {
      for (const op of call.ops) if (op[6] === critical) drawOp(op, colours);
      for (const transfer of call.transfers) if (transfer[6] === critical) drawTransfer(transfer, colours);
    }
  }

  function drawFrame(colours) {
    lanes.forEach((lane, task) => {
      pen.fillStyle = colours.stripe;
      if (task % 2 === 0) pen.fillRect(0, lane.top, canvas.clientWidth, lane.height);
      pen.fillStyle = colours.text;
      pen.fillText(shortName(data.tasks[task]), 6, lane.top + lane.height / 2, left - 12);
    });
    const [unit, scale] = to >= 5e6 ? ["s", 1e6] : ["ms", 1000];
    for (const us of ticks(from, to, Math.max(2, width() / 90))) {
      pen.fillStyle = colours.line;
      pen.fillRect(x(us), AXIS - 4, 1, height);
      pen.fillStyle = colours.muted;
      const label = `${Number((us / scale).toPrecision(9))} ${unit}`, half = pen.measureText(label).width / 2;
      if (x(us) + half < canvas.clientWidth) pen.fillText(label, x(us) - half, 9);
    }
  }

  function drawOp([task, row, start, end, name, type, critical], colours) {
    if (end < from || start > to) return;
    const top = lanes[task].top + PADDING + (row % MOST_ROWS) * ROW;
    const begins = Math.max(left, x(start)), length = Math.max(1, Math.min(x(end), x(to)) - begins - 0.5);
    pen.fillStyle = critical ? colours.critical : colours.compute;
    pen.fillRect(begins, top, length, ROW - 1);
    const fits = Math.floor((length - 8) / 7), label = call.names[name];
    if (fits > 3 && !crowded) {
      pen.fillStyle = "#fff";
      // The type of a call says nothing of its work; the scope that it is in does.
      const brief = (/PartitionedCall$|^XlaLaunch$/.test(call.names[type]) && label.split("/").at(-2)) || call.names[type];
      const fitting = [label, brief].find((text) => text.length <= fits) || `${brief.slice(0, fits - 1)}…`;
      pen.fillText(fitting, begins + 4, top + ROW / 2, length - 8);
    }
    targets.push({
      distance: (px, py) => Math.hypot(Math.max(begins - px, 0, px - begins - length), Math.max(top - py, 0, py - top - ROW)),
      text: () => `${label} (${call.names[type]})\n${duration(end - start)} on ${data.tasks[task]}`,
    });
  }

  function drawTransfer([source, destination, start, end, name, bytes, critical], colours) {
    if (end < from || start > to) return;
    const middle = (task) => lanes[task].top + PADDING + ROW / 2;
    const x1 = x(start), y1 = middle(source), x2 = x(end), y2 = middle(destination);
    const angle = Math.atan2(y2 - y1, x2 - x1), head = critical ? 8 : 6;
    pen.strokeStyle = pen.fillStyle = critical ? colours.critical : colours.transfer;
    // Small tensors fade, so that the large ones can be seen among them.
    pen.globalAlpha = critical ? 1 : bytes >= 10000 && !crowded ? 0.85 : 0.35;
    pen.lineWidth = critical ? 1.75 : 1;
    pen.beginPath();
    pen.moveTo(x1, y1);
    pen.lineTo(x2, y2);
    pen.stroke();
    pen.beginPath();
    pen.moveTo(x2, y2);
    for (const turn of [-0.4, 0.4]) pen.lineTo(x2 - head * Math.cos(angle + turn), y2 - head * Math.sin(angle + turn));
    pen.fill();
    pen.globalAlpha = 1;
    targets.push({
      distance(px, py) {
        const along = ((px - x1) * (x2 - x1) + (py - y1) * (y2 - y1)) / ((x2 - x1) ** 2 + (y2 - y1) ** 2);
        const share = Math.max(0, Math.min(1, along));
        return 0.5 + Math.hypot(px - x1 - share * (x2 - x1), py - y1 - share * (y2 - y1));
      },
      text: () => `${call.names[name]}: ${size(bytes)}\n${duration(end - start)} from `
        + `${shortName(data.tasks[source])} to ${shortName(data.tasks[destination])}`,
    });
  }

  explain(canvas, (event) => {
    let nearest = null, least = 5;
    for (const target of targets) {
      const distance = target.distance(event.offsetX, event.offsetY);
      if (distance <= least) [nearest, least] = [target, distance];
    }
    return nearest && nearest.text();
  });
  const shareAt = (event) => (event.offsetX - left) / width();
  const pan = (pixels) => show(from + pixels / width() * (to - from), to - from);
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 100), shareAt(event));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else return;
    event.preventDefault();
  }, { passive: false });
  canvas.addEventListener("pointermove", (event) => event.buttons && pan(-event.movementX));
  canvas.addEventListener("dblclick", (event) => zoom(0.33, shareAt(event)));
  canvas.addEventListener("keydown", (event) => {
    if (event.key === "+" || event.key === "-") zoom(event.key === "+" ? 0.5 : 2);
    if (event.key === "ArrowLeft" || event.key === "ArrowRight") pan(event.key === "ArrowLeft" ? -80 : 80);
  });
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-reset").onclick = () => show(0, call.length);
  for (const each of data.calls) {
    const which = each.calls > 1 ? `${each.calls} calls from ${each.call}` : `call ${each.call}`;
    add(byId("call"), "option", {}, `${each.step.slice(0, 50)}, ${which}: ${duration(each.length)}`);
  }
  byId("call").onchange = (event) => choose(event.target.selectedIndex);
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  choose(0);
}

if (data.calls.length) timeline(byId("timeline"));
