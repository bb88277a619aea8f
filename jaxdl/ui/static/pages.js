// The overview, system and communication pages.

const RATIO_OPTIONS = { hint: "|update| / |parameter|", log: true, healthy: [1e-4, 1e-2] };
const FAINT = "#98a2b5"; // for single batches, beside their means
const FORMATS = ["indices", "bitmap", "dense"];

const totalParameters = (view) => sum(Object.values(view.info.shapes.parameters ?? {}).map(sizeOf)) || null;
// Of a whole network on some data, and not one output's or the metric log_loss.
const isLoss = (figure) => /^([^/]*_)?(?<!log_)loss$/.test(figure);

const lossSeries = ({ loss }, name, color) =>
  ({ name, color, x: loss.step, y: loss.mean, ...(loss.merged > 1 && { low: loss.low, high: loss.high }) });

const evaluationSeries = (view, figure, name, color) =>
  ({ name, ...view.evaluations[figure], markers: true, color });

// A figure of fit's history that is a mean over the training steps since the entry before.
const trainingMeans = (view, figure, name) =>
  (view.heldOut.includes(figure) ? {} : { name, ...view.evaluations[figure], color: colour(0), markers: true });

const microbatchCaption = ({ info }) =>
  info.settings.microbatches > 1 && `Of the first of ${info.settings.microbatches} micro-batches.`;

const averageCaption = ({ info }) => info.settings.ema != null && "Validation uses the averaged weights.";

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
  const { steps, evaluations, brokeAt } = view;
  const weights = view.layers.flatMap((layer) => layer.weights);
  const outputs = view.layers.flatMap((layer) => layer.paths.activations);
  const deviation = { hint: "standard deviation", log: true, brokeAt };
  const ofOutputs = { ...deviation, healthy: [0.5, 2], caption: microbatchCaption(view) };
  const hasRates = Object.keys(view.rates).length > 0;
  return [
    overviewTiles(view),
    findingList(view.findings),
    progressNote(view, shownEntry()),
    grid(
      lossChart(view),
      validationChart(view),
      lineChart("Update ratios", seriesOf(view.ratios, steps, weights), { ...RATIO_OPTIONS, brokeAt }),
      throughputChart([[view, "Throughput"]]),
      lineChart("Activations", seriesOf(view.spread.activations, steps, outputs), ofOutputs),
      lineChart("Gradients", seriesOf(view.spread.gradients, steps, weights), deviation),
      lineChart("Updates", seriesOf(view.spread.updates, steps, weights), deviation),
      lineChart("Learning rate", seriesOf(view.rates, steps), FROM_ZERO),
      !hasRates && oneLine("Learning rate's factor", evaluations.rate_scale?.x, evaluations.rate_scale?.y, { log: true }),
      Object.keys(view.scalars).map((name) => scalarChart(view, name)),
    ),
  ];
}

function progressNote(view, { status, reason }) {
  if (reason) return note(`Stopped early: ${reason}`);
  if (view.loss.step) return null;
  if (status !== "running") return note("This run ended with no step recorded.");
  return note(`No report yet: there is one every ${view.info.config.reporting_frequency ?? "few"} steps.`);
}

function overviewTiles(view) {
  const { evaluations, totals, lastLoss, findings } = view;
  const latest = (name) => {
    const { x, y } = evaluations[name];
    return [name, number(y.at(-1)) ?? "not finite", x.at(-1) !== view.lastStep && `after step ${whole(x.at(-1))}`];
  };
  const epochs = view.info.settings.epochs;
  return tiles([
    ["step", whole(view.lastStep)],
    ["epoch", whole(last(evaluations.epoch?.y)), epochs && `of ${whole(epochs)}`],
    ["loss", lastLoss?.text, lastLoss?.of],
    ...unique([view.leading.find(isLoss), shownFigure(view.heldOut, view.leading)]).filter(Boolean).map(latest),
    ["examples", whole(totals.total_examples)],
    ["examples / s", whole(last(view.performance.examples_per_second))],
    ["time", duration(totals.total_seconds)],
    ["parameters", whole(totalParameters(view))],
    ["findings", view.steps.length || findings.length ? String(findings.length || "none") : null],
  ]);
}

function lossChart(view) {
  const means = trainingMeans(view, "loss", view.meanName);
  const evaluated = view.heldOut.filter(isLoss).map((figure, n) =>
    evaluationSeries(view, figure, figure === "val_loss" ? "validation" : figure, colour(n + 1)));
  const series = [lossSeries(view, "training batch", means.y ? FAINT : colour(0)), means, ...evaluated];
  return lineChart("Loss", series, {
    hint: view.loss.merged > 1 && `mean and range of up to ${view.loss.merged} reports`,
    brokeAt: view.brokeAt,
    caption: view.brokeAt != null && `The dotted line is step ${whole(view.brokeAt)}, the first with a NaN or an infinity.`,
  });
}

// A figure of each step, such as one of train_metrics, with its means from the history.
function scalarChart(view, name) {
  const title = `scalar: ${name}`;
  const means = trainingMeans(view, name, view.meanName);
  const own = { name: means.y ? "training batch" : title, x: view.steps, y: view.scalars[name], color: means.y ? FAINT : colour(0) };
  return lineChart(title, [own, means], name === "skipped" ? AS_SHARE : {});
}

