// Charts. A page is rebuilt at each update, but its charts are kept by key, with their zoom.

const PALETTE = ["#3b6fd4", "#e8833a", "#2a9d78", "#d1495b", "#8b62c9", "#b59a1d", "#2ba6c4", "#c964a8"];
// Beyond the palette, hues that are a golden angle apart never repeat.
const colour = (n) => PALETTE[n] ?? `hsl(${Math.round(n * 137.508) % 360},${[70, 45][n % 2]}%,${[42, 62, 52][n % 3]}%)`;
const cssColour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();

// From the first layer to the last, so that a chart with many needs no legend to be read.
const depthColour = (n, count) =>
  count <= PALETTE.length ? colour(n) : `hsl(${Math.round(250 - (240 * n) / (count - 1))},62%,52%)`;

// Plotly reads tags and entities in its labels.
const asLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const plotlyLoaded = new Promise((loaded) => addEventListener("load", loaded));
const logScales = new Map();
let wantedPlots = new Map();
let drawnPlots = [];

function plot(key, traces, layout) {
  wantedPlots.set(key, { traces, layout });
  return html("div", { class: "plot", "data-key": key });
}

// Draws the charts that the page now holds. It yields between them, so the first ones show at once.
async function drawPlots() {
  const wanted = wantedPlots;
  wantedPlots = new Map();
  await plotlyLoaded;
  for (const element of drawnPlots) if (!element.isConnected) Plotly.purge(element);
  drawnPlots = [...document.querySelectorAll(".plot")];
  const axis = { gridcolor: cssColour("--line"), zeroline: false, exponentformat: "e", ticklabelstandoff: 3 };
  const look = {
    margin: { l: 52, r: 10, t: 6, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 11, color: cssColour("--muted") },
    hoverlabel: { bgcolor: cssColour("--card"), font: { color: cssColour("--text") }, namelength: -1 },
    hoverdistance: -1,
    showlegend: false,
  };
  const sizes = drawnPlots.map(({ clientWidth, clientHeight }) => ({ width: clientWidth, height: clientHeight }));
  for (const [n, element] of drawnPlots.entries()) {
    const { traces, layout } = wanted.get(element.dataset.key);
    const xaxis = { ...axis, exponentformat: "SI", ...layout.xaxis };
    const yaxis = { ...axis, automargin: true, ...layout.yaxis };
    const full = { ...look, ...sizes[n], ...layout, xaxis, yaxis };
    await Plotly.react(element, traces, full, { displayModeBar: false, showTips: false });
    await new Promise((resume) => setTimeout(resume));
  }
}

// A series is {name, x, y}. It may have a color, a dash, markers, a band (low, high), run over
// its gaps (joined), or mark the step where its run broke (brokeAt).
function tracesOf({ name, x, y, color, dash, markers, low, high, joined }, isLog) {
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const band = low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: faded(color) }] : [];
  const isDrawn = (n) => y[n] != null && (!isLog || y[n] > 0);
  const hasLonePoint = y.some((_, n) => isDrawn(n) && !isDrawn(n - 1) && !isDrawn(n + 1));
  const line = {
    x,
    y: isLog ? y.map((value, n) => (isDrawn(n) ? value : null)) : y,
    name: asLabel(name),
    mode: x.length < (markers ? 60 : 5) || hasLonePoint ? "lines+markers" : "lines",
    line: { color, dash, width: 1.6 },
    marker: { size: markers ? 5 : 4 },
    connectgaps: joined,
    hovertemplate: "%{y:.8~g}",
  };
  return [...band, line];
}

const faded = (color) => (color.startsWith("#") ? `${color}30` : color.replace("hsl(", "hsla(").replace(")", ",0.19)"));

const hiddenSeries = new Set();

function legend(key, series) {
  const item = ({ name, color }) => {
    const id = `${key}\n${name}`;
    const toggle = () => {
      if (!hiddenSeries.delete(id)) hiddenSeries.add(id);
      render();
    };
    const swatch = html("i", { style: `background:${color}` });
    return html("button", { "aria-pressed": String(!hiddenSeries.has(id)), onclick: toggle }, swatch, name);
  };
  return html("div", { class: "legend" }, series.map(item));
}

