// The grid of cards, and the filter that narrows it.

// Only letters that have a case, since scripts such as Chinese put no spaces between words.
const WORD_START = String.raw`(?<!\p{Ll}(?=\p{Ll}))`;
const WORD_END = String.raw`(?:s|(?<=[hsxz])es)?(?!(?<=\p{Ll})\p{Ll})`; // after a plural's ending, if there is one
const TERM = /["“”]([^"“”]*)["“”]?|[^\s"“”]+/g; // a phrase in quotes, which a phone may curl, or a word

const cards = byId("grid").children;

const plainText = (text) => text.normalize().toLowerCase().replace(/\s+/g, " ").trim();

function card(sample) {
  const { graph, prediction } = sample;
  const counts = graph && [counted(regionsOf(graph).length, "region"), counted(graph.relations.length, "relation")];
  const button = make(
    "button.card",
    make("span.thumb", picture(sample), prediction && scoreBadge(prediction)),
    make("span.caption", graph ? sample.caption : absence(sample)),
    make("span.key", sample.key),
    make("span.counts", counts?.join(" · ") ?? sample.split),
  );
  const item = make("li", button);
  item.style.setProperty("--aspect", clamp(sample.width / sample.height, 0.66, 2));
  return item;
}

/** Returns the text that the filter searches. Each name and caption has its own line, which no phrase can leave. */
function searchText({ key, split, caption, graph }) {
  const vertices = graph ? [...graph.nodes, ...graph.relations] : [];
  const texts = [key, split, caption, ...vertices.flatMap((vertex) => [vertex.name, ...vertex.captions])];
  return texts.filter(Boolean).map(plainText).join("\n");
}

/**
 * Leaves the cards whose text has every word and phrase of the filter, so that `cat` finds "cats" and not "cathedral".
 * If there are none, the last word may still be unfinished, so the starts of words are tried.
 */
function filterCards(texts) {
  const terms = [...byId("filter").value.matchAll(TERM)].map(([word, phrase]) => plainText(phrase ?? word));
  const literals = terms.filter(Boolean).map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const showMatches = (end) => {
    const patterns = literals.map((literal) => new RegExp(WORD_START + literal + end, "u"));
    texts.forEach((text, index) => (cards[index].hidden = !patterns.every((pattern) => pattern.test(text))));
    return listed().length;
  };
  const whole = showMatches(WORD_END);
  const count = whole || showMatches("");
  const how = count > whole ? ", but only by the start of a word" : "";
  byId("matches").textContent = literals.length ? `${count} of the ${cards.length} on this page match${how}.` : "";
}

/** Returns the indices of the samples that the filter leaves. */
const listed = () => [...cards].flatMap((item, index) => (item.hidden ? [] : [index]));

function moveInGrid(event) {
  const buttons = listed().map((index) => cards[index].firstChild);
  const at = buttons.indexOf(event.target);
  const from = event.target.getBoundingClientRect();
  const nearest = (direction) => {
    const cost = (button) => {
      const to = button.getBoundingClientRect();
      const down = direction * (to.top - from.top);
      return down > 1 ? 1000 * down + Math.abs(to.left + to.right - from.left - from.right) : Infinity;
    };
    return cheapest([event.target, ...buttons], cost);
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

byId("grid").addEventListener("keydown", moveInGrid);
