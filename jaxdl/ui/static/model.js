// The model page: the graph, and one layer in depth.

const KIND_COLOURS = { parameters: colour(0), gradients: colour(3), updates: colour(2), activations: colour(4) };
const MOST_LAYERS_UNFOLDED = 24;

const parameterCount = (view, layer) =>
  sum(layer.paths.parameters.map((path) => sizeOf(view.info.shapes.parameters?.[path] ?? [0])));

const shapeText = (shape) => shape && (shape.join(" × ") || "scalar");

async function modelPage(view) {
  if (!view.layers.length) return note("This run has recorded no parameters or activations.");
  const named = (name) => view.layers.find((layer) => layer.name === name);
  const layer = place.layer != null ? named(place.layer) :
    named(view.findings[0]?.layer) ?? view.layers.find(({ weights }) => weights.length) ?? view.layers[0];
  const details = layer ? await layerDetails(view, layer) : note(`This run has no layer named “${place.layer}”.`);
  return html("div", { class: "model" }, graphPanel(view, layer), html("div", { class: "stack" }, details));
}

const openBlocks = new Map();
let layerQuery = "";
let layerInView = null;
let mustScroll = false;

function graphPanel(view, selected) {
  const query = layerQuery.trim();
  const matches = view.layers.filter(({ name, node }) => hasWords(`${name} ${node?.layer ?? ""}`, query));
  const tree = blockTree(matches);
  const blocks = blocksIn(tree);
  const chosen = JSON.stringify([place.run, selected?.name, query]);
  if (chosen !== layerInView) {
    [layerInView, mustScroll] = [chosen, true];
    for (const { name, layers } of blocks) if (layers.includes(selected)) openBlocks.set(name, true);
  }
  const isOpen = ({ name }) => Boolean(query) || (openBlocks.get(name) ?? view.layers.length <= MOST_LAYERS_UNFOLDED);
  const fold = (names, isFolded) => {
    for (const name of [names].flat()) openBlocks.set(name, !isFolded);
    render();
  };
  const search = searchBox("Find a layer", layerQuery, {
    oninput: ({ target }) => {
      layerQuery = target.value;
      render();
    },
    onkeydown: ({ key }) => {
      if (key === "Enter" && matches.length) goTo({ layer: matches[0].name });
    },
  });
  const isAnyOpen = tree.children.some((item) => item.children && isOpen(item));
  const foldAll = button(isAnyOpen ? "Fold all" : "Unfold all", () => fold(blocks.map(({ name }) => name), isAnyOpen));
  const graph = matches.length ? modelGraph(view, tree, selected, { isOpen, fold, isStacked: Boolean(query) }) : note("No layer matches.");
  return html(
    "aside",
    { class: "card" },
    html("div", { class: "tools" }, search, !query && blocks.length > 0 && foldAll),
    html("div", { id: "graph" }, graph),
  );
}

// Once for each choice, so that a live update does not undo the user's own scrolling.
function scrollToChosenLayer() {
  const panel = document.getElementById("graph");
  if (!panel) layerInView = null;
  if (!panel || !mustScroll) return;
  mustScroll = false;
  const frame = panel.getBoundingClientRect();
  const box = panel.querySelector(".selected")?.getBoundingClientRect();
  if (!box) panel.scrollTo(0, 0);
  else if (box.top < frame.top || box.bottom > frame.bottom || box.left < frame.left || box.right > frame.right) {
    panel.scrollBy((box.left + box.right - frame.left - frame.right) / 2, (box.top + box.bottom - frame.top - frame.bottom) / 2);
  }
}

async function layerDetails(view, layer) {
  const arrays = await source.layer(view, layer);
  const why = layer.node?.layer === "input" ? "The network's inputs are not measured." :
    view.steps.length ? "Nothing is recorded for this layer." : "This run holds no measured step.";
  return [
    layerHeading(view, layer),
    findingList(view.findings.filter((finding) => finding.layer === layer.name)),
    grid(layerCharts(view, layer, arrays), histogramCharts(layer, arrays)),
    !arrays.length && note(why),
  ];
}

