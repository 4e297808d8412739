// Builds what an open sample shows: its graph alone, or a prediction beside the truth.
// Each layout returns its `figures`, the `partners` among their vertices by `data-id`, and its `elements`.

const STATUSES = { missing: "missing", unparsed: "unparsed", over_limit: "past a limit", salvaged: "salvaged" };

const absence = (sample) => (sample.heldOut ? "The graph is held out." : "This sample has no graph.");

function scoreBadge({ score, status }) {
  const grade = score < 0.34 ? "poor" : score < 0.67 ? "fair" : "good";
  return make(`span.score.${grade}`, score.toFixed(2), STATUSES[status] && ` · ${STATUSES[status]}`);
}

function metadata({ facts }) {
  const rows = facts.map(([name, value]) => make("div", make("dt", name), make("dd", value)));
  return make("section.metadata", make("h3", "Metadata"), make("dl", rows));
}

function alone(sample) {
  const view = new View("true", sample, sample.graph);
  const figure = new Figure(view);
  const notice = !sample.graph && make("p.notice", absence(sample));
  const text = make("div.text", notice, view.sections(sample.prompt), metadata(sample));
  return { figures: [figure], partners: new Map(), elements: [make("div.figures", figure.element), text] };
}

function compared(sample) {
  const { prediction } = sample;
  const comparison = new Comparison(sample);
  const truth = new View("true", sample, sample.graph, comparison.errorsOf("true"));
  const guess = new View("predicted", sample, prediction.graph, comparison.errorsOf("predicted"));
  const partners = new Map();
  for (const region of guess.regions.filter((region) => comparison.partners.has(region))) {
    const ids = [guess.idOf(region.id), truth.idOf(comparison.partners.get(region).id)];
    partners.set(ids[0], ids[1]).set(ids[1], ids[0]);
  }
  const figures = [new Figure(truth, "True"), new Figure(guess, "Predicted")];
  const trueText = make("div.text", truth.sections(sample.prompt, "True "));
  const guessText = make("div.text", guess.sections(prediction.text, "Predicted "));
  const elements = [
    verdict(prediction, markBadLine(guessText, prediction.problem)),
    make("div.figures", figures.map((figure) => figure.element)),
    make("div.pair", trueText, guessText, metadata(sample)),
  ];
  return { figures, partners, elements };
}

/** Marks the line of the prompt that a problem names, and numbers all its lines. Returns that line, if there is one. */
function markBadLine(text, problem) {
  const number = problem?.match(/^line (\d+) of the prompt/)?.[1];
  const line = number && text.querySelectorAll(".line")[number - 1];
  line?.classList.add("bad");
  line?.parentElement.classList.add("numbered");
  return line;
}

/** Shows the score with the reasons for it: what kept the prediction from being read, and the counts of each part. */
function verdict(prediction, badLine) {
  const { status, problem, oddities } = prediction;
  const quote = badLine && Object.assign(make("button.quote", badLine.textContent), { title: "Go to this line" });
  quote?.addEventListener("click", () => reveal(badLine));
  const isScored = status === "scored" || status === "salvaged";
  return make(
    "div.verdict",
    make("span", "Structure score ", scoreBadge(prediction)),
    status === "missing" && make("p.notice.problem", "The file has no prediction for this sample."),
    problem && make("p.notice.problem", `This prediction is ${STATUSES[status]}: ${problem}.`, quote),
    isScored && [...Object.keys(prediction.f1).map((name) => partScore(prediction, name)), legend()],
    oddities.map((oddity) => make("p.notice", `It has ${oddity}.`)),
  );
}

function partScore({ f1, counts }, name) {
  const [hits, predicted, wanted] = counts[name];
  const errors = [[wanted - hits, "missed"], [predicted - hits, "extra"]].filter(([count]) => count > 0);
  const flags = errors.map((error) => make("span.flag.error", error.join(" ")));
  return make("span.part", `${name} F1 `, make("b", f1[name].toFixed(2)), ` · ${hits} of ${wanted} `, flags);
}

function legend() {
  const items = [[PAIRED, `paired at IoU ${LEAST_IOU}`], [UNPAIRED, "missed or extra"]].map(([colour, words]) => {
    const item = make("span.name", words);
    item.style.setProperty("--colour", colour);
    return item;
  });
  return make("span.legend", items);
}

/** Scrolls to an element of the text, no further than it must, and never leaves it under the pictures. */
function reveal(element) {
  const figures = document.querySelector(".figures").getBoundingClientRect();
  const isAbove = figures.right > element.getBoundingClientRect().left + 1;
  element.style.scrollMargin = `${isAbove ? figures.height + 12 : 12}px 0 72px`;
  element.scrollIntoView({ block: "nearest" });
}
