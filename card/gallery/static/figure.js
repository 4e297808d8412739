// Draws one graph's boxes and names on the picture, with a line of text below it.

function setRectangle(element, [left, top, right, bottom], unit) {
  for (const [name, value] of Object.entries({ left, top, width: right - left, height: bottom - top })) {
    element.style[name] = `${value}${unit}`;
  }
}

/** A view's picture. It has a mark for each region with a box: an outline, a label, and a line between the two. */
class Figure {
  constructor(view, title) {
    const { sample } = view;
    // The largest first, so that a small box's outline lies on top.
    const boxed = view.regions.filter((node) => node.box).sort((a, b) => area(b.box) - area(a.box));
    this.view = view;
    this.places = new Map(); // of the labels that have one while nothing is lit
    this.marks = boxed.map((node) => ({
      node,
      id: view.idOf(node.id),
      box: [0, 0, 0, 0], // in pixels, once it is laid out
      depth: view.depths.get(node.id),
      outline: view.linked(make(node.kind === "composition" ? "div.box.group" : "div.box"), node.id),
      line: view.linked(make("div.leader"), node.id),
      label: view.linked(make("span.label", node.name), node.id),
    }));
    for (const { node, outline } of this.marks) setRectangle(outline, node.box.map((side) => 100 * side), "%");
    const layers = ["outline", "line", "label"].flatMap((layer) => this.marks.map((mark) => mark[layer]));
    this.spotlight = make("div.spotlight", picture(sample));
    this.frame = make("div.frame", picture(sample), this.spotlight, make("div.marks", layers));
    Object.assign(this.frame, { role: "img", ariaLabel: sample.caption ?? sample.key });
    this.readout = make("figcaption");
    this.element = make("figure", title && make("h3", title), make("div.stage", this.frame), this.readout);
  }

  /** Measures the picture as it is shown now, and gives each name that has room a place on it. */
  layOut() {
    const { width, height } = this.frame.getBoundingClientRect();
    const stage = this.frame.parentElement;
    const beside = (stage.clientWidth - width) / 2;
    const margin = parseFloat(getComputedStyle(stage).marginTop) - 2; // which the labels may use
    this.bounds = grown([-beside, 0, width + beside, height], margin);
    for (const mark of this.marks) {
      const size = mark.label.getBoundingClientRect();
      Object.assign(mark, { width: size.width, height: size.height });
      mark.box = mark.node.box.map((side, n) => side * (n % 2 ? height : width));
    }
    const boxes = this.marks.map((mark) => mark.box);
    this.places = placeLabels(fewEnough(this.marks, grown([0, 0, width, height], margin)), boxes, this.bounds);
    spreadAnchors(this.marks, [...this.places.values()]);
    const tiny = boxes.filter(isTiny);
    const hasNeighbour = (box) => tiny.some((other) => other !== box && shared(withRing(box), grown(other, 2)) > 0);
    for (const mark of this.marks) {
      mark.outline.classList.toggle("ringed", isTiny(mark.box) && !hasNeighbour(mark.box));
      mark.outline.classList.toggle("unnamed", !this.places.has(mark));
    }
  }

  /** Returns the id of the region that a pointer on this figure means, if any: that of a label, or else of a box. */
  idAt({ clientX, clientY }) {
    const { left, top } = this.frame.getBoundingClientRect();
    const point = [clientX - left, clientY - top];
    const labelled = [...this.places.keys()].find((mark) => contains(this.places.get(mark), point));
    return (labelled ?? markAt(this.marks, point))?.id;
  }

  /** Dims the picture around the lit boxes, and finds a place for any of their names that had none. */
  drawMarks(lit) {
    const marks = this.marks.filter((mark) => lit.has(mark.id));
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
  describe(ids) {
    const { view } = this;
    const vertex = [...view.nodes.values(), ...view.relations].find(({ id }) => ids.includes(view.idOf(id)));
    if (this.readout.firstChild && vertex === this.described) return; // or a press would lose the text it selects
    this.described = vertex;
    const chips = vertex ? (vertex.members ?? [vertex.id]).map((id) => view.chip(id)) : [];
    for (const chip of chips) delete chip.dataset.id;
    const text = vertex ? vertex.captions.join(" ") : view.isTrue && view.sample.caption;
    this.readout.replaceChildren(make("p", chips, text));
  }
}