// The figures differ in scale, so one is shown at a time. Losses have a chart of their own.
const shownFigure = (figures, leading) =>
  (figures.includes(place.figure) ? place.figure : (leading.find((name) => !name.endsWith("loss")) ?? leading.at(-1)));

function figurePicker(figures, shown) {
  const options = figures.map((name) => html("option", { value: name, selected: name === shown }, name));
  return html("select", { "aria-label": "Figure", onchange: ({ target }) => goTo({ figure: target.value }) }, options);
}

function validationChart(view) {
  const figure = shownFigure(view.heldOut, view.leading);
  if (!figure) return null;
  const trained = trainingMeans(view, figure.slice(figure.indexOf("_") + 1), `training, ${view.meanName}`);
  const series = [trained, evaluationSeries(view, figure, trained.y ? figure : "Validation", colour(1))];
  return lineChart("Validation", series, { picker: figurePicker(view.heldOut, figure), caption: averageCaption(view) });
}

// In examples if every run counts them, and otherwise in batches.
function throughputChart(runs) {
  const unit = runs.every(([{ performance }]) => performance.examples_per_second || !performance.batches_per_second) ? "examples" : "batches";
  const series = runs.map(([view, name, color = colour(0)]) =>
    ({ name, color, x: view.steps, y: view.performance[`${unit}_per_second`] }));
  return lineChart("Throughput", series, { ...AS_COUNT, hint: `${unit} per second` });
}

function systemPage(view) {
  const { steps, memory, collection, performance, settings, info: { hardware, software, model, config } } = view;
  const inMilliseconds = (values) => values?.map((value) => (value == null ? null : value * 1000));
  const devices = Object.entries(view.devices);
  const kinds = Map.groupBy(hardware.devices ?? [], ({ kind }) => kind);
  const switchedOff = Object.keys(config).filter((name) => config[name] === false);
  return [
    grid(
      oneLine("Process memory", steps, memory.process_bytes, { ...IN_BYTES, hint: "resident" }),
      oneLine("Available memory", steps, memory.available_bytes, { ...IN_BYTES, hint: "of the machine" }),
      devices.map(([name, figures]) => lineChart(`Memory of ${name}`, deviceSeries(figures, steps), IN_BYTES)),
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
        ["the charts show", hardware.processes > 1 ? "the first process and its devices" : null],
      ])),
      card("Software", null, facts(Object.entries(software))),
      card("Run", null, facts([
        ["model", model.name],
        ["strategy", model.strategy],
        ["started", view.info.started ? new Date(view.info.started * 1000).toLocaleString() : null],
        ["examples", whole(view.totals.total_examples)],
        ["reports", whole(view.reportCount)],
        ["steps per report", config.reporting_frequency],
        ["switched off", switchedOff.map(spaced).join(", ")],
      ])),
      Object.keys(settings).length > 0 && card("Settings", null, facts(Object.entries(settings))),
    ),
  ];
}

const DEVICE_FIGURES = { bytes_in_use: "in use", peak_bytes_in_use: "peak", bytes_limit: "limit" };

const deviceSeries = (figures, x) =>
  Object.entries(DEVICE_FIGURES).map(([key, name]) => ({ name, x, y: figures[key], dash: name === "limit" ? "dot" : undefined }));

function communicationPage(view) {
  const { steps, sharing } = view;
  if (!Object.keys(sharing).length) {
    return note("This run has recorded no communication. A run with a strategy from jaxdl.parallel does.");
  }
  const { bytes_sent, mean_bytes_sent, threshold, density, format, residual_norm: residual, ...others } = sharing;
  const { sent: { x, y, mean }, denseBytes: dense } = view;
  const messages = [{ name: "sent", x, y }, { name: "dense float32", x, y: dense ? x.map(() => dense) : null, dash: "dot" }];
  // Between exchanges there is no message to describe.
  const ofMessages = (title, y, options) => lineChart(title, [{ name: title, x: steps, y, joined: true }], options);
  return [
    tiles([
      ["strategy", view.info.model.strategy],
      ["mean message", bytes(mean), "per device and step"],
      ["smaller than dense by", dense && mean ? `${number(Number((dense / mean).toPrecision(3)))}×` : null],
      ["format", FORMATS[last(format)]],
    ]),
    findingList(view.findings.filter(({ kind }) => kind === "growing_residual")),
    grid(
      lineChart("Message size", messages, { ...IN_BYTES, hint: "bytes per device and step", log: Boolean(threshold) }),
      ofMessages("Threshold", threshold, { log: true }),
      ofMessages("Density", density, { ...AS_SHARE, hint: "share of the entries that are sent" }),
      oneLine("Residual", steps, residual, { ...FROM_ZERO, hint: "norm of what is still unsent" }),
      ofMessages("Format", format, { yaxis: { tickvals: [0, 1, 2], ticktext: FORMATS, range: [-0.3, 2.3] } }),
      Object.entries(others).filter(([, values]) => values.some(Boolean)).map(([name, values]) => oneLine(spaced(name), steps, values)),
    ),
  ];
}
