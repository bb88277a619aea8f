// The overview, system, communication and comparison pages.

const RATIO_OPTIONS = { hint: "|update| / |parameter|", log: true, healthy: [1e-4, 1e-2] };
const FORMATS = ["indices", "bitmap", "dense"];

const totalParameters = (view) => sum(Object.values(view.info.shapes.parameters ?? {}).map(sizeOf)) || null;
const evaluationNames = (view) =>
  Object.keys(view.evaluations).filter((name) => !["step", "epoch", "loss"].includes(name) && !(name in view.sharing));

const bytesSent = ({ sharing }) => sharing.mean_bytes_sent ?? sharing.bytes_sent;

const lossSeries = ({ loss }, name, color) =>
  ({ name, color, x: loss.step, y: loss.mean, ...(loss.merged > 1 && { low: loss.low, high: loss.high }) });

const evaluationSeries = (view, figure, name, color) =>
  ({ name, ...view.evaluations[figure], markers: true, color });

const latestEvaluation = (view, figure) =>
  view.evaluations[figure] && (number(view.evaluations[figure].y.at(-1)) ?? "not finite");

function findingList(findings) {
  const item = ({ kind, layer, message }) => html(
    "li",
    { class: kind === "non_finite" ? "grave" : "" },
    html("b", {}, spaced(kind)),
    layer != null && html("a", { href: linkTo({ page: "model", layer }) }, layer),
    html("span", {}, message),
  );
  return findings.length > 0 && html("ul", { class: "findings" }, findings.map(item));
}

function overviewPage(view) {
  const { steps, performance, evaluations } = view;
  const weights = view.layers.flatMap((layer) => layer.weights);
  const outputs = view.layers.flatMap((layer) => layer.paths.activations);
  const losses = [
    lossSeries(view, "training", colour(0)),
    evaluationSeries(view, "val_loss", "validation", colour(1)),
  ];
  const merged = view.loss.merged > 1 && `mean and range of every ${view.loss.merged} reports`;
  const deviation = { hint: "standard deviation", log: true };
  return [
    tiles([
      ["step", whole(last(steps))],
      ["epoch", whole(last(evaluations.epoch?.y))],
      ["loss", view.lastLoss],
      ...evaluationNames(view).slice(0, 2).map((name) => [name, latestEvaluation(view, name)]),
      ["examples / s", whole(last(performance.examples_per_second))],
      ["time", duration(last(performance.total_seconds))],
      ["parameters", whole(totalParameters(view))],
      ["findings", steps.length || view.findings.length ? String(view.findings.length || "none") : null],
    ]),
    findingList(view.findings),
    !steps.length && note(`No report yet: there is one every ${view.info.config.reporting_frequency ?? "few"} steps.`),
    grid(
      lineChart("Loss", losses, { hint: merged }),
      validationChart([[view, null, colour(1)]]),
      lineChart("Update ratios", seriesOf(view.ratios, steps, weights), RATIO_OPTIONS),
      throughputChart([[view, "Throughput"]]),
      lineChart("Activations", seriesOf(view.spread.activations, steps, outputs), { ...deviation, healthy: [0.5, 2] }),
      lineChart("Gradients", seriesOf(view.spread.gradients, steps, weights), deviation),
      lineChart("Updates", seriesOf(view.spread.updates, steps, weights), deviation),
      lineChart("Learning rate", seriesOf(view.rates, steps), FROM_ZERO),
      Object.entries(view.scalars).map(([name, values]) => oneLine(`scalar: ${name}`, steps, values)),
    ),
  ];
}

let pickedFigure = null;

// The figures differ in scale, so one is shown at a time.
function validationChart(runs) {
  const figures = [...new Set(runs.flatMap(([view]) => evaluationNames(view)))];
  const figure = figures.includes(pickedFigure) ? pickedFigure : (figures.find((name) => name !== "val_loss") ?? figures[0]);
  const pick = ({ target }) => {
    pickedFigure = target.value;
    render();
  };
  const options = figures.map((name) => html("option", { value: name, selected: name === figure }, name));
  const picker = html("select", { "aria-label": "Figure", onchange: pick }, options);
  const series = runs.map(([view, name, color]) => evaluationSeries(view, figure, name ?? "Validation", color));
  return lineChart("Validation", series, { picker });
}

// In examples if every run counts them, and otherwise in batches.
function throughputChart(runs) {
  const unit = runs.every(([view]) => view.performance.examples_per_second) ? "examples" : "batches";
  const series = runs.map(([view, name, color = colour(0)]) =>
    ({ name, color, x: view.steps, y: view.performance[`${unit}_per_second`] }));
  return lineChart("Throughput", series, { ...AS_COUNT, hint: `${unit} per second` });
}

