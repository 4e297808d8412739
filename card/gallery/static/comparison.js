// Finds what a predicted graph and the true one have in common, under the pairing of regions that `score` made.

const LEAST_IOU = 0.5; // of two regions that may pair

/** Lists what `score` counts in a graph: its regions, the edges into them, and the relations among them. */
function scoredParts(graph) {
  // In the order of their positions, by which `score` numbers them.
  const regions = regionsOf(graph).sort((a, b) => a.id - b.id);
  const byPosition = new Map(regions.map((region) => [region.id, region]));
  const edges = regions.flatMap(({ id, parent, others }) =>
    [parent, ...others].filter((source) => source !== null && source !== id).map((source) => ({ source, target: id })),
  );
  const relations = (graph?.relations ?? [])
    .map(({ id, members }) => ({ id, members: members.filter((member) => byPosition.has(member)) }))
    .filter(({ members }) => members.length > 0);
  return { regions, byPosition, edges, relations };
}

/** `partners` maps each paired region, of either graph, to its partner in the other. */
class Comparison {
  constructor({ graph, prediction }) {
    this.true = scoredParts(graph);
    this.predicted = scoredParts(prediction.graph);
    const pairs = prediction.pairs.map(([ours, theirs]) => [this.predicted.regions[ours], this.true.regions[theirs]]);
    this.partners = new Map(pairs.flatMap(([a, b]) => [[a, b], [b, a]]));
    this.preferNamesakes();
  }

  /**
   * Pairs regions of the same name wherever that leaves as many regions, edges and relations right. The structure score
   * ignores names, so between two boxes in one place its own choice is arbitrary.
   */
  preferNamesakes() {
    const byName = new Map(this.true.regions.map((region) => [region.name, region]));
    const wanted = this.predicted.regions
      .map((region) => [region, byName.get(region.name)])
      .filter(([region, namesake]) => namesake && mayPair(region, namesake) && this.partners.get(region) !== namesake);
    const hits = this.hits(this.partners).join();
    // All at once first, since a region's parts may have to change partners with it.
    for (const pairs of [wanted, ...wanted.map((pair) => [pair])]) {
      const changed = withPairs(this.partners, pairs);
      if (this.hits(changed).join() === hits) this.partners = changed;
    }
  }

  /** Returns the signatures of the edges and relations that both graphs have, with all those of each graph. */
  match(partners) {
    const sides = { predicted: signatures(this.predicted, partners), true: signatures(this.true) };
    const common = (part) => {
      const ofTruth = new Set(sides.true[part]);
      return new Set(sides.predicted[part].filter((signature) => ofTruth.has(signature)));
    };
    return { ...sides, edges: common("edges"), relations: common("relations") };
  }

  /** Counts the regions, edges and relations that both graphs have. */
  hits(partners) {
    const { edges, relations } = this.match(partners);
    return [partners.size / 2, edges.size, relations.size];
  }

  /** Returns what one side has and the other lacks: the positions of such regions and relations, and such edges. */
  errorsOf(side) {
    const match = this.match(this.partners);
    const lacking = (part) => this[side][part].filter((_, n) => !match[part].has(match[side][part][n]));
    const unpaired = this[side].regions.filter((region) => !this.partners.has(region));
    return { vertices: new Set([...unpaired, ...lacking("relations")].map(({ id }) => id)), edges: lacking("edges") };
  }
}

/**
 * Writes each edge and relation as text, such as "image>3" and "3,5". With `partners`, a region goes by its partner's
 * position, so that what is right in a prediction reads as it does in the true graph.
 */
function signatures({ byPosition, edges, relations }, partners) {
  const name = (id) => {
    if (!byPosition.has(id)) return "image";
    return partners ? (partners.get(byPosition.get(id))?.id ?? "unpaired") : id;
  };
  return {
    edges: edges.map(({ source, target }) => `${name(source)}>${name(target)}`),
    relations: relations.map(({ members }) => members.map(name).sort().join()),
  };
}

const mayPair = (a, b) => a.kind === b.kind && a.box && b.box && iou(a.box, b.box) >= LEAST_IOU;

/** Returns a copy of `partners` with these pairs. The two regions that each leaves alone pair up, if they may. */
function withPairs(partners, pairs) {
  const changed = new Map(partners);
  for (const [a, b] of pairs) {
    const [formerOfA, formerOfB] = [changed.get(a), changed.get(b)];
    changed.delete(formerOfA);
    changed.delete(formerOfB);
    if (formerOfA && formerOfB && mayPair(formerOfA, formerOfB)) {
      changed.set(formerOfA, formerOfB).set(formerOfB, formerOfA);
    }
    changed.set(a, b).set(b, a);
  }
  return changed;
}