function layerHeading(view, layer) {
  const { shapes } = view.info;
  const pairs = [
    ...layer.paths.activations.map((path) => ["output", shapeText(shapes.activations?.[path])]),
    ...layer.paths.parameters.map((path) => [layer.labels[path] || "parameter", shapeText(shapes.parameters?.[path])]),
    ["reads", layer.node?.inputs.join(", ")],
    ["shares", layer.node?.shares],
    ["frozen", layer.node?.frozen && "yes"],
    ...Object.entries(layer.node?.options ?? {}),
  ];
  const chip = ([name, value]) => html("span", { class: "chip" }, html("span", {}, name), String(value));
  return card(layer.name, layer.node?.layer, html("div", { class: "chips" }, pairs.filter(([, value]) => value).map(chip)));
}

function layerCharts(view, layer, arrays) {
  const { brokeAt } = view;
  const nameOf = (path) => layer.labels[path] || layer.name;
  const ofKind = (kind) => arrays.filter((array) => array.kind === kind);
  const magnitudes = (kind) => ofKind(kind).map(({ path, steps, figures }) => ({ name: nameOf(path), x: steps, y: figures.mean_magnitude }));
  const spread = ofKind("activations").map(({ steps, figures: { mean, std } }, n) => {
    const away = (sign) => std && mean?.map((value, i) => (value == null || std[i] == null ? null : value + 2 * sign * std[i]));
    return { name: n ? `mean ${n + 1}` : "mean", x: steps, y: mean, low: away(-1), high: away(1), color: colour(4 + n) };
  });
  const shares = ofKind("activations").slice(0, 1).flatMap(({ steps, figures }) =>
    ["zeros", "dead_units", "saturated"].map((name) => ({ name: spaced(name), x: steps, y: figures[name] })));
  const ratios = layer.paths.parameters.map((path) => ({ name: nameOf(path), x: view.steps, y: view.ratios[path] }));
  const nonFinite = arrays.filter(({ figures }) => figures.non_finite?.some(Boolean))
    .map(({ kind, path, steps, figures }) => ({ name: `${kind} ${layer.labels[path]}`.trim(), x: steps, y: figures.non_finite }));
  return [
    lineChart("Non-finite values", nonFinite, { ...AS_COUNT, brokeAt }),
    lineChart("Update ratio", ratios, { ...RATIO_OPTIONS, brokeAt }),
    lineChart("Activations", spread, { hint: "mean ± 2 standard deviations", caption: microbatchCaption(view), brokeAt }),
    lineChart("Idle outputs", shares, { ...AS_SHARE, brokeAt }),
    lineChart("Gradients", magnitudes("gradients"), { hint: "mean magnitude", log: true, brokeAt }),
    lineChart("Parameters", magnitudes("parameters"), { hint: "mean magnitude", brokeAt }),
    layerRateChart(view, layer),
  ];
}

function layerRateChart(view, layer) {
  if (!layer.paths.parameters.length || layer.node?.frozen || !view.steps.length) return null;
  if (!Object.keys(view.rates).length) {
    const why = view.info.config.learning_rates === false ? "Switched off in the StatsConfig." :
      "Not recorded. Wrap the optimiser in optax.inject_hyperparams, or give learning_rate= to the listener.";
    return card("Learning rate", null, note(why));
  }
  const groups = unique(layer.paths.parameters.map((path) => view.rateGroups[path]).filter(Boolean));
  if (groups.length) return lineChart("Learning rate", seriesOf(view.rates, view.steps, groups), FROM_ZERO);
  const caption = "Of all groups; the optimiser does not say which is this layer's.";
  return lineChart("Learning rate", seriesOf(view.rates, view.steps), { ...FROM_ZERO, caption });
}

function histogramCharts(layer, arrays) {
  const rank = ({ kind, path }) => (kind === "activations" ? 1 : layer.weights.includes(path) ? 0 : 2);
  return arrays.filter(({ histograms }) => histograms).sort((a, b) => rank(a) - rank(b))
    .map(({ kind, path, sampled, histograms }) => {
      const title = layer.labels[path] ? `${layer.labels[path]}: ${kind}` : kind;
      const hint = sampled ? "histograms of a sample of rows" : "histograms over time";
      return histogramChart(title, hint, histograms, KIND_COLOURS[kind]);
    });
}
