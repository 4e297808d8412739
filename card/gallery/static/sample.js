// The open sample: what is lit in it, and how it answers the pointer and the keys.

const dialog = byId("sample");
const content = byId("content");

let current = null; // the open sample: its `index`, its layout, and what is `pointed` at

/** Opens the dialog on a sample. `order` has the indices of the samples that the arrows go through. */
function showSample(sample, index, order) {
  current = { index, ...(sample.prediction ? compared(sample) : alone(sample)) };
  byId("key").textContent = sample.key;
  byId("place").textContent = `${sample.split} · ${order.indexOf(index) + 1} of ${order.length}`;
  byId("previous").ariaDisabled = index === order[0];
  byId("next").ariaDisabled = index === order.at(-1);
  content.style.setProperty("--aspect", sample.width / sample.height);
  content.replaceChildren(make(sample.prediction ? "div.compared" : "div.alone", current.elements));
  showCaptions();
  const isOnButton = dialog.contains(document.activeElement);
  if (!dialog.open) dialog.showModal();
  if (!isOnButton) content.focus();
  content.scrollTop = 0;
  layOut();
}

function layOut() {
  if (!dialog.open) return;
  for (const figure of current.figures) figure.layOut();
  light();
}

/** Lights what is pointed at, or else focused: a region with its partner and relations, or a relation's members. */
function light() {
  const id = current.pointed ?? document.activeElement?.dataset.id;
  const withPartner = (one) => [one, current.partners.get(one)].filter(Boolean);
  const meant = withPartner(id);
  const lit = new Set(meant);
  for (const { view } of current.figures) {
    for (const relation of view.relations) {
      const members = relation.members.map((member) => view.idOf(member));
      if (id === view.idOf(relation.id)) members.flatMap(withPartner).forEach((member) => lit.add(member));
      else if (members.some((member) => meant.includes(member))) lit.add(view.idOf(relation.id));
    }
  }
  for (const element of content.querySelectorAll("[data-id]")) {
    element.classList.toggle("lit", lit.has(element.dataset.id));
  }
  for (const figure of current.figures) {
    figure.drawMarks(lit);
    figure.describe(meant);
  }
}

/** Returns the id of the vertex under the pointer, on a picture or in the text. */
function idUnder(event) {
  const figure = current.figures.find(({ element }) => element.contains(event.target));
  return figure ? figure.idAt(event) : event.target.closest("[data-id]")?.dataset.id;
}

function pointAt(id) {
  if (id === current.pointed) return;
  current.pointed = id;
  light();
}

/** Opens the row of the box, label or member that was clicked. The row's focus then keeps it lit. */
function choose(event) {
  const id = event.target.closest("figure, .chip") && idUnder(event);
  const summary = id && content.querySelector(`summary[data-id="${id}"]`);
  if (!summary) return;
  summary.parentElement.open = true;
  focusRow(summary);
}

function focusRow(row) {
  row.focus({ preventScroll: true });
  reveal(row);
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
  ArrowLeft: () => byId("previous").click(),
  ArrowRight: () => byId("next").click(),
  ArrowUp: () => moveInRows(-1),
  ArrowDown: () => moveInRows(1),
  b: () => toggle(byId("boxes")),
  c: () => toggle(byId("captions")),
};

// Listeners, since an `on…` handler that happens to return false cancels its event.
document.addEventListener("keydown", (event) => {
  const action = SAMPLE_KEYS[event.key.length === 1 ? event.key.toLowerCase() : event.key];
  const scrollsPrompt = event.target.matches(".prompt") && ["ArrowUp", "ArrowDown"].includes(event.key);
  if (!dialog.open || !action || isShortcut(event) || scrollsPrompt) return;
  event.preventDefault();
  action();
});
dialog.addEventListener("mousedown", (event) => event.target === dialog && dialog.close()); // on the backdrop
dialog.addEventListener("focusin", (event) => {
  if (event.target.matches("[data-id]:focus-visible")) focusRow(event.target);
  current.pointed = undefined;
  light();
});
content.addEventListener("click", choose);
// Not `pointerover`, which also comes when the keys scroll something under a resting pointer.
content.addEventListener("pointermove", (event) => pointAt(idUnder(event)));
content.addEventListener("pointerleave", () => pointAt(undefined));
byId("close").addEventListener("click", () => dialog.close());
for (const button of [byId("boxes"), byId("captions")]) button.addEventListener("click", () => toggle(button));
byId("key").after(copyButton(byId("key"), "key"));
new ResizeObserver(layOut).observe(content);
