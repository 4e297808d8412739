// The grid, and the open sample. In the page, this file follows labels.js and view.js in one script.

const byId = (id) => document.getElementById(id);
const page = JSON.parse(byId("data").textContent);
const dialog = byId("sample");
const content = byId("content");
const STATUSES = { missing: "missing", unparsed: "unparsed", over_limit: "past a limit", salvaged: "salvaged" };

let current = null; // the open sample: its index, its views, their vertices' partners, and what is pointed at

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const absence = (sample) => (sample.heldOut ? "The graph is held out." : "This sample has no graph.");

function scoreBadge({ score, status }) {
  const grade = score < 0.34 ? "poor" : score < 0.67 ? "fair" : "good";
  return make(`span.score.${grade}`, score.toFixed(2), STATUSES[status] && ` · ${STATUSES[status]}`);
}

// The grid

function card(sample, index) {
  const { graph, prediction } = sample;
  const counts = graph && [counted(regionsOf(graph).length, "region"), counted(graph.relations.length, "relation")];
  const button = make(
    "button.card",
    make("span.thumb", picture(sample), prediction && scoreBadge(prediction)),
    make("span.caption", graph ? sample.caption : absence(sample)),
    make("span.key", sample.key),
    make("span.counts", counts?.join(" · ") ?? sample.split),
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

// The open sample

function metadata({ facts }) {
  const rows = facts.map(([name, value]) => make("div", make("dt", name), make("dd", value)));
  return make("section.metadata", make("h3", "Metadata"), make("dl", rows));
}

function alone(sample) {
  const view = new View("true", sample, sample.graph);
  const notice = !sample.graph && make("p.notice", absence(sample));
  const text = make("div.text", notice, view.sections(sample.prompt), metadata(sample));
  return { views: [view], partners: new Map(), elements: [make("div.view", view.figure(), text)] };
}

function compared(sample) {
  const { graph, pairs, parts, status, problem, oddities, text } = sample.prediction;
  const positions = (one) => regionsOf(one).map((node) => node.id).sort((a, b) => a - b);
  const [predictedIds, trueIds] = [positions(graph), positions(sample.graph)];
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
  const column = (view, title, remarks, prompt) => {
    const figure = view.figure();
    figure.prepend(make("h3", title));
    return make("div.view", figure, make("div.text", remarks, view.sections(prompt, `${title} `)));
  };
  const score = make("span", "Structure score ", scoreBadge(sample.prediction));
  const elements = [
    make("p.verdict", score, figures, make("span.legend", legend)),
    make("div.pair", column(truth, "True", [], sample.prompt), column(guess, "Predicted", notices, text)),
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
  content.style.setProperty("--aspect", sample.width / sample.height);
  content.replaceChildren(...current.elements);
  showCaptions();
  const isOnButton = dialog.contains(document.activeElement);
  if (!dialog.open) dialog.showModal();
  if (!isOnButton) content.focus();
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
  light();
}

/** A region lights up its relations, a relation its members, and each region its partner in the other graph. */
function light() {
  const id = current.pointed ?? document.activeElement?.dataset.id;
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
  for (const element of content.querySelectorAll("[data-id]")) {
    element.classList.toggle("lit", lit.has(element.dataset.id));
  }
  for (const view of current.views) {
    view.drawMarks(lit);
    view.describe(meant, view.side === "true" && view.sample.caption);
  }
}

function pointAt(id) {
  if (id === current.pointed) return;
  current.pointed = id;
  light();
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
byId("about").append(about.filter(Boolean).join(" · "));
if (page.where) byId("about").append(" · where ", make("code", page.where));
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
  const scrollsPrompt = event.target.matches(".prompt") && ["ArrowUp", "ArrowDown"].includes(event.key);
  if (!dialog.open || !action || isShortcut(event) || scrollsPrompt) return;
  event.preventDefault();
  action();
};
content.onclick = choose;
content.addEventListener("focusin", (event) => {
  if (event.target.matches("[data-id]:focus-visible")) focusRow(event.target);
  current.pointed = undefined;
  light();
});
// Not `pointerover`, which also comes when the keys scroll something under a resting pointer.
content.onpointermove = (event) => pointAt(event.target.closest("[data-id]")?.dataset.id);
content.onpointerleave = () => pointAt(undefined);
new ResizeObserver(layOut).observe(content);
if (cards.length === 1) {
  dialog.inert = window.parent !== window; // or it would take the keyboard away from a notebook
  openSample(0);
  dialog.inert = false;
}
