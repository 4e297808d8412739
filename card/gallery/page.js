// The grid, and the open sample. Text from the data only ever becomes text nodes, through `make` and `textContent`.

const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("data").textContent);
const dialog = byId("sample");
const content = byId("content");
const COLOURS = ["#ffc53d", "#4cc9f0", "#ff8fab", "#7ae582", "#c8a2ff", "#ff9f5a", "#5eead4", "#d9ed6b", "#9db8ff"];
const [PAIRED, UNPAIRED, NEUTRAL] = ["#5eead4", "#ff9f5a", "#c3c9d4"];
const STATUSES = { missing: "missing", unparsed: "unparsed", over_limit: "past a limit", salvaged: "salvaged" };
const DEEPEST = 16; // levels of the tree that are indented
const MARGIN = 20; // pixels around a picture that its labels may use

let current = null; // the open sample: its index, its views, and what each vertex lights up

/** An element from a name such as "p.note", and its children. Those that are empty, null or false are left out. */
function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const regionsOf = (graph) => graph?.nodes.filter((node) => node.kind !== "image") ?? [];
const absence = (sample) => (sample.heldOut ? "The graph is held out." : "This sample has no graph.");

function setRectangle(element, [left, top, right, bottom], unit) {
  const values = { left, top, width: right - left, height: bottom - top };
  for (const [name, value] of Object.entries(values)) element.style[name] = unit === "%" ? `${100 * value}%` : `${value}px`;
}

function picture(sample) {
  const absent = make("span.absent", "This image cannot be shown.");
  if (!sample.picture) return absent;
  const image = Object.assign(make("img"), { src: sample.picture, alt: "", draggable: false });
  image.onerror = () => image.replaceWith(absent);
  return image;
}

function scoreBadge({ score, status }) {
  const grade = score < 0.34 ? "poor" : score < 0.67 ? "fair" : "good";
  return make(`span.score.${grade}`, score.toFixed(2), STATUSES[status] && ` · ${STATUSES[status]}`);
}

// The grid

function card(sample, index) {
  const { graph, prediction } = sample;
  const counts = graph && `${counted(regionsOf(graph).length, "region")} · ${counted(graph.relations.length, "relation")}`;
  const button = make(
    "button.card",
    make("span.thumb", picture(sample), prediction && scoreBadge(prediction)),
    make("span.caption", graph ? sample.caption : absence(sample)),
    make("span.key", sample.key),
    make("span.counts", counts || sample.split),
  );
  button.onclick = () => openSample(index);
  const item = make("li", button);
  item.style.setProperty("--aspect", clamp(sample.width / sample.height, 0.66, 2));
  return item;
}

function searchText({ key, caption, graph }) {
  const vertices = graph ? [...graph.nodes, ...graph.relations] : [];
  return [key, caption, ...vertices.flatMap((vertex) => [vertex.name, ...vertex.captions])].join("\n").toLowerCase();
}

function filterCards() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  cards.forEach((item, index) => (item.hidden = !words.every((word) => searchTexts[index].includes(word))));
  byId("matches").textContent = words.length ? `${listed().length} of the ${cards.length} on this page match.` : "";
}

/** The indices of the samples that the filter leaves. */
const listed = () => [...cards.keys()].filter((index) => !cards[index].hidden);

function moveInGrid(event) {
  const buttons = listed().map((index) => cards[index].firstChild);
  const at = buttons.indexOf(event.target);
  const from = event.target.getBoundingClientRect();
  const nearest = (direction) => {
    const distance = (button) => {
      const to = button.getBoundingClientRect();
      const down = direction * (to.top - from.top);
      return down > 1 ? 1000 * down + Math.abs(to.left + to.right - from.left - from.right) : Infinity;
    };
    return buttons.reduce((best, button) => (distance(button) < distance(best) ? button : best), event.target);
  };
  const moves = {
    ArrowLeft: () => buttons[at - 1],
    ArrowRight: () => buttons[at + 1],
    ArrowUp: () => nearest(-1),
    ArrowDown: () => nearest(1),
    Home: () => buttons[0],
    End: () => buttons.at(-1),
  };
  if (!(event.key in moves) || isShortcut(event)) return;
  event.preventDefault();
  moves[event.key]()?.focus();
}