// Plotly's own choice crowds a short axis with ticks: this takes 1, 2, 5 or whole decades.
function logAxis(values) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const decades = highest(logs) - lowest(logs);
  const dtick = decades > 2.2 ? Math.ceil(decades / 6) : decades > 0.7 ? "D2" : undefined;
  return { type: "log", dtick, tickformat: dtick === "D2" ? "~g" : undefined }; // or 0.05 would read 5
}

const valuesOf = (series) => series.flatMap(({ y, low, high }) => [y, low ?? [], high ?? []].flat()).filter((v) => v != null);

// If a line explodes, the values that it had before; on a linear axis they would lie flat.
function beforeExplosion(series) {
  const sizes = (each) => valuesOf([each]).map(Math.abs).filter(Boolean);
  const usual = (all) => Math.max(all[0] ?? 0, all.toSorted((a, b) => a - b)[all.length >> 2] ?? 0);
  const limit = highest(series.map(sizes).map(usual));
  const values = valuesOf(series);
  return values.some((value) => Math.abs(value) > 1000 * limit) && values.filter((value) => Math.abs(value) <= 20 * limit);
}

// The y axis, and a caption for whatever that does not show.
function scaleOf(series, { log, healthy, yaxis }, isChosen) {
  const values = valuesOf(series);
  const tame = !yaxis && beforeExplosion(series);
  const hasGoneToZero = series.length > 0 && series.every(({ y }) => last(y) === 0);
  const isLog = isChosen ?? (log ? !hasGoneToZero : Boolean(tame) && values.every((value) => value >= 0));
  if (isLog) {
    const omitted = series.filter(({ y }) => y.some((value) => value != null && value <= 0)).map(({ name }) => name);
    const whose = omitted.length > 2 ? counted(omitted.length, "line") : omitted.join(" and ");
    const caption = omitted.length > 0 && `A log axis leaves out where ${whose} ${omitted.length > 1 ? "are" : "is"} 0 or less.`;
    return { isLog, caption, axis: logAxis([...values, ...(healthy ?? [])]) };
  }
  const axis = { type: "linear", ...yaxis };
  if (log && hasGoneToZero) {
    const since = highest(series.map(({ x, y }) => x[y.findLastIndex(Boolean) + 1]));
    const when = values.some(Boolean) ? `from step ${whole(since)} on` : "throughout";
    return { isLog, axis: { rangemode: "nonnegative", ...axis }, caption: `Exactly 0 ${when}, which a log axis cannot show.` };
  }
  if (!tame || isChosen === false) return { isLog, axis };
  const margin = (highest(tame) - lowest(tame) || Math.abs(tame[0])) / 10;
  const caption = `Values up to ${number(highest(values.map(Math.abs)))} in size are off the scale.`;
  return { isLog, caption, axis: { ...axis, range: [lowest(tame) - margin, highest(tame) + margin] } };
}

const stepMark = (step, color) =>
  ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: step, x1: step, line: { color, width: 1.3, dash: "dot" } });

const caption = (...text) => text.some(Boolean) && html("p", { class: "caption" }, text.filter(Boolean).join(" "));

