// Starts the page, moves between the grid and a sample, and keeps the place in the address:
// gallery.html#filter=cat&split=train&key=coyo-123

const page = JSON.parse(byId("data").textContent);
const searchTexts = page.samples.map(searchText);
const isFramed = window.parent !== window; // as in a notebook, whose history and keyboard are not ours to take

function showHeader() {
  const about = [
    counted(page.samples.length, "sample"),
    page.variant !== "default" && page.variant,
    [...new Set(page.samples.map((sample) => sample.split))].join(", "),
    page.shuffle !== null && `shuffled with seed ${page.shuffle}`,
    page.samples[0].prediction && "worst first",
  ];
  document.title = byId("title").textContent = page.title;
  byId("about").append(about.filter(Boolean).join(" · "));
  if (page.where) byId("about").append(" · where ", make("code", page.where));
  byId("notes").textContent = page.notes.join(" ");
}

/** Writes the filter and the open sample into the address. Only opening a sample adds an entry to the history. */
function writeAddress({ isNewEntry = false } = {}) {
  if (isFramed) return;
  const { split, key } = dialog.open ? page.samples[current.index] : {};
  const fields = Object.entries({ filter: byId("filter").value || undefined, split, key });
  const address = new URL(location);
  address.hash = new URLSearchParams(fields.filter(([, value]) => value !== undefined));
  if (isNewEntry) history.pushState({ isOverGrid: true }, "", address);
  else history.replaceState(history.state, "", address);
}

/** Shows what the address names, after a load, Back or Forward. */
function readAddress() {
  const { filter = "", split, key } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const index = page.samples.findIndex((sample) => sample.key === key && sample.split === (split ?? sample.split));
  setFilter(filter);
  if (index >= 0) {
    if (cards[index].hidden) setFilter("");
    openSample(index);
  } else {
    dialog.close();
    if (key !== undefined) byId("matches").append(` The sample ${key} is not on this page.`);
  }
}

function setFilter(text) {
  byId("filter").value = text;
  filterCards(searchTexts);
}

function openSample(index) {
  showSample(page.samples[index], index, listed());
}

function step(by) {
  const order = listed();
  const index = order[order.indexOf(current.index) + by];
  if (index === undefined) return;
  openSample(index);
  writeAddress();
}

/** Returns to the grid. That takes back the sample's entry, so that looking at many leaves no trail in the history. */
function leaveSample() {
  if (dialog.open) return; // again, before this event came
  cards[current.index].firstChild.focus();
  if (history.state?.isOverGrid) history.back();
  else writeAddress();
}

showHeader();
for (const [index, sample] of page.samples.entries()) {
  byId("grid").appendChild(card(sample)).addEventListener("click", () => {
    openSample(index);
    writeAddress({ isNewEntry: true });
  });
}
byId("filter").addEventListener("input", () => {
  filterCards(searchTexts);
  writeAddress();
});
byId("previous").addEventListener("click", () => step(-1));
byId("next").addEventListener("click", () => step(1));
dialog.addEventListener("close", leaveSample);
window.addEventListener("popstate", () => {
  readAddress();
  // The browser is about to restore the grid's old place, but the arrows may have led far from there.
  setTimeout(() => document.querySelector(".card:focus")?.scrollIntoView({ block: "nearest" }));
});

dialog.inert = isFramed; // so that opening it takes no focus
if (location.hash) readAddress();
else if (cards.length === 1) openSample(0);
dialog.inert = false;