function systemPage(view) {
  const { steps, memory, collection, performance, info: { hardware, software, model, config } } = view;
  const inMilliseconds = (values) => values?.map((value) => (value == null ? null : value * 1000));
  const devices = Object.entries(view.devices);
  const kinds = Map.groupBy(hardware.devices ?? [], ({ kind }) => kind);
  const switchedOff = Object.keys(config).filter((name) => config[name] === false);
  return [
    grid(
      oneLine("Process memory", steps, memory.process_bytes, { ...IN_BYTES, hint: "resident" }),
      oneLine("Available memory", steps, memory.available_bytes, { ...IN_BYTES, hint: "of the machine" }),
      devices.map(([name, figures]) => lineChart(`Memory of ${name}`, seriesOf(figures, steps), IN_BYTES)),
      oneLine("Steps per second", steps, performance.batches_per_second, FROM_ZERO),
      oneLine("Garbage collections", steps, collection.collections, { ...FROM_ZERO, hint: "since the report before" }),
      oneLine("Garbage collection time", steps, inMilliseconds(collection.seconds), { ...FROM_ZERO, hint: "ms since the report before" }),
      oneLine("Reporting time", steps, inMilliseconds(performance.collection_seconds), { ...FROM_ZERO, hint: "ms on the host, per report" }),
    ),
    grid(
      card("Hardware", null, facts([
        ["CPUs", hardware.cpus],
        ["memory", bytes(hardware.memory_bytes)],
        ["processes", hardware.processes],
        ...[...kinds].map(([kind, { length }]) => ["devices", `${length} × ${kind}`]),
        ["device memory", !devices.length && memory.process_bytes ? "not reported by these devices" : null],
      ])),
      card("Software", null, facts(Object.entries(software))),
      card("Run", null, facts([
        ["model", model.name],
        ["strategy", model.strategy],
        ["started", view.info.started ? new Date(view.info.started * 1000).toLocaleString() : null],
        ["examples", whole(last(performance.total_examples))],
        ["reports", whole(view.reportCount)],
        ["steps per report", config.reporting_frequency],
        ["switched off", switchedOff.map(spaced).join(", ")],
      ])),
    ),
  ];
}

function communicationPage(view) {
  const { steps, sharing } = view;
  if (!Object.keys(sharing).length) {
    return note("This run has recorded no communication. A run with a strategy from jaxdl.parallel does.");
  }
  const { bytes_sent, mean_bytes_sent, threshold, density, format, residual_norm: residual, ...others } = sharing;
  const sent = bytesSent(view);
  const trained = Object.keys(view.spread.updates);
  const dense = 4 * sum(trained.map((path) => sizeOf(view.info.shapes.parameters?.[path] ?? [0])));
  const mean = sent && sum(sent) / sent.length;
  const messages = [
    { name: "sent", x: steps, y: sent },
    { name: "dense float32", x: steps, y: dense ? steps.map(() => dense) : null, dash: "dot" },
  ];
  return [
    tiles([
      ["strategy", view.info.model.strategy],
      ["mean message", bytes(mean)],
      ["smaller than dense by", dense && mean ? `${number(Number((dense / mean).toPrecision(3)))}×` : null],
      ["format", FORMATS[last(format)]],
    ]),
    findingList(view.findings.filter(({ kind }) => kind === "growing_residual")),
    grid(
      lineChart("Message size", messages, { ...IN_BYTES, hint: "bytes per device and step", log: Boolean(threshold) }),
      oneLine("Threshold", steps, threshold, { log: true }),
      oneLine("Density", steps, density, { ...AS_SHARE, hint: "share of the entries that are sent" }),
      oneLine("Residual", steps, residual, { ...FROM_ZERO, hint: "norm of what is still unsent" }),
      oneLine("Format", steps, format, { yaxis: { tickvals: [0, 1, 2], ticktext: FORMATS, range: [-0.3, 2.3] } }),
      Object.entries(others).filter(([, values]) => values.some(Boolean)).map(([name, values]) => oneLine(spaced(name), steps, values)),
    ),
  ];
}

const comparedRuns = new Map();

async function comparePage(_, entries) {
  const readable = entries.filter(({ error }) => !error);
  const newest = readable.toSorted((a, b) => b.updated - a.updated).slice(0, PALETTE.length);
  const chosen = readable.filter((entry) => comparedRuns.get(entry.name) ?? newest.includes(entry));
  const views = await Promise.all(chosen.map(source.run));
  const runs = views.map((view, n) => [view, chosen[n].name, colour(readable.indexOf(chosen[n]))]);
  const figures = [...new Set(views.flatMap(evaluationNames))];
  const row = (entry) => {
    const [view, , color] = runs[chosen.indexOf(entry)] ?? [];
    const choose = ({ target }) => {
      comparedRuns.set(entry.name, target.checked);
      render();
    };
    const box = html("input", { type: "checkbox", checked: Boolean(view), onchange: choose, "aria-label": entry.name, style: `accent-color:${color}` });
    return [
      [box, html("a", { href: linkTo({ page: "overview", run: entry.name, layer: null }) }, entry.name)],
      statusBadge(entry),
      whole(entry.step),
      view?.lastLoss,
      ...figures.slice(0, 2).map((name) => view && latestEvaluation(view, name)),
      duration(last(view?.performance.total_seconds)),
      view && ([...new Set(view.findings.map(({ kind }) => spaced(kind)))].join(", ") || "none"),
    ];
  };
  const header = ["run", "status", "step", "loss", ...figures.slice(0, 2), "time", "findings"];
  const each = (values) => runs.map(([view, name, color]) => ({ name, color, x: view.steps, y: values(view) }));
  return [
    card("Runs", null, table(header, readable.map(row))),
    grid(
      lineChart("Loss", runs.map((run) => lossSeries(...run))),
      validationChart(runs),
      lineChart("Update ratio", each(medianRatios), { ...RATIO_OPTIONS, hint: "median of the weights" }),
      throughputChart(runs),
      lineChart("Learning rate", each((view) => Object.values(view.rates)[0]), { hint: "first group" }),
      lineChart("Message size", each(bytesSent), { ...IN_BYTES, hint: "bytes per device", log: true }),
    ),
  ];
}

function medianRatios(view) {
  const columns = view.layers.flatMap((layer) => layer.weights).map((path) => view.ratios[path]).filter(Boolean);
  return view.steps.map((_, n) => {
    const values = columns.map((column) => column[n]).filter((value) => value != null).sort((a, b) => a - b);
    return values[values.length >> 1];
  });
}