// A card with lines over the steps; nothing if there is no value to draw.
function lineChart(title, allSeries, options = {}) {
  const { hint, healthy, picker, brokeAt } = options;
  const series = allSeries
    .filter((each) => each.y?.some((value) => value != null))
    .map((each, n, { length }) => ({ color: depthColour(n, length), ...each }));
  if (!series.length) return null;
  const key = `${place.page} ${title}`;
  const shown = series.filter(({ name }) => !hiddenSeries.has(`${key}\n${name}`));
  const { isLog, axis, caption: unseen } = scaleOf(shown, options, logScales.get(key));
  const shapes = shown.filter((each) => each.brokeAt != null).map((each) => stepMark(each.brokeAt, each.color));
  if (brokeAt != null) shapes.push(stepMark(brokeAt, cssColour("--bad")));
  if (healthy && isLog) {
    const [y0, y1] = healthy;
    shapes.push({ type: "rect", xref: "paper", x0: 0, x1: 1, y0, y1, fillcolor: "#2a9d781c", line: { width: 0 }, layer: "below" });
  }
  const layout = {
    shapes,
    hovermode: shown.length > 12 ? "closest" : "x unified",
    uirevision: JSON.stringify([place.run, place.layer, isLog, picker?.value]),
    xaxis: stepAxis(shown.map(({ x }) => x.at(-1))),
    yaxis: axis,
  };
  const switchScale = () => {
    logScales.set(key, !isLog);
    render();
  };
  return card(
    title,
    [picker, hint].filter(Boolean).length > 1 ? [picker, " ", hint] : (picker ?? hint),
    html("button", { class: "scale", "aria-pressed": String(isLog), onclick: switchScale }, "log"),
    plot(key, shown.flatMap((each) => tracesOf(each, isLog)), layout),
    (series.length > 1 || series[0].name !== title) && legend(key, series),
    caption(options.caption, unseen),
  );
}

// There is no step 1.5.
const stepAxis = (steps) => (highest(steps) < 8 ? { dtick: 1 } : {});

const seriesOf = (columns, x, names = Object.keys(columns)) =>
  names.map((name) => ({ name, x, y: columns[name] }));

const oneLine = (title, x, y, options) => lineChart(title, [{ name: title, x, y }], options);

const IN_BYTES = { yaxis: { tickformat: "~s", ticksuffix: "B", rangemode: "tozero" } };
const AS_COUNT = { yaxis: { exponentformat: "SI", rangemode: "tozero" } };
const FROM_ZERO = { yaxis: { rangemode: "tozero" } };
const AS_SHARE = { yaxis: { tickformat: "~%", rangemode: "tozero" } };

// The histograms over time as a heat map, and beside it the latest as bars.
function histogramChart(title, hint, { steps, edges, shares, wild, latest }, color) {
  const heat = {
    type: "heatmap", x: steps, y: edges,
    z: shares.map((row) => row.map(Math.sqrt)), // lets the tails show
    customdata: shares,
    zmin: 0, showscale: false,
    colorscale: [[0, cssColour("--card")], [1, color]],
    hovertemplate: "step %{x}<br>near %{y:.3g}: %{customdata:.1%}<extra></extra>",
  };
  // Bars that do not fit the history's scale get one of their own.
  const span = edges.at(-1) - edges[0];
  const isApart = latest.low < edges[0] - span || latest.high > edges.at(-1) + span;
  const range = isApart ? [edges[0], edges.at(-1)] : [Math.min(edges[0], latest.low), Math.max(edges.at(-1), latest.high)];
  const step = (latest.high - latest.low) / latest.counts.length;
  const middles = latest.counts.map((_, n) => latest.low + (n + 0.5) * step);
  const bars = {
    type: "bar", orientation: "h", xaxis: "x2", yaxis: isApart ? "y2" : "y", marker: { color },
    width: isApart ? 1 : step || edges[1] - edges[0],
    x: latest.counts,
    y: isApart ? [...middles.keys()] : middles,
    customdata: middles,
    base: 0,
    hovertemplate: "latest, near %{customdata:.3g}: %{x}<extra></extra>",
  };
  const layout = {
    uirevision: JSON.stringify([place.run, place.layer]),
    xaxis: { domain: [0, 0.84], range: [steps[0] - 0.5, steps.at(-1) + 0.5], showgrid: false, ...stepAxis(steps) },
    xaxis2: { domain: [0.855, 1], visible: false },
    yaxis: { showgrid: false, range },
    yaxis2: { anchor: "x2", overlaying: "y", visible: false },
  };
  return card(title, hint, plot(`histogram ${title}`, [heat, bars], layout), caption(
    wild.length > 0 && `Off the scale first at step ${whole(wild[0][0])}, by up to ${number(highest(wild.map(([, peak]) => peak)))}.`,
    isApart && `The bars of step ${whole(steps.at(-1))} have a scale of their own, from ${number(latest.low)} to ${number(latest.high)}.`,
  ));
}
