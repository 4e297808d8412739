// One graph: its marks on the picture, its tree, its relations and its prompt.
// Text from the data only ever becomes text nodes, through `make` and `textContent`.

const COLOURS = ["#ffc53d", "#4cc9f0", "#ff8fab", "#7ae582", "#c8a2ff", "#ff9f5a", "#5eead4", "#d9ed6b", "#9db8ff"];
const [PAIRED, UNPAIRED, NEUTRAL] = ["#5eead4", "#ff9f5a", "#c3c9d4"];
const DEEPEST = 16; // levels of the tree that are indented
const MARGIN = 20; // pixels around a picture that its labels may use
const LINE_START = /^( *)(?:- relation(?: \[[^\]]*\])*|[#-] \[[^\]]*\])?/; // of a prompt: the indent and the handles

const regionsOf = (graph) => graph?.nodes.filter((node) => node.kind !== "image") ?? [];

/** An element from a name such as "p.note", and its children. Those that are empty, null or false are left out. */
function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function setRectangle(element, [left, top, right, bottom], unit) {
  for (const [name, value] of Object.entries({ left, top, width: right - left, height: bottom - top })) {
    element.style[name] = `${value}${unit}`;
  }
}

function picture(sample) {
  const absent = make("span.absent", "This image cannot be shown.");
  if (!sample.picture) return absent;
  const image = Object.assign(make("img"), { src: sample.picture, alt: "", draggable: false });
  image.onerror = () => image.replaceWith(absent);
  return image;
}

/** Each element that stands for a vertex has its `data-id`: the view's `side`, then the vertex's position. */
class View {
  constructor(side, sample, graph, paired) {
    Object.assign(this, { side, sample, graph, paired });
    this.nodes = new Map(graph?.nodes.map((node) => [node.id, node]));
    this.places = new Map(); // of the labels that have one while nothing is lit
    this.colours = new Map();
    this.depths = new Map([[null, -1]]);
    let branches = 0;
    for (const { id, kind, parent } of this.nodes.values()) {
      this.depths.set(id, this.depths.get(parent) + 1);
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
      box: [0, 0, 0, 0], // in pixels, once it is laid out
      depth: this.depths.get(node.id),
      outline: this.linked(make(node.kind === "composition" ? "div.box.group" : "div.box"), node.id),
      line: this.linked(make("div.leader"), node.id),
      label: this.linked(make("span.label", node.name), node.id),
    }));
    for (const { node, outline } of this.marks) setRectangle(outline, node.box.map((side) => 100 * side), "%");
    this.spotlight = make("div.spotlight", picture(this.sample));
    const layers = ["outline", "line", "label"].flatMap((layer) => this.marks.map((mark) => mark[layer]));
    this.frame = make("div.frame", picture(this.sample), this.spotlight, make("div.marks", layers));
    Object.assign(this.frame, { role: "img", ariaLabel: this.sample.caption ?? this.sample.key });
    this.readout = make("figcaption");
    return make("figure", make("div.stage", this.frame), this.readout);
  }

  /** Measures the picture as it is shown now, and gives each name that has room a place on it. */
  layOut() {
    const { width, height } = this.frame.getBoundingClientRect();
    const beside = (this.frame.parentElement.clientWidth - width) / 2;
    this.bounds = grown([-beside, 0, width + beside, height], MARGIN);
    for (const mark of this.marks) {
      const size = mark.label.getBoundingClientRect();
      Object.assign(mark, { width: size.width, height: size.height });
      mark.box = mark.node.box.map((side, n) => side * (n % 2 ? height : width));
    }
    const boxes = this.marks.map((mark) => mark.box);
    const tiny = boxes.filter(isTiny);
    this.places = placeLabels(fewEnough(this.marks, grown([0, 0, width, height], MARGIN)), boxes, this.bounds);
    for (const mark of this.marks) {
      const hasNeighbour = (box) => tiny.some((other) => other !== box && shared(withRing(box), grown(other, 2)) > 0);
      mark.outline.classList.toggle("ringed", isTiny(mark.box) && !hasNeighbour(mark.box));
      mark.outline.classList.toggle("unnamed", !this.places.has(mark));
    }
  }

  /** Dims the picture around the lit boxes, and finds a place for any of their names that had none. */
  drawMarks(lit) {
    const marks = this.marks.filter((mark) => lit.has(this.side + mark.node.id));
    const kept = marks.map((mark) => this.places.get(mark)).filter(Boolean);
    const unplaced = marks.filter((mark) => !this.places.has(mark));
    const clearOf = (others) => placeLabels(unplaced, others.map((mark) => mark.box), this.bounds, kept);
    let found = clearOf(this.marks);
    if (found.size < unplaced.length) found = clearOf(marks); // in a crowd, only what is lit stays clear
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
    const homes = new Map([[null, top]]); // where each vertex's parts go
    for (const node of this.nodes.values()) {
      const home = homes.get(node.parent);
      const list = make("ul");
      home.append(make("li", this.row(node), list));
      homes.set(node.id, this.depths.get(node.id) < DEEPEST ? list : home);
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
    const linked = (part) => (ids.has(part) ? this.linked(make("b", part), ids.get(part)) : part);
    const lines = text.split(/(?<=\n)/).map((line) => {
      const [start, indent] = line.match(LINE_START);
      const element = make("span.line", start.split(/(\[.*?\])/).map(linked), line.slice(start.length));
      element.style.setProperty("--indent", `${Math.min(indent.length, 2 * DEEPEST) + 2}ch`);
      return element;
    });
    return Object.assign(make("pre.prompt", lines), { tabIndex: 0 });
  }

  sections(text, whose = "") {
    const section = (title, body, count) =>
      make("section", make("h3", whose + title, make("span.count", count?.toString())), body);
    const isBroken = !text && this.graph && this.side === "true";
    return [
      this.graph && section("Regions", this.tree(), regionsOf(this.graph).length),
      this.graph && section("Relations", this.relations(), this.graph.relations.length),
      text && section("Prompt", this.prompt(text)),
      isBroken && section("Prompt", make("p.note", "None: the graph has a cycle, a broken link or no image vertex.")),
    ];
  }
}