const isShortcut = (event) => event.altKey || event.ctrlKey || event.metaKey;

// One graph on its picture

/** Each element that stands for a vertex has its `data-id`: the view's `side`, then the vertex's position. */
class View {
  constructor(side, sample, graph, paired) {
    Object.assign(this, { side, sample, graph, paired });
    this.nodes = new Map(graph?.nodes.map((node) => [node.id, node]));
    this.places = new Map(); // of the labels that have one while nothing is lit
    this.colours = new Map();
    let branches = 0;
    for (const { id, kind, parent } of this.nodes.values()) {
      const isPart = parent !== null && this.nodes.get(parent).kind !== "image";
      if (kind === "image") this.colours.set(id, NEUTRAL);
      else if (paired) this.colours.set(id, paired.has(id) ? PAIRED : UNPAIRED);
      else this.colours.set(id, isPart ? this.colours.get(parent) : COLOURS[branches++ % COLOURS.length]);
    }
  }

  linked(element, id) {
    element.dataset.id = this.side + id;
    if (this.colours.has(id)) element.style.setProperty("--colour", this.colours.get(id));
    return element;
  }

  chip(id) {
    return this.linked(make("span.chip", this.nodes.get(id).name), id);
  }

  figure() {
    // The largest first, so that a small box lies on top and can be pointed at.
    const boxed = regionsOf(this.graph).filter((node) => node.box).sort((a, b) => area(b.box) - area(a.box));
    this.marks = boxed.map((node) => ({
      node,
      outline: this.linked(make(node.kind === "composition" ? "div.box.group" : "div.box"), node.id),
      line: this.linked(make("div.leader"), node.id),
      label: this.linked(make("span.label", node.name), node.id),
    }));
    for (const { node, outline } of this.marks) setRectangle(outline, node.box, "%");
    this.spotlight = make("div.spotlight", picture(this.sample));
    const layers = ["outline", "line", "label"].flatMap((layer) => this.marks.map((mark) => mark[layer]));
    this.frame = make("div.frame", picture(this.sample), this.spotlight, make("div.marks", layers));
    this.frame.style.setProperty("--aspect", this.sample.width / this.sample.height);
    Object.assign(this.frame, { role: "img", ariaLabel: this.sample.caption ?? this.sample.key });
    this.readout = make("figcaption");
    return make("figure", make("div.stage", this.frame), this.readout);
  }

  /** Measures the picture as it is shown now, and gives each name that has room a place on it. */
  layOut() {
    const { width, height } = this.frame.getBoundingClientRect();
    this.bounds = grown([0, 0, width, height], MARGIN);
    for (const mark of this.marks) {
      const size = mark.label.getBoundingClientRect();
      Object.assign(mark, { width: size.width, height: size.height });
      mark.box = mark.node.box.map((side, n) => side * (n % 2 ? height : width));
    }
    for (const mark of this.marks) mark.outline.classList.toggle("tiny", isTiny(mark.box));
    this.places = placeLabels(this.marks, this.marks.map((mark) => mark.box), this.bounds);
  }

  /** Dims the picture around the lit boxes, and finds a place for any of their names that had none. */
  drawMarks(lit) {
    const marks = this.marks.filter((mark) => lit.has(this.side + mark.node.id));
    const kept = marks.map((mark) => this.places.get(mark)).filter(Boolean);
    const unplaced = marks.filter((mark) => !this.places.has(mark));
    const found = placeLabels(unplaced, marks.map((mark) => mark.box), this.bounds, kept);
    for (const mark of this.marks) {
      const place = this.places.get(mark) ?? found.get(mark);
      for (const element of [mark.label, mark.line]) element.classList.toggle("unplaced", !place);
      mark.label.classList.toggle("passing", found.has(mark));
      if (!place) continue;
      Object.assign(mark.label.style, { left: `${place[0]}px`, top: `${place[1]}px` });
      const [[x, y], [toX, toY]] = leader(place, withRing(mark.box));
      setRectangle(mark.line, [x, y - 1, x + Math.hypot(toX - x, toY - y), y + 1], "px");
      mark.line.style.rotate = `${Math.atan2(toY - y, toX - x)}rad`;
    }
    const holes = marks.map((mark) => withRing(mark.box)).map(([l, t, r, b]) => `M${l} ${t}H${r}V${b}H${l}Z`);
    this.spotlight.style.clipPath = marks.length ? `path("${holes.join("")}")` : "";
    this.frame.classList.toggle("dimmed", marks.length > 0);
  }

