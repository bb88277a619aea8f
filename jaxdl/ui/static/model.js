// The model page: the graph, and one layer in depth.

const KIND_COLOURS = { parameters: colour(0), gradients: colour(3), updates: colour(2), activations: colour(4) };

const parameterCount = (view, layer) =>
  sum(layer.paths.parameters.map((path) => sizeOf(view.info.shapes.parameters?.[path] ?? [0])));

const shapeText = (shape) => shape && (shape.join(" × ") || "scalar");
const within = (layer, path) => (path.startsWith(`${layer.name}/`) ? path.slice(layer.name.length + 1) : path);

async function modelPage(view) {
  if (!view.layers.length) return note("This run has recorded no parameters or activations.");
  const named = (name) => view.layers.find((layer) => layer.name === name);
  const layer = named(place.layer) ?? named(view.findings[0]?.layer) ??
    view.layers.find(({ weights }) => weights.length) ?? view.layers[0];
  const arrays = await source.layer(view, layer);
  const graph = html("aside", { class: "card", id: "graph" }, modelGraph(view, layer));
  const details = html(
    "div",
    { class: "stack" },
    layerHeading(view, layer),
    findingList(view.findings.filter((finding) => finding.layer === layer.name)),
    grid(layerCharts(view, layer, arrays), histogramCharts(layer, arrays)),
    !arrays.length && note("Nothing is recorded for this layer."),
  );
  return html("div", { class: "model" }, graph, details);
}

function layerHeading(view, layer) {
  const { shapes } = view.info;
  const pairs = [
    ...layer.paths.activations.map((path) => ["output", shapeText(shapes.activations?.[path])]),
    ...layer.paths.parameters.map((path) => [within(layer, path), shapeText(shapes.parameters?.[path])]),
    ["reads", layer.node?.inputs.join(", ")],
    ["shares", layer.node?.shares],
    ["frozen", layer.node?.frozen && "yes"],
    ...Object.entries(layer.node?.options ?? {}),
  ];
  const chip = ([name, value]) => html("span", { class: "chip" }, html("span", {}, name), value);
  return card(layer.name, layer.node?.layer, html("div", { class: "chips" }, pairs.filter(([, value]) => value).map(chip)));
}

function layerCharts(view, layer, arrays) {
  const ofKind = (kind) => arrays.filter((array) => array.kind === kind);
  const figureLines = (kind, figure) =>
    ofKind(kind).map(({ path, steps, figures }) => ({ name: within(layer, path), x: steps, y: figures[figure] }));
  const spread = ofKind("activations").map(({ steps, figures: { mean, std } }, n) => {
    const away = (sign) => std && mean?.map((value, i) => (value == null ? null : value + 2 * sign * std[i]));
    return { name: n ? `mean ${n + 1}` : "mean", x: steps, y: mean, low: away(-1), high: away(1), color: colour(4 + n) };
  });
  const shares = ofKind("activations").slice(0, 1).flatMap(({ steps, figures }) =>
    ["zeros", "dead_units", "saturated"].map((name) => ({ name: spaced(name), x: steps, y: figures[name] })));
  const ratios = layer.paths.parameters.map((path) => ({ name: within(layer, path), x: view.steps, y: view.ratios[path] }));
  const nonFinite = arrays.filter(({ figures }) => figures.non_finite?.some(Boolean))
    .map(({ kind, path, steps, figures }) => ({ name: `${kind} ${within(layer, path)}`, x: steps, y: figures.non_finite }));
  return [
    lineChart("Non-finite values", nonFinite),
    lineChart("Update ratio", ratios, RATIO_OPTIONS),
    lineChart("Activations", spread, { hint: "mean ± 2 standard deviations" }),
    lineChart("Idle outputs", shares, AS_SHARE),
    lineChart("Gradients", figureLines("gradients", "mean_magnitude"), { hint: "mean magnitude", log: true }),
    lineChart("Parameters", figureLines("parameters", "mean_magnitude"), { hint: "mean magnitude" }),
    layerRateChart(view, layer),
  ];
}

function layerRateChart(view, layer) {
  if (!layer.paths.parameters.length || layer.node?.frozen) return null;
  if (!Object.keys(view.rates).length) {
    return card("Learning rate", null, note(
      "Not recorded. Wrap the optimiser in optax.inject_hyperparams, or give learning_rate= to the listener."));
  }
  const groups = [...new Set(layer.paths.parameters.map((path) => view.rateGroups[path]).filter(Boolean))];
  if (groups.length) return lineChart("Learning rate", seriesOf(view.rates, view.steps, groups), FROM_ZERO);
  const hint = "of all groups; the optimiser does not say which is this layer's";
  return lineChart("Learning rate", seriesOf(view.rates, view.steps), { ...FROM_ZERO, hint });
}

function histogramCharts(layer, arrays) {
  const rank = ({ kind, path }) => (kind === "activations" ? 1 : layer.weights.includes(path) ? 0 : 2);
  return arrays.filter(({ histograms }) => histograms).sort((a, b) => rank(a) - rank(b))
    .map(({ kind, path, sampled, histograms }) => {
      const title = path === layer.name ? kind : `${within(layer, path)}: ${kind}`;
      const hint = sampled ? "histograms of a sample of rows" : "histograms over time";
      return histogramChart(title, hint, histograms, KIND_COLOURS[kind]);
    });
}
