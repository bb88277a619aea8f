// Draws the model's graph from top to bottom, as links to its layers and blocks that fold.

const NODE = { narrowest: 164, widest: 320, height: 38, across: 14, down: 18 };
const FRAME = { side: 12, top: 28, bottom: 10 };
const ROOM_FOR_SKIPS = 30;

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "600 12px system-ui, sans-serif";
const textWidth = (text) => ruler.measureText(text).width;

// Names tend to differ at their ends, so the middle goes.
function shortened(text, width) {
  let short = text;
  for (let half = text.length >> 1; half > 0 && textWidth(short) > width; half--) {
    short = `${text.slice(0, half - 1)}…${text.slice(-half)}`;
  }
  return short;
}

// An item's size and, for an open block, the rows of its children.
function measure(item, layout) {
  if (!item.children || !layout.isOpen(item)) return { item, width: layout.width, height: NODE.height };
  const rows = rowsOf(item.children, layout.isStacked).map((row) => {
    const boxes = row.map((child) => measure(child, layout));
    const width = sum(boxes.map((box) => box.width + NODE.across)) - NODE.across;
    return { boxes, width, height: highest(boxes.map((box) => box.height)) };
  });
  const width = highest(rows.map((row) => row.width)) + 2 * FRAME.side;
  const height = sum(rows.map((row) => row.height + NODE.down)) - NODE.down + FRAME.top + FRAME.bottom;
  return { item, rows, width, height };
}

// The box and all within it, each with the x of its middle and the y of its top.
function placed(box, x, y) {
  const all = [{ ...box, x, y }];
  let top = y + FRAME.top;
  for (const row of box.rows ?? []) {
    let left = x - row.width / 2;
    for (const child of row.boxes) {
      all.push(...placed(child, left + child.width / 2, top));
      left += child.width + NODE.across;
    }
    top += row.height + NODE.down;
  }
  return all;
}

function edge(from, to, boxes) {
  const between = boxes.filter(({ x, y, width }) => y > from.y && y < to.y && Math.abs(x - from.x) < width);
  if (to.y <= from.y || (between.length && Math.abs(to.x - from.x) < from.width)) {
    // A skip connection goes around the layers between.
    const [x0, x1] = [from.x + from.width / 2, to.x + to.width / 2];
    const [y0, y1] = [from.y + from.height / 2, to.y + to.height / 2];
    const out = Math.max(x0, x1) + Math.min(44, 22 + 8 * between.length);
    return svg("path", { d: `M${x0},${y0} C${out},${y0} ${out},${y1} ${x1},${y1}` });
  }
  const y0 = from.y + from.height;
  const middle = (y0 + to.y) / 2;
  return svg("path", { d: `M${from.x},${y0} C${from.x},${middle} ${to.x},${middle} ${to.x},${to.y}` });
}

// One for each pair of boxes, a folded block standing for its layers.
function edgesOf(boxes) {
  const holder = new Map(boxes.flatMap((box) => box.item.layers.map(({ name }) => [name, box])));
  return boxes.flatMap((to) => {
    const sources = to.item.layers.flatMap(({ node }) => node?.inputs ?? []).map((name) => holder.get(name));
    return unique(sources).filter((from) => from && from !== to).map((from) => edge(from, to, boxes));
  });
}

function boxElement({ item, rows, x, y, width, height }, view, selected, fold) {
  const { node } = item.layers[0];
  const classes = {
    [item.children ? "block" : "node"]: true,
    open: rows,
    selected: !rows && item.layers.includes(selected),
    input: !item.children && node?.layer === "input",
    flagged: !rows && view.findings.some((finding) => item.layers.some(({ name }) => name === finding.layer)),
  };
  const count = sum(item.layers.map((layer) => parameterCount(view, layer)));
  const kind = item.children ? counted(item.layers.length, "layer") : node?.layer;
  const detail = [kind, count && (kind ? whole(count) : counted(count, "parameter")), !item.children && node?.frozen && "frozen"].filter(Boolean).join(" · ");
  const label = `${item.children ? (rows ? "▾ " : "▸ ") : ""}${shortened(item.label, width - 26)}`;
  const left = x - width / 2;
  const content = [
    svg("title", {}, item.name),
    svg("rect", { x: left, y, width, height: rows ? FRAME.top - 6 : height, rx: 7 }),
    svg("text", { x: rows ? left + 8 : x, y: y + (rows || detail ? 16 : 23) }, label),
    !rows && svg("text", { x, y: y + 30, class: "detail" }, shortened(detail, 1.25 * (width - 12))),
  ];
  const common = { class: Object.keys(classes).filter((name) => classes[name]).join(" "), "data-key": item.name };
  if (!item.children) return svg("a", { ...common, href: linkTo({ layer: item.name }) }, content);
  const onclick = () => fold(item.name, Boolean(rows));
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    onclick();
  };
  return svg("g", { ...common, role: "button", tabindex: 0, "aria-expanded": String(Boolean(rows)), onclick, onkeydown }, content);
}

// `isStacked` is for a search's matches, which are no whole graph.
function modelGraph(view, tree, selected, { isOpen, isStacked, fold }) {
  const labels = [tree, ...blocksIn(tree)].flatMap(({ children }) => children.map(({ label }) => label));
  const width = Math.min(NODE.widest, Math.max(NODE.narrowest, Math.ceil(highest(labels.map(textWidth))) + 28));
  const root = measure(tree, { width, isStacked, isOpen: (item) => item === tree || isOpen(item) });
  const size = { width: root.width + 2 * (ROOM_FOR_SKIPS - FRAME.side), height: root.height - FRAME.top + 8 };
  const boxes = placed(root, size.width / 2, 4 - FRAME.top).slice(1);
  const frames = boxes.filter(({ rows }) => rows).map(({ x, y, width, height }) =>
    svg("rect", { class: "frame", x: x - width / 2, y, width, height, rx: 9 }));
  return svg(
    "svg",
    { class: "graph", ...size, viewBox: `0 0 ${size.width} ${size.height}` },
    frames,
    isStacked ? [] : edgesOf(boxes.filter(({ rows }) => !rows)),
    boxes.map((box) => boxElement(box, view, selected, fold)),
  );
}