  /** Says under the picture what is pointed at, since its row may be out of sight. */
  describe(ids, fallback) {
    const isMeant = (vertex) => ids.includes(this.side + vertex.id);
    const vertex = this.graph?.nodes.find(isMeant) ?? this.graph?.relations.find(isMeant);
    const chips = vertex ? (vertex.members ?? [vertex.id]).map((id) => this.chip(id)) : [];
    for (const chip of chips) delete chip.dataset.id;
    this.readout.replaceChildren(make("p", chips, vertex ? vertex.captions.join(" ") : fallback));
  }

  tree() {
    const top = make("ul.tree");
    const homes = new Map([[null, { list: top, depth: 0 }]]); // where each vertex's parts go
    for (const node of this.nodes.values()) {
      const home = homes.get(node.parent);
      const list = make("ul");
      home.list.append(make("li", this.row(node), list));
      homes.set(node.id, home.depth < DEEPEST ? { list, depth: home.depth + 1 } : home);
    }
    return top;
  }

  row({ id, name, kind, box, captions, others }) {
    const isRegion = kind !== "image";
    const flags = [
      isRegion && this.paired && !this.paired.has(id) && (this.side === "true" ? "missed" : "extra"),
      isRegion && kind !== "entity" && (kind === "composition" ? "group" : kind),
      isRegion && !box && "no box",
    ];
    const summary = make(
      "summary",
      make("span.name", name),
      flags.map((flag) => flag && make("span.flag", flag)),
      make("span.gist", captions[0]),
    );
    const texts = (captions.length ? captions : ["No caption."]).map((caption) => make("p", caption));
    const parents = others.length > 0 && make("p.others", "Also part of ", others.map((other) => this.chip(other)));
    return make("details", this.linked(summary, id), make("div.texts", texts, parents));
  }

  relations() {
    const items = this.graph.relations.map(({ id, members, captions }) => {
      const item = make("li", members.map((member) => this.chip(member)), make("span.said", captions.join(" ")));
      item.tabIndex = 0;
      return this.linked(item, id);
    });
    return items.length ? make("ul.relations", items) : make("p.note", "None.");
  }

