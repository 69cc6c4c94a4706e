// Draws a plan. A station is an input, a kernel, a copy or an output. Text from the model is only ever set as text.
"use strict";

const ROW = 32, LANE = 14, WIDEST_RAILS = 220, MOST_CHIPS = 5, PORT_COLOUR = "#868e96";

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("data").textContent);
const { stations, arrows } = plan;
const isStep = ({ kind, seconds }) => kind === "kernel" || kind === "copy" || seconds !== undefined;
const steps = stations.filter(isStep);
const timed = steps.some((step) => step.seconds !== undefined);
const refusals = new Map(plan.layers.map((layer) => [layer.name, Object.entries(layer.refused)]));
const crossings = Map.groupBy(plan.edges.filter((edge) => edge.strategy !== "direct"), (edge) => edge.tensor);
const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const greatest = (items, measure) => items.reduce((most, item) => Math.max(most, measure(item)), 0);
const totalSeconds = sum(steps, (step) => step.seconds ?? 0);
const watchers = [];
let selected = 0;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const faint = (text) => html("span", { class: "faint" }, text);

function scaled(amount, units, step) {
  let power = 0;
  for (; amount >= step && power < units.length - 1; power++) amount /= step;
  return `${Number(amount.toPrecision(3))} ${units[power]}`;
}
const size = (bytes) => scaled(bytes, ["B", "KiB", "MiB", "GiB"], 1024);
const duration = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"], 1000);
const percent = (seconds) => `${((100 * seconds) / (totalSeconds || 1)).toFixed(1)}%`;
const isCopied = ({ kind, name }) => kind === "copy" || (kind !== "kernel" && (crossings.get(name) ?? []).some(
  (edge) => edge.strategy === "copy" && (kind === "input" ? edge.source : edge.target) === "caller"));
const tint = (station) =>
  `--colour: ${isCopied(station) ? plan.copyColour : plan.colours[station.backend] ?? PORT_COLOUR};`;

// A layer that is split over backends has refusals that do not apply to all of its kernels.
const refusalsOf = (name, station) => (refusals.get(name) ?? []).filter(([backend]) => backend !== station.backend);

function select(position, scroll = true) {
  selected = Math.max(0, Math.min(position, stations.length - 1));
  for (const watch of watchers) watch(selected, scroll);
}

function drawHeader() {
  const total = (figure, name) => html("span", {}, html("b", {}, figure.toLocaleString("en")), faint(` ${name}`));
  const copies = plan.edges.filter((edge) => edge.strategy === "copy").length;
  const kernels = steps.filter((step) => step.kind === "kernel");
  document.title = `${plan.title} · rabbet`;
  byId("title").append(plan.title);
  fill(byId("totals"), {}, [
    total(plan.layers.length, plan.layers.length === 1 ? "layer" : "layers"),
    total(kernels.length, kernels.length === 1 ? "kernel" : "kernels"),
    total(copies, copies === 1 ? "copy" : "copies"),
    total(size(sum(Object.values(plan.arenas), (arena) => arena.size)), "working memory"),
    timed && total(duration(totalSeconds), "in all"),
  ]);
  for (const [name, own] of Map.groupBy(steps, (step) => step.backend ?? "copy")) {
    const share = timed ? percent(sum(own, (step) => step.seconds)) : `× ${own.length}`;
    byId("legend").append(html("span", { style: tint(own[0]) }, html("i", {}), name, faint(` ${share}`)));
  }
  fill(byId("warnings"), {}, plan.warnings.map((warning) => html("div", {}, warning)));
}

// A chart of blocks that select their stations. `span` says where along it a station lies.
function chart(width, height, blocks, span) {
  const shapes = blocks.map(({ position, label, ...box }) => {
    const shape = svg("rect", { ...box, style: tint(stations[position]) }, svg("title", {}, label));
    shape.onclick = () => select(position);
    return shape;
  });
  const cursor = svg("rect", { class: "cursor", height });
  watchers.push((position) => fill(cursor, span(position), []));
  const frame = { viewBox: `0 0 ${width || 1} ${height || 1}`, preserveAspectRatio: "none" };
  return svg("svg", { class: "chart", style: `--gap: ${blocks.length > 300 ? 0 : 1}`, ...frame }, shapes, cursor);
}

