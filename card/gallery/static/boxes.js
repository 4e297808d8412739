// Measures boxes, and finds the one that a pointer means. A box is [left, top, right, bottom], and a point is [x, y].

const TINY_SIDE = 12; // pixels: a box this small gets a ring
const RING = 9;
const OUTLINE = 3; // pixels outside a box that still point at it
const ANCHOR_STEPS = [0.5, 0.3, 0.7, 0.1, 0.9]; // of a box's sides
const MOST_RIVALS = 50; // for each box, which bounds the work for thousands of them

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const area = ([left, top, right, bottom]) => Math.max(0, right - left) * Math.max(0, bottom - top);
const shared = (a, b) => area([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
const iou = (a, b) => shared(a, b) / (area(a) + area(b) - shared(a, b));
const grown = ([left, top, right, bottom], by) => [left - by, top - by, right + by, bottom + by];
const contains = ([left, top, right, bottom], [x, y]) => left <= x && x <= right && top <= y && y <= bottom;
const isTiny = ([left, top, right, bottom]) => Math.max(right - left, bottom - top) < TINY_SIDE;
const withRing = (box) => (isTiny(box) ? grown(box, RING) : box);

/** Returns the item with the lowest cost, and the first of equals. */
function cheapest(items, cost) {
  const costs = items.map(cost);
  return items[costs.indexOf(costs.reduce((a, b) => Math.min(a, b), Infinity))];
}

/**
 * Gives each mark an `anchor`: a point of its box, clear of the labels, at which the pointer always means that mark.
 * Real graphs put up to nine names on one box, so a rule such as "the smallest wins" would leave eight out of reach.
 * The smallest box takes its middle, and each larger one the point furthest from the anchors of those it overlaps.
 */
function spreadAnchors(marks, labels) {
  const anchored = [];
  for (const mark of [...marks].sort((a, b) => area(a.box) - area(b.box))) {
    const [left, top, right, bottom] = mark.box;
    const xs = ANCHOR_STEPS.map((step) => left + step * (right - left));
    const ys = ANCHOR_STEPS.map((step) => top + step * (bottom - top));
    const rivals = anchored.filter((other) => shared(other.box, mark.box) > 0).slice(-MOST_RIVALS);
    const isCovered = (point) => labels.some((label) => contains(label, point));
    const room = (point) => (isCovered(point) ? 0 : Math.min(...rivals.map((rival) => distance(point, rival.anchor))));
    mark.anchor = cheapest(ys.flatMap((y) => xs.map((x) => [x, y])), (point) => -room(point));
    anchored.push(mark);
  }
}

/** Returns the mark under a point whose anchor is nearest. Distance counts for less in a smaller box. */
function markAt(marks, point) {
  const reach = (mark) => grown(withRing(mark.box), OUTLINE);
  const under = marks.filter((mark) => contains(reach(mark), point));
  return cheapest(under, (mark) => distance(point, mark.anchor) * Math.sqrt(area(reach(mark))));
}