  /** The text as it is, with the handles at the start of each line linked to their vertices. */
  prompt(text) {
    const ids = new Map([...this.nodes.values()].map((node) => [`[${node.name}]`, node.id]));
    const lines = text.split(/(?<=\n)/).map((line) => {
      const [start, indent] = line.match(/^( *)(?:[#-](?: relation)?(?: \[[^[\]]*\](?= \[|:))*(?: \[[^[\]]*\])?)?/);
      const parts = start.split(/(\[.*?\])/).map((part) => (ids.has(part) ? this.linked(make("b", part), ids.get(part)) : part));
      const element = make("span.line", parts, line.slice(start.length));
      element.style.setProperty("--indent", `${Math.min(indent.length, 2 * DEEPEST) + 2}ch`);
      return element;
    });
    return make("pre.prompt", lines);
  }

  sections(text) {
    const count = (number) => make("span.count", String(number));
    const parts = this.graph && [
      make("section", make("h3", "Regions", count(regionsOf(this.graph).length)), this.tree()),
      make("section", make("h3", "Relations", count(this.graph.relations.length)), this.relations()),
    ];
    const prompt = text ? this.prompt(text) : make("p.note", "None: the graph has a cycle, a broken link or no image vertex.");
    const hasPrompt = text || (this.graph && this.side === "true");
    return [...(parts ?? []), hasPrompt && make("section", make("h3", "Prompt"), prompt)];
  }
}

// The open sample

function metadata({ facts }) {
  const rows = facts.map(([name, value]) => make("div", make("dt", name), make("dd", value)));
  return make("section.metadata", make("h3", "Metadata"), make("dl", rows));
}

function alone(sample) {
  const view = new View("true", sample, sample.graph);
  const text = make("div.text", !sample.graph && make("p.notice", absence(sample)), view.sections(sample.prompt), metadata(sample));
  return { views: [view], partners: new Map(), elements: [make("div.view", view.figure(), text)] };
}

function compared(sample) {
  const { graph, pairs, parts, status, problem, oddities, text } = sample.prediction;
  const [predictedIds, trueIds] = [graph, sample.graph].map((one) => regionsOf(one).map((node) => node.id).sort((a, b) => a - b));
  const partners = new Map();
  for (const [predicted, truth] of pairs) {
    const ids = [`predicted${predictedIds[predicted]}`, `true${trueIds[truth]}`];
    partners.set(ids[0], ids[1]).set(ids[1], ids[0]);
  }
  const truth = new View("true", sample, sample.graph, new Set(pairs.map((pair) => trueIds[pair[1]])));
  const guess = new View("predicted", sample, graph, new Set(pairs.map((pair) => predictedIds[pair[0]])));
  const notices = [
    status === "missing" && "The file has no prediction for this sample.",
    problem && `This prediction is ${STATUSES[status]}: ${problem}.`,
    ...oddities.map((oddity) => `It has ${oddity}.`),
  ].map((notice) => notice && make("p.notice", notice));
  const legend = [[PAIRED, "paired at IoU 0.5"], [UNPAIRED, "missed or extra"]].map(([colour, words]) => {
    const item = make("span.name", words);
    item.style.setProperty("--colour", colour);
    return item;
  });
  const figures = Object.entries(parts).map(([part, f1]) => make("span", `${part} F1 `, make("b", f1.toFixed(2))));
  const column = (view, title, ...texts) => {
    const figure = view.figure();
    figure.prepend(make("h3", title));
    return make("div.view", figure, make("div.text", ...texts));
  };
  const elements = [
    make("p.verdict", make("span", "Structure score ", scoreBadge(sample.prediction)), figures, make("span.legend", legend)),
    column(truth, "True", truth.sections(sample.prompt)),
    column(guess, "Predicted", notices, guess.sections(text)),
    metadata(sample),
  ];
  return { views: [truth, guess], partners, elements };
}

function openSample(index) {
  const sample = page.samples[index];
  const order = listed();
  current = { index, ...(sample.prediction ? compared(sample) : alone(sample)) };
  byId("key").textContent = sample.key;
  byId("place").textContent = `${sample.split} · ${order.indexOf(index) + 1} of ${order.length}`;
  byId("previous").ariaDisabled = index === order[0];
  byId("next").ariaDisabled = index === order.at(-1);
  content.className = sample.prediction ? "compared" : "alone";
  content.replaceChildren(...current.elements);
  showCaptions();
  if (!dialog.open) dialog.showModal();
  if (!dialog.contains(document.activeElement)) content.focus();
  content.scrollTop = 0;
  layOut();
}

function step(by) {
  const order = listed();
  const index = order[order.indexOf(current.index) + by];
  if (index !== undefined) openSample(index);
}

function layOut() {
  if (!dialog.open) return;
  for (const view of current.views) view.layOut();
  light(document.activeElement);
}

/** A region lights up its relations, a relation its members, and each of those regions its partner in the other graph. */
function light(element) {
  const id = element?.closest("[data-id]")?.dataset.id;
  const withPartner = (one) => [one, current.partners.get(one)].filter(Boolean);
  const meant = withPartner(id);
  const lit = new Set(meant);
  for (const { side, graph } of current.views) {
    for (const relation of graph?.relations ?? []) {
      const members = relation.members.map((member) => side + member);
      if (id === side + relation.id) members.flatMap(withPartner).forEach((member) => lit.add(member));
      else if (members.some((member) => meant.includes(member))) lit.add(side + relation.id);
    }
  }
  for (const linked of content.querySelectorAll("[data-id]")) linked.classList.toggle("lit", lit.has(linked.dataset.id));
  for (const view of current.views) {
    view.drawMarks(lit);
    view.describe(meant, view.side === "true" && view.sample.caption);
  }
}

/** A click on a box, a label or a member opens its row, whose focus then keeps it lit. */
function choose(event) {
  const id = event.target.closest(".box, .label, .chip")?.dataset.id;
  const summary = id && content.querySelector(`summary[data-id="${id}"]`);
  if (!summary) return;
  summary.parentElement.open = true;
  focusRow(summary);
}

/** Scrolls no further than it must, and never leaves the row under a picture that stays in place above it. */
function focusRow(row) {
  const figure = row.closest(".view").querySelector("figure").getBoundingClientRect();
  const isAbove = figure.right > row.getBoundingClientRect().left + 1;
  row.style.scrollMargin = `${isAbove ? figure.height + 12 : 12}px 0 72px`;
  row.focus({ preventScroll: true });
  row.scrollIntoView({ block: "nearest" });
}

function moveInRows(by) {
  const rows = [...content.querySelectorAll("summary, .relations li")];
  const row = rows[Math.max(0, rows.indexOf(document.activeElement) + by)];
  if (row) focusRow(row);
  else content.scrollBy(0, 60 * by); // on to the prompt and the metadata
}

function toggle(button) {
  button.ariaPressed = button.ariaPressed !== "true";
  dialog.classList.toggle("bare", byId("boxes").ariaPressed !== "true");
  if (button.id === "captions") showCaptions();
}

function showCaptions() {
  for (const details of content.querySelectorAll("details")) details.open = byId("captions").ariaPressed === "true";
}

const SAMPLE_KEYS = {
  ArrowLeft: () => step(-1),
  ArrowRight: () => step(1),
  ArrowUp: () => moveInRows(-1),
  ArrowDown: () => moveInRows(1),
  b: () => toggle(byId("boxes")),
  c: () => toggle(byId("captions")),
};

// Start

const cards = page.samples.map(card);
const searchTexts = page.samples.map(searchText);
const about = [
  counted(cards.length, "sample"),
  page.variant !== "default" && page.variant,
  [...new Set(page.samples.map((sample) => sample.split))].join(", "),
  page.shuffle !== null && `shuffled with seed ${page.shuffle}`,
  page.samples[0].prediction && "worst first",
];
document.title = byId("title").textContent = page.title;
byId("about").append(about.filter(Boolean).join(" · "), ...(page.where ? [" · where ", make("code", page.where)] : []));
byId("notes").textContent = page.notes.join(" ");
byId("grid").append(...cards);

byId("filter").oninput = filterCards;
byId("grid").onkeydown = moveInGrid;
byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("close").onclick = () => dialog.close();
byId("boxes").onclick = byId("captions").onclick = (event) => toggle(event.target);
dialog.onclose = () => cards[current.index].firstChild.focus();
dialog.onmousedown = (event) => event.target === dialog && dialog.close();
document.onkeydown = (event) => {
  const action = SAMPLE_KEYS[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  if (!dialog.open || !action || isShortcut(event)) return;
  event.preventDefault();
  action();
};
content.onclick = choose;
content.addEventListener("focusin", (event) => {
  if (event.target.matches("[data-id]:focus-visible")) focusRow(event.target);
  light(event.target);
});
// Not `pointerover`, which also comes when the keys scroll something under a resting pointer.
content.onpointermove = ({ target }) => {
  if (target !== current.pointed) light(target.closest("[data-id]") ?? document.activeElement);
  current.pointed = target;
};
content.onpointerleave = () => {
  current.pointed = null;
  light(document.activeElement);
};
new ResizeObserver(layOut).observe(content);
if (cards.length === 1) openSample(0);
