// Where the data comes from, which page is shown, and when it is drawn again.

const PAGES = new Map([
  ["overview", overviewPage],
  ["model", modelPage],
  ["system", systemPage],
  ["communication", communicationPage],
  ["compare", comparePage],
]);
const POLL_MILLISECONDS = 1000;
const SILENT_AFTER_SECONDS = 120;

// A name such as "constructor" must find nothing but a user's own data.
function withoutPrototypes(value) {
  if (value && typeof value === "object") {
    if (!Array.isArray(value)) Object.setPrototypeOf(value, null);
    Object.values(value).forEach(withoutPrototypes);
  }
  return value;
}

const parse = (text) => withoutPrototypes(JSON.parse(text));

const stored = parse(document.getElementById("stored").textContent);

function storedSource() {
  return {
    runs: async () => stored.runs,
    comparison: async () => stored.comparison,
    run: async (entry) => stored.views[stored.runs.indexOf(entry)],
    layer: async (view, layer) => stored.layers[stored.views.indexOf(view)][view.layers.indexOf(layer)],
  };
}

function liveSource() {
  async function get(path, query) {
    const response = await fetch(`api/${path}?${new URLSearchParams(query)}`);
    if (!response.ok) throw Object.assign(new Error(await response.text()), { isOfTheRun: true });
    return parse(await response.text());
  }
  const known = new Map();
  async function cached(key, revision, load) {
    if (known.get(key)?.revision !== revision) known.set(key, { revision, value: await load() });
    return known.get(key).value;
  }
  return {
    runs: () => get("runs", {}),
    comparison: () => cached("comparison", shownRevisions(), () => get("comparison", {})),
    run: ({ name, revision }) =>
      cached(`run ${name}`, revision, async () => Object.assign(await get("run", { run: name }), { name, revision })),
    layer: ({ name, revision }, layer) =>
      cached("layer", JSON.stringify([name, revision, layer.name]), () => get("layer", { run: name, layer: layer.name })),
  };
}

const source = stored ? storedSource() : liveSource();
let entries = [];
let isConnected = true;

const shownEntry = () => entries.find(({ name }) => name === place.run);

// If the address names no run, it keeps to the one that is shown, or takes the latest.
function readPlace() {
  const asked = askedPlace();
  const latest = entries.toSorted((a, b) => (b.updated ?? 0) - (a.updated ?? 0))[0];
  place = { ...asked, page: PAGES.has(asked.page) ? asked.page : "overview", run: asked.run ?? (shownEntry() ?? latest)?.name };
}

function statusBadge({ status, reason, idle }) {
  const badge = (kind, text, title) => html("span", { class: `status ${kind}`, title }, text);
  if (status !== "running") return badge(status, status, reason);
  if (stored) return badge("unfinished", "unfinished", "It had not ended when this report was made.");
  return idle > SILENT_AFTER_SECONDS ? badge("silent", `no report for ${duration(idle)}`) : badge(status, status);
}

function drawHeader() {
  const entry = shownEntry();
  const choose = ({ target }) => goTo({ run: target.value, layer: null });
  const option = ({ name }) => html("option", { value: name, selected: name === place.run, "data-key": name }, name);
  const options = [!entry && html("option", { value: "", selected: true, disabled: true }, "choose a run"), entries.map(option)];
  const tab = (page) => html("a", { href: linkTo({ page }), "aria-current": String(page === place.page) }, page);
  const status = entry ?? { status: place.run == null ? "waiting" : "missing" };
  patch(document.querySelector("header"), html(
    "header",
    {},
    html("h1", {}, "jaxdl"),
    html("select", { "aria-label": "Run", onchange: choose, hidden: !entries.length }, options),
    html("nav", {}, [...PAGES.keys()].map(tab)),
    statusBadge(isConnected ? status : { status: "disconnected" }),
  ));
  document.title = entry ? `${entry.name} · jaxdl` : "jaxdl";
}

const NO_ANSWER = "The server does not answer. This page loads as soon as it does.";

async function content() {
  const entry = shownEntry();
  const isOfOneRun = place.page !== "compare";
  if (!entries.length && !isConnected) return note(NO_ANSWER);
  if (!entry && place.run != null && isOfOneRun) return note(`There is no run named “${place.run}”.`);
  if (!entries.length) return note("No runs yet. They show up here as soon as a StatsListener or a Recorder starts.");
  if (isOfOneRun && entry.error) return note(entry.error);
  try {
    return await PAGES.get(place.page)(isOfOneRun ? await source.run(entry) : null, entries);
  } catch (error) {
    drawnRevisions = ""; // so that the next poll tries again
    if (error.isOfTheRun) return note(error.message);
    if (!(await source.runs().catch(() => null))) return note(NO_ANSWER);
    console.error(error);
    return note(`This page could not be loaded: ${error.message}`);
  }
}

let drawnRevisions = null;

function shownRevisions() {
  const shown = entries.filter(({ name }) => name === place.run || place.page === "compare" || !place.run);
  return JSON.stringify(shown.map(({ name, revision }) => [name, revision]));
}

async function draw() {
  const main = document.querySelector("main");
  main.setAttribute("aria-busy", true);
  readPlace();
  drawnRevisions = isConnected ? shownRevisions() : "";
  drawHeader();
  patch(main, html("main", {}, html("div", { class: "stack", "data-key": place.page }, await content())));
  scrollToChosenLayer();
  await drawPlots();
  main.dataset.page = place.page;
  main.setAttribute("aria-busy", false);
}

// One drawing at a time; requests that come meanwhile are served by one more.
let drawing = Promise.resolve();
let isQueued = false;

function render() {
  if (!isQueued) {
    isQueued = true;
    drawing = drawing.then(() => {
      isQueued = false;
      return draw().catch(console.error);
    });
  }
  return drawing;
}

let isPointerDown = false;

async function poll() {
  const began = performance.now();
  // Drawing in the middle of a click, a zoom or a choice would end it.
  const isInUse = isPointerDown || (CSS.supports("selector(:open)") && document.querySelector("select:open"));
  if (drawnRevisions === null || !(document.hidden || isInUse)) {
    const fetched = await source.runs().catch(() => null);
    if (fetched && !isConnected && document.readyState === "complete" && !window.Plotly) location.reload();
    [entries, isConnected] = [fetched ?? entries, fetched !== null];
    if (shownRevisions() === drawnRevisions || (!isConnected && drawnRevisions !== null)) drawHeader();
    else await render();
  }
  // It rests for longer than it worked, since it may share the processor with the training.
  if (!stored) setTimeout(poll, Math.max(POLL_MILLISECONDS, 3 * (performance.now() - began)));
}

addEventListener("pointerdown", ({ target }) => { isPointerDown = target.tagName !== "SELECT"; });
for (const end of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(end, () => { isPointerDown = false; });
addEventListener("hashchange", render);
addEventListener("resize", render);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
poll();
