// Draws the model's graph from top to bottom, as links to its layers.

const NODE = { width: 164, height: 38, across: 14, down: 18 };

// Each layer goes one row below the lowest of those that it reads, and an input just above its
// first reader. Layers that are in no graph are stacked.
function arrange(layers) {
  const rowOf = new Map();
  for (const { name, node } of layers) {
    const above = node ? node.inputs.map((input) => rowOf.get(input) ?? -1) : [...rowOf.values()];
    rowOf.set(name, Math.max(-1, ...above) + 1);
  }
  for (const { name } of layers.filter(({ node }) => node?.inputs.length === 0)) {
    const readers = layers.filter(({ node }) => node?.inputs.includes(name));
    if (readers.length) rowOf.set(name, Math.min(...readers.map((reader) => rowOf.get(reader.name))) - 1);
  }
  const rows = [...Map.groupBy(layers, ({ name }) => rowOf.get(name)).values()];
  const pitch = NODE.width + NODE.across;
  const width = Math.max(...rows.map((row) => row.length)) * pitch + 60;
  const places = new Map();
  for (const row of rows) {
    row.forEach(({ name }, n) => places.set(name, {
      row: rowOf.get(name),
      x: width / 2 + (n - (row.length - 1) / 2) * pitch,
      y: rowOf.get(name) * (NODE.height + NODE.down) + 2,
    }));
  }
  return { places, width, height: Math.max(...[...places.values()].map(({ y }) => y)) + NODE.height + 4 };
}

function edge(from, to) {
  if (to.row - from.row > 1 && Math.abs(to.x - from.x) < NODE.width) {
    // A skip connection goes around the layers between.
    const [x0, x1] = [from.x + NODE.width / 2, to.x + NODE.width / 2];
    const [y0, y1] = [from.y + NODE.height / 2, to.y + NODE.height / 2];
    const out = Math.max(x0, x1) + Math.min(44, 14 + 8 * (to.row - from.row));
    return svg("path", { d: `M${x0},${y0} C${out},${y0} ${out},${y1} ${x1},${y1}` });
  }
  const y0 = from.y + NODE.height;
  const middle = (y0 + to.y) / 2;
  return svg("path", { d: `M${from.x},${y0} C${from.x},${middle} ${to.x},${middle} ${to.x},${to.y}` });
}

const clipped = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

function modelGraph(view, selected) {
  const { places, width, height } = arrange(view.layers);
  const edges = view.layers.flatMap(({ name, node }) =>
    (node?.inputs ?? []).filter((input) => places.has(input)).map((input) => edge(places.get(input), places.get(name))));
  const box = (layer) => {
    const { x, y } = places.get(layer.name);
    const classes = {
      node: true,
      selected: layer === selected,
      input: layer.node?.layer === "input",
      flagged: view.findings.some((finding) => finding.layer === layer.name),
    };
    const count = parameterCount(view, layer);
    const detail = [layer.node?.layer, count && whole(count), layer.node?.frozen && "frozen"];
    return svg(
      "a",
      { href: linkTo({ layer: layer.name }), class: Object.keys(classes).filter((name) => classes[name]).join(" ") },
      svg("title", {}, layer.name),
      svg("rect", { x: x - NODE.width / 2, y, width: NODE.width, height: NODE.height, rx: 7 }),
      svg("text", { x, y: y + 16 }, clipped(layer.name, 21)),
      svg("text", { x, y: y + 30, class: "detail" }, clipped(detail.filter(Boolean).join(" · "), 27)),
    );
  };
  return svg("svg", { class: "graph", width, height, viewBox: `0 0 ${width} ${height}` }, edges, view.layers.map(box));
}