function drawTimeline() {
  let end = 0;
  const spans = stations.map((station) => {
    const width = !isStep(station) ? 0 : timed ? (1000 * station.seconds) / (totalSeconds || 1) : 1;
    return { x: (end += width) - width, width };
  });
  const label = (station) => station.name + (timed ? `: ${duration(station.seconds)}` : "");
  const blocks = stations.flatMap((station, position) =>
    spans[position].width ? [{ position, label: label(station), height: 1, ...spans[position] }] : []);
  byId("timeline-title").append(timed ? "Timeline" : "Order of the steps (a profile gives their times)");
  byId("timeline").append(chart(end, 1, blocks, (position) => spans[position]));
}

function drawArenas() {
  for (const [space, arena] of Object.entries(plan.arenas)) {
    // Drawn in thousandths, as byte counts are too large for SVG's coordinates.
    const scale = 1000 / (arena.size || 1);
    const blocks = plan.slots.filter((slot) => slot.space === space).map((slot) => ({
      position: slot.first, label: `${slot.tensor}: ${size(slot.bytes)} at ${slot.offset}`,
      x: slot.first, width: slot.last - slot.first + 1,
      y: 1000 - (slot.offset + slot.bytes) * scale, height: slot.bytes * scale,
    }));
    byId("arenas").append(
      html("h2", {}, `Arena (${space}): ${size(arena.size)}; peak use ${size(arena.peak)}`),
      chart(stations.length, 1000, blocks, (position) => ({ x: position, width: 1 })));
  }
  byId("arenas").append(faint("Steps run from left to right; addresses rise."));
}

// Each station keeps a lane until its last reader. It takes the leftmost that is free, as commits do in a log.
function assignLanes() {
  const lastReader = stations.map((_, position) => position);
  for (const [source, target] of arrows) lastReader[source] = Math.max(lastReader[source], target);
  const heldUntil = [];
  return stations.map((_, position) => {
    const free = heldUntil.findIndex((until) => until <= position);
    const lane = free < 0 ? heldUntil.length : free;
    heldUntil[lane] = lastReader[position];
    return lane;
  });
}

function drawRails() {
  const lanes = assignLanes(), count = greatest(lanes, (lane) => lane + 1);
  const gap = Math.min(LANE, WIDEST_RAILS / count), width = 28 + gap * (count - 1) + 6;
  const x = (position) => 18 + gap * lanes[position], y = (position) => ROW * (position + 0.5);
  const paths = arrows.map(([from, to]) => {
    const bend = y(to) - ROW / 2;
    const d = `M${x(from)} ${y(from)}V${y(to) - ROW}C${x(from)} ${bend} ${x(to)} ${bend} ${x(to)} ${y(to)}`;
    return svg("path", { d, style: tint(stations[from]) });
  });
  const dots = stations.map((station, position) =>
    svg("circle", { cx: x(position), cy: y(position), r: 5, class: station.kind, style: tint(station) }));
  watchers.push((position) => paths.forEach((path, i) => path.classList.toggle("near", arrows[i].includes(position))));
  byId("graph").style = `--rails: ${width}px; --row: ${ROW}px`;
  return svg("svg", { class: "rails", width, height: ROW * stations.length }, paths, dots);
}

