// Where things go: tokens across, and layers up.

const MOST_IDLE_TOKENS = 16;

// An item has a `position` and a `level`, with 0 for the row of tokens. Those that share both stand side by side.
// Returns each item's place, and the places of the tokens that have no item in their own row.
function placeByToken(items, tokens, {slot, rowHeight}) {
  const cells = Map.groupBy(items, item => `${item.position} ${item.level}`), used = new Set(items.map(item => item.position));
  const widest = tokens.map(() => 0);
  for (const cell of cells.values()) widest[cell[0].position] = Math.max(widest[cell[0].position], cell.length);
  const showsAll = tokens.length - used.size <= MOST_IDLE_TOKENS;
  const centres = [], captions = [];
  let left = 0;
  tokens.forEach((token, position) => {
    const isShown = used.has(position) || (showsAll && position > 0);
    if (!isShown && (showsAll || !(position === 0 || used.has(position - 1)))) return;
    const text = isShown ? visible(token).trim() : "…";
    const width = Math.max(widest[position] * slot, 8 * text.length + 12);
    centres[position] = left + width / 2;
    left += width;
    captions.push({text, position, x: centres[position], isTaken: cells.has(`${position} 0`)});
  });
  const places = new Map();
  for (const cell of cells.values()) {
    cell.forEach((item, at) => places.set(item, {x: centres[item.position] + (at - (cell.length - 1) / 2) * slot, y: -item.level * rowHeight}));
  }
  return {places, captions, width: left};
}

// Boxes of one position get rows of their own, in the order of their layers, while there are rows to spare.
function levelsOfBoxes(boxes, rows = 4) {
  const inner = boxes.filter(box => box.kind === "feature" || box.kind === "error").sort((a, b) => a.layer - b.layer);
  const columns = [...Map.groupBy(inner, box => box.position).values()];
  const height = Math.min(Math.max(0, ...columns.map(column => column.length)), rows);
  const levels = new Map(boxes.map(box => [box, box.kind === "logit" ? height + 1 : 0]));
  for (const column of columns) column.forEach((box, at) => levels.set(box, 1 + Math.floor(at * Math.min(height / column.length, 1))));
  return levels;
}
