// Shows one graph as text: the tree of its regions, its relations and its prompt.

const COLOURS = ["#ffc53d", "#4cc9f0", "#ff8fab", "#7ae582", "#c8a2ff", "#ff9f5a", "#5eead4", "#d9ed6b", "#9db8ff"];
const [PAIRED, UNPAIRED, NEUTRAL] = ["#5eead4", "#ff9f5a", "#c3c9d4"];
const DEEPEST = 16; // levels of the tree that are indented
const LINE_START = /^( *)(?:- relation(?: \[[^\]]*\])*|[#-] \[[^\]]*\])?/; // of a prompt: the indent and the handles
const LINE_END = /(?<=[\n\v\f\x1c-\x1e\x85\u2028\u2029]|\r(?!\n))/; // as in Python, whose parser numbers the lines

const regionsOf = (graph) => graph?.nodes.filter((node) => node.kind !== "image") ?? [];

/** The true or the predicted graph of a sample. Each element that stands for a vertex has its `data-id`. */
class View {
  /** `errors` are given for a graph that is compared with another: see `Comparison.errorsOf`. */
  constructor(side, sample, graph, errors) {
    Object.assign(this, { side, sample, graph, errors, isTrue: side === "true" });
    this.nodes = new Map(graph?.nodes.map((node) => [node.id, node]));
    this.regions = regionsOf(graph);
    this.relations = graph?.relations ?? [];
    this.colours = new Map();
    this.depths = new Map([[null, -1]]);
    let branches = 0;
    for (const { id, kind, parent } of this.nodes.values()) {
      this.depths.set(id, this.depths.get(parent) + 1);
      const isPart = parent !== null && this.nodes.get(parent).kind !== "image";
      if (kind === "image") this.colours.set(id, NEUTRAL);
      else if (errors) this.colours.set(id, errors.vertices.has(id) ? UNPAIRED : PAIRED);
      else this.colours.set(id, isPart ? this.colours.get(parent) : COLOURS[branches++ % COLOURS.length]);
    }
  }

  idOf(position) {
    return this.side + position;
  }

  linked(element, id) {
    element.dataset.id = this.idOf(id);
    if (this.colours.has(id)) element.style.setProperty("--colour", this.colours.get(id));
    return element;
  }

  chip(id) {
    return this.linked(make("span.chip", this.nodes.get(id).name), id);
  }

  /** Flags a vertex that the other graph lacks, or else each edge into it that the other graph lacks. */
  errorFlags(id) {
    if (!this.errors) return [];
    const flag = (what) => make("span.flag.error", what, this.isTrue ? "missed" : "extra");
    if (this.errors.vertices.has(id)) return [flag("")];
    const edges = this.errors.edges.filter((edge) => edge.target === id);
    return edges.map(({ source }) => flag(`edge from ${this.nodes.get(source).name} `));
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
    const flags = [kind !== "entity" && (kind === "composition" ? "group" : kind), !box && "no box"];
    const summary = make(
      "summary",
      make("span.name", name),
      this.errorFlags(id),
      kind !== "image" && flags.map((flag) => flag && make("span.flag", flag)),
      make("span.gist", captions[0]),
    );
    const texts = (captions.length ? captions : ["No caption."]).map((caption) => make("p", caption));
    const parents = others.length > 0 && make("p.others", "Also part of ", others.map((other) => this.chip(other)));
    return make("details", this.linked(summary, id), make("div.texts", texts, parents));
  }

  relationList() {
    const items = this.relations.map(({ id, members, captions }) => {
      const chips = members.map((member) => this.chip(member));
      const item = make("li", this.errorFlags(id), chips, make("span.said", captions.join(" ")));
      item.tabIndex = 0;
      return this.linked(item, id);
    });
    return items.length ? make("ul.relations", items) : make("p.note", "None.");
  }

  /** Shows the text as it is, with the handles at the start of each line linked to their vertices. */
  prompt(text) {
    const ids = new Map([...this.nodes.values()].map((node) => [`[${node.name}]`, node.id]));
    const linked = (part) => (ids.has(part) ? this.linked(make("b", part), ids.get(part)) : part);
    const lines = text.split(LINE_END).map((line) => {
      const [start, indent] = line.match(LINE_START);
      const element = make("span.line", start.split(/(\[.*?\])/).map(linked), line.slice(start.length));
      element.style.setProperty("--indent", `${Math.min(indent.length, 2 * DEEPEST) + 2}ch`);
      return element;
    });
    return Object.assign(make("pre.prompt", lines), { tabIndex: 0 });
  }

  sections(text, whose = "") {
    const section = (title, body, extra) => make("section", make("h3", whose + title, extra), body);
    const count = (items) => make("span.count", items.length.toString());
    const prompt = text && this.prompt(text);
    const isBroken = !text && this.graph && this.isTrue;
    return [
      this.graph && section("Regions", this.tree(), count(this.regions)),
      this.graph && section("Relations", this.relationList(), count(this.relations)),
      prompt && section("Prompt", prompt, copyButton(prompt, "prompt")),
      isBroken && section("Prompt", make("p.note", "None: the graph has a cycle, a broken link or no image vertex.")),
    ];
  }
}
