// Places the names on a picture. All sizes are in pixels of the picture as it is shown.

const SMALL_AREA = 72 * 72; // no name may touch a box that is smaller than this,
const SMALL_SIDE = 28; // or thinner than this,
const MOST_COVERED = 0.2; // and all names together may cover this share of any other box
const MOST_LABELS = 120;
const LABELLED_SHARE = 0.075; // of the picture, beyond which names wait until they are pointed at

const isSmall = (box) => area(box) < SMALL_AREA || Math.min(box[2] - box[0], box[3] - box[1]) < SMALL_SIDE;

/** Returns as many labels as leave the picture clear, from the top of the tree down. */
function fewEnough(labels, bounds) {
  let room = LABELLED_SHARE * area(bounds);
  return [...labels].sort((a, b) => a.depth - b.depth).filter(({ width, height }) => (room -= width * height) >= 0);
}

/**
 * Finds a place for each label that can have one, as a map from the label to its rectangle. A label is
 * {box, width, height}, `boxes` are all those on the picture, and `taken` are the places of labels that stay.
 */
function placeLabels(labels, boxes, bounds, taken = []) {
  const obstacles = boxes.map((box) => ({ box: withRing(box), spare: isSmall(box) ? 0 : MOST_COVERED * area(box) }));
  const places = new Map();
  const others = [...taken];
  const isFree = (place) =>
    others.every((other) => shared(grown(place, 1), other) === 0) &&
    obstacles.every(({ box, spare }) => shared(place, box) <= spare + 0.01);

  // The smallest go first, since they have the fewest places.
  for (const label of [...labels].sort((a, b) => area(a.box) - area(b.box)).slice(0, MOST_LABELS)) {
    const place = candidates(label, bounds).find(isFree);
    if (!place) continue;
    places.set(label, place);
    others.push(place);
    for (const obstacle of obstacles) obstacle.spare = Math.max(0, obstacle.spare - shared(place, obstacle.box));
  }
  return places;
}

/** Lists a label's places, best first: on the box's corners, then beside it, then ever further away. */
function candidates({ box, width, height }, bounds) {
  const [left, top, right, bottom] = withRing(box);
  const middle = [(left + right - width) / 2, (top + bottom - height) / 2];
  const corners = [];
  for (const x of [left, right - width, middle[0]]) {
    for (const y of [top - height, top, bottom, bottom - height]) corners.push([x, y]);
  }
  for (const gap of [0, 12, 26, 44, 70, 110]) {
    const xs = [middle[0], right + gap, left - width - gap];
    const ys = [middle[1], top - height - gap, bottom + gap];
    corners.push(...ys.flatMap((y) => xs.map((x) => [x, y])).slice(1));
  }
  return corners.map(([x, y]) => {
    x = clamp(x, bounds[0], bounds[2] - width);
    y = clamp(y, bounds[1], bounds[3] - height);
    return [x, y, x + width, y + height];
  });
}

/** Returns the two ends of the shortest line from a label to its box. They coincide where the two touch. */
function leader(place, box) {
  const nearest = ([left, top, right, bottom], [x, y]) => [clamp(x, left, right), clamp(y, top, bottom)];
  const end = nearest(box, [(place[0] + place[2]) / 2, (place[1] + place[3]) / 2]);
  return [nearest(place, end), end];
}