function drawRow(station, position, slowest) {
  const chips = station.layers.slice(0, MOST_CHIPS).map(({ name, op }) =>
    html("span", { class: refusalsOf(name, station).length ? "chip refused" : "chip", title: `${name} (${op})` }, name));
  if (station.layers.length > MOST_CHIPS) chips.push(faint(`+${station.layers.length - MOST_CHIPS}`));
  if (["input", "output"].includes(station.kind)) chips.push(faint(station.kind + (isCopied(station) ? ", copied" : "")));
  const hasTime = station.seconds !== undefined;
  const row = html("div", { class: `row ${station.kind}`, style: tint(station) },
    html("span", { class: "box" }, html("b", {}, station.name), chips),
    html("span", { class: "type" }, (station.writes[0] ?? station.reads[0])?.type),
    timed && html("span", { class: "time" }, hasTime && duration(station.seconds)),
    timed && html("span", { class: "bar", style: hasTime && `--share: ${(100 * station.seconds) / slowest}%` }));
  row.onclick = () => select(position, false);
  return row;
}

function drawGraph() {
  const graph = byId("graph"), slowest = greatest(steps, (step) => step.seconds ?? 0);
  const rows = stations.map((station, position) => drawRow(station, position, slowest));
  fill(graph, {}, [rows, drawRails()]);
  watchers.push((position, scroll) => {
    graph.querySelector(".selected")?.classList.remove("selected");
    rows[position].classList.add("selected");
    const top = ROW * position - graph.scrollTop;
    if (scroll && (top < 0 || top > graph.clientHeight - ROW)) graph.scrollTop = ROW * position - graph.clientHeight / 2;
  });
  graph.onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) select(selected + move);
    return !move;
  };
  return rows;
}

function enableSearch(rows) {
  const texts = stations.map(({ name, kind, backend, layers }) =>
    [name, backend ?? kind, ...layers.flatMap((layer) => [layer.name, layer.op])].join("\n").toLowerCase());
  let found = [];
  byId("search").oninput = (event) => {
    const query = event.target.value.toLowerCase();
    rows.forEach((row, position) => row.classList.toggle("dim", !texts[position].includes(query)));
    found = query ? [...texts.keys()].filter((position) => texts[position].includes(query)) : [];
    byId("matches").textContent = query && `${found.length} found${found.length > 1 ? "; Enter for the next" : ""}`;
    if (found.length) select(found[0]);
  };
  byId("search").onkeydown = (event) => {
    if (event.key === "Enter" && found.length) select(found.find((position) => position > selected) ?? found[0]);
  };
}

function showDetails(position) {
  const station = stations[position];
  const facts = Object.entries({
    [station.backend ? "Backend" : "Kind"]: station.backend ?? station.kind,
    Time: station.seconds !== undefined && `${duration(station.seconds)} (${percent(station.seconds)})`,
    Reason: station.reason,
    ...station.facts,
  }).filter(([, value]) => value);
  const layer = ({ name, op }) => [
    html("p", {}, name, faint(` ${op}`)),
    ...refusalsOf(name, station).map(([backend, why]) => html("p", { class: "refusal" }, `not ${backend}: ${why}`)),
  ];
  const tensor = (end) => ({ name, type, bytes }) => [
    html("p", {}, name, faint(` ${type}`)),
    ...(crossings.get(name) ?? [])
      .filter((edge) => edge.bytes === bytes && (!station.backend || edge[end] === station.backend))
      .map((edge) => html("p", { class: "faint" }, `↳ ${edge.strategy}, ${edge.source} → ${edge.target}: ${edge.reason}`)),
  ];
  const list = (title, items, show) => (items.length ? [html("h2", {}, title), ...items.flatMap(show)] : []);
  byId("details").replaceChildren();
  fill(byId("details"), {}, [
    html("h3", {}, station.name),
    html("dl", {}, facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    list("Layers", station.layers, layer),
    list("Reads", station.reads, tensor("target")),
    list("Writes", station.writes, tensor("source")),
    station.source && html("details", {}, html("summary", {}, "Generated source"), html("pre", {}, station.source)),
  ]);
}

drawHeader();
drawTimeline();
drawArenas();
enableSearch(drawGraph());
watchers.push(showDetails);
const slowest = steps.reduce((worst, step) => (step.seconds > worst.seconds ? step : worst), steps[0]);
select(stations.indexOf(slowest), false);
