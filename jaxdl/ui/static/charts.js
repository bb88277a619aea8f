// Charts. A page is rebuilt at each update, but its charts are kept by key, with their zoom.

const PALETTE = ["#3b6fd4", "#e8833a", "#2a9d78", "#d1495b", "#8b62c9", "#b59a1d", "#2ba6c4", "#c964a8"];
const colour = (n) => PALETTE[n % PALETTE.length];
const cssColour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();

// From the first layer to the last, so that a chart with many needs no legend to be read.
const depthColour = (n, count) =>
  count <= PALETTE.length ? colour(n) : `hsl(${Math.round(250 - (240 * n) / (count - 1))},62%,52%)`;

// Plotly reads tags and entities in its labels.
const asLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const plotlyLoaded = new Promise((loaded) => addEventListener("load", loaded));
const plots = new Map();
const logScales = new Map();
let wantedPlots = new Map();

function plot(key, traces, layout) {
  if (!plots.has(key)) plots.set(key, html("div", { class: "plot" }));
  wantedPlots.set(key, { traces, layout });
  return plots.get(key);
}

// Draws the charts that the page now holds. It yields between them, so the first ones show at once.
async function drawPlots() {
  const wanted = wantedPlots;
  wantedPlots = new Map();
  await plotlyLoaded;
  for (const [key, element] of plots) {
    if (!wanted.has(key)) {
      Plotly.purge(element);
      plots.delete(key);
    }
  }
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
  const sizes = new Map([...plots].map(([key, { clientWidth, clientHeight }]) =>
    [key, { width: clientWidth, height: clientHeight }]));
  for (const [key, { traces, layout }] of wanted) {
    const xaxis = { ...axis, exponentformat: "SI", ...layout.xaxis };
    const yaxis = { ...axis, ...layout.yaxis };
    const full = { ...look, ...sizes.get(key), ...layout, xaxis, yaxis };
    await Plotly.react(plots.get(key), traces, full, { displayModeBar: false, showTips: false });
    await new Promise((resume) => setTimeout(resume));
  }
}

// A series is {name, x, y}, with a colour, a dash, markers or a band (low, high) if it likes.
function tracesOf({ name, x, y, color, dash, markers, low, high }) {
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const band = low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${color}30` }] : [];
  const hasMarkers = (markers && x.length < 60) || x.length < 3;
  const line = {
    x, y,
    name: asLabel(name),
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color, dash, width: 1.6 },
    marker: { size: 5 },
    hovertemplate: "%{y:.4g}",
  };
  return [...band, line];
}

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
  const decades = logs.reduce((a, b) => Math.max(a, b), -Infinity) - logs.reduce((a, b) => Math.min(a, b), Infinity);
  const dtick = decades > 2.2 ? Math.ceil(decades / 6) : decades > 0.7 ? "D2" : undefined;
  return { type: "log", dtick, minorloglabels: "complete" };
}

// A card with lines over the steps; nothing if there is no value to draw.
function lineChart(title, allSeries, { hint, log = false, healthy, yaxis = {}, picker } = {}) {
  const series = allSeries
    .filter((each) => each.y?.some((value) => value != null))
    .map((each, n, { length }) => ({ color: depthColour(n, length), ...each }));
  if (!series.length) return null;
  const key = `${place.page} ${title}`;
  const isLog = logScales.get(key) ?? log;
  const shown = series.filter(({ name }) => !hiddenSeries.has(`${key}\n${name}`));
  const shapes = healthy ? [{
    type: "rect", xref: "paper", x0: 0, x1: 1, y0: healthy[0], y1: healthy[1],
    fillcolor: "#2a9d781c", line: { width: 0 }, layer: "below",
  }] : [];
  const layout = {
    shapes,
    hovermode: shown.length > 12 ? "closest" : "x unified",
    uirevision: JSON.stringify([place, isLog, picker?.value]),
    yaxis: isLog ? logAxis([...shown.flatMap(({ y }) => y), ...(healthy ?? [])]) : { type: "linear", ...yaxis },
  };
  const switchScale = () => {
    logScales.set(key, !isLog);
    render();
  };
  const scale = html("button", { class: "scale", "aria-pressed": String(isLog), onclick: switchScale }, "log");
  const drawn = plot(key, shown.flatMap(tracesOf), layout);
  return card(title, picker ?? hint, scale, drawn, (series.length > 1 || series[0].name !== title) && legend(key, series));
}

const seriesOf = (columns, x, names = Object.keys(columns)) =>
  names.map((name) => ({ name, x, y: columns[name] }));

const oneLine = (title, x, y, options) => lineChart(title, [{ name: title, x, y }], options);

const IN_BYTES = { yaxis: { tickformat: "~s", ticksuffix: "B", rangemode: "tozero" } };
const AS_COUNT = { yaxis: { exponentformat: "SI", rangemode: "tozero" } };
const FROM_ZERO = { yaxis: { rangemode: "tozero" } };
const AS_SHARE = { yaxis: { tickformat: "~%", rangemode: "tozero" } };

// The histograms over time as a heat map, and beside it the latest as bars.
function histogramChart(title, hint, { steps, edges, shares, latest }, color) {
  const heat = {
    type: "heatmap", x: steps, y: edges,
    z: shares.map((row) => row.map(Math.sqrt)), // lets the tails show
    customdata: shares,
    zmin: 0, showscale: false,
    colorscale: [[0, cssColour("--card")], [1, color]],
    hovertemplate: "step %{x}<br>near %{y:.3g}: %{customdata:.1%}<extra></extra>",
  };
  const width = latest.edges[1] - latest.edges[0];
  const bars = {
    type: "bar", orientation: "h", xaxis: "x2", width, marker: { color },
    x: latest.counts,
    y: latest.counts.map((_, n) => latest.edges[n] + width / 2),
    hovertemplate: "latest, near %{y:.3g}: %{x}<extra></extra>",
  };
  const layout = {
    uirevision: JSON.stringify(place),
    xaxis: { domain: [0, 0.84], showgrid: false },
    xaxis2: { domain: [0.855, 1], visible: false },
    yaxis: { showgrid: false },
  };
  return card(title, hint, plot(`histogram ${title}`, [heat, bars], layout));
}
