const PALETTE = ["#5b8def", "#f0a531", "#2fa882", "#d6336c", "#8e6bd8", "#22a9c2", "#a5783f", "#7c8798"];

function chart(title, unit, axis, named) {
  const series = named.map(([name, points]) => [name, points.filter(([, y]) => y !== null)])
    .filter(([, points]) => points.length);
  if (!series.length) return null;
  const card = add(byId("charts"), "section", { class: "card" }), heading = add(card, "div", { class: "heading" });
  add(heading, "h2", {}, title);
  add(heading, "span", { class: "muted" }, unit);
  const crowded = series.length > PALETTE.length, colour = (index) => PALETTE[crowded ? 0 : index];
  const legend = add(heading, "span", { class: "legend" }, crowded ? `${series.length} lines; point at one` : "");
  if (series.length > 1 && !crowded) series.forEach(([name], index) => {
    const key = add(legend, "span", { style: "display: inline-block" });
    add(key, "i", { style: `background: ${colour(index)}` });
    key.append(name.length > 26 ? `${name.slice(0, 25)}…` : name);
  });
  const svg = card.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
  const all = series.flatMap(([name, points]) => points.map(([x, y]) => ({ name, x, y })));
  const bound = (pick, key) => all.reduce((best, point) => pick(best, point[key]), all[0][key]);
  const x0 = bound(Math.min, "x"), x1 = Math.max(bound(Math.max, "x"), x0 + 1e-3);
  const y0 = Math.min(0, bound(Math.min, "y")), top = Math.max(0, bound(Math.max, "y"));
  const y1 = top > y0 ? top + (top - y0) * 0.05 : 1, LEFT = 46, HEIGHT = 170;
  const isOnePoint = x1 - x0 <= 0.01, mostTicks = isOnePoint ? 1 : Math.max(2, x1 - x0);
  let width;
  const px = (x) => LEFT + (x - x0) / (x1 - x0) * (width - LEFT - 24);
  const py = (y) => 6 + (y1 - y) / (y1 - y0) * (HEIGHT - 28);

  explain(svg, (event) => {
    const box = svg.getBoundingClientRect();
    const distance = (point) => Math.hypot(px(point.x) + box.left - event.clientX, py(point.y) + box.top - event.clientY);
    const point = all.reduce((best, each) => (distance(each) < distance(best) ? each : best));
    return `${point.name}\n${Number(point.y.toPrecision(4))} ${unit} at ${axis(point.x)}`;
  });
  return function draw() {
    width = svg.clientWidth;
    svg.replaceChildren();
    svg.setAttribute("height", HEIGHT);
    for (const y of ticks(y0, y1, 5)) {
      add(svg, "line", { x1: LEFT, x2: width, y1: py(y), y2: py(y), stroke: "var(--line)" });
      const label = Math.abs(y) >= 1e5 || (y && Math.abs(y) < 1e-3) ? y.toExponential() : y;
      add(svg, "text", { x: LEFT - 6, y: py(y) + 4, "text-anchor": "end" }, label);
    }
    for (const x of ticks(x0, x1, Math.max(1, Math.min(width / 90, mostTicks)))) {
      add(svg, "text", { x: px(x), y: HEIGHT - 4, "text-anchor": "middle" }, axis(x));
    }
    series.forEach(([, points], index) => add(svg, "path", {
      d: `M${points.map(([x, y]) => `${px(x).toFixed(1)} ${py(y).toFixed(1)}`).join("L")}h0`,
      fill: "none", stroke: colour(index), opacity: crowded ? 0.35 : 1,
      "stroke-width": points.length > 1 ? 1.5 : 6, "stroke-linejoin": "round", "stroke-linecap": "round",
    }));
  };
}

{
  const seconds = (x) => `${Number(x.toFixed(2))} s`, { step_ms, metrics, cpu_cores, rss_mb } = data.charts;
  const byTask = (points) => data.tasks.filter((task) => points[task]).map((task) => [shortName(task), points[task]]);
  const steps = data.steps.filter((name) => Object.hasOwn(step_ms, name)).slice(0, 3).map((name) => [name, step_ms[name]]);
  const drawings = [
    chart("Step time", "ms", (x) => (Number.isInteger(x) ? `call ${x}` : ""), steps),
    ...Object.entries(metrics).slice(0, 24).map((metric) => chart(metric[0], "", seconds, [metric])),
    chart("CPU", "cores", seconds, byTask(cpu_cores)),
    chart("Memory", "MB", seconds, byTask(rss_mb)),
  ].filter(Boolean);
  const drawAll = () => drawings.forEach((draw) => draw());
  addEventListener("resize", drawAll);
  drawAll();
}
