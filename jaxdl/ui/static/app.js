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
    run: async (entry) => stored.views[stored.runs.indexOf(entry)],
    layer: async (view, layer) => stored.layers[stored.views.indexOf(view)][view.layers.indexOf(layer)],
  };
}

function liveSource() {
  const known = new Map();
  async function get(path, query) {
    const response = await fetch(`api/${path}?${new URLSearchParams(query)}`);
    if (!response.ok) throw new Error(await response.text());
    return parse(await response.text());
  }
  return {
    runs: () => get("runs", {}),
    async run({ name, revision }) {
      if (known.get(name)?.revision !== revision) {
        known.set(name, Object.assign(await get("run", { run: name }), { name, revision }));
      }
      return known.get(name);
    },
    layer: (view, layer) => get("layer", { run: view.name, layer: layer.name }),
  };
}

const source = stored ? storedSource() : liveSource();
let entries = [];
let place = {};
let isConnected = true;

function linkTo(changes) {
  const fields = Object.entries({ ...place, ...changes }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(fields)}`;
}

// The address says what is shown. Without a run it keeps to the one shown, or takes the newest.
function readPlace() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const named = (name) => entries.find((entry) => entry.name === name);
  const newest = entries.toSorted((a, b) => (b.updated ?? 0) - (a.updated ?? 0))[0];
  const entry = named(asked.get("run")) ?? named(place.run) ?? newest;
  const page = PAGES.has(asked.get("page")) ? asked.get("page") : "overview";
  place = { page, run: entry?.name, layer: asked.get("layer") };
  return entry;
}

function statusBadge({ status, idle }) {
  const isSilent = !stored && status === "running" && idle > SILENT_AFTER_SECONDS;
  const text = isSilent ? `no report for ${duration(idle)}` : status;
  return html("span", { class: `status ${isSilent ? "silent" : status}` }, text);
}

// The list of runs is replaced only when it changes, so that it keeps the focus.
function drawHeader(entry) {
  const header = document.querySelector("header");
  const names = JSON.stringify(entries.map(({ name }) => name));
  if (header.dataset.names !== names) {
    header.dataset.names = names;
    const choose = ({ target }) => { location.hash = linkTo({ run: target.value, layer: null }); };
    const options = entries.map(({ name }) => html("option", { value: name }, name));
    const tabs = [...PAGES.keys()].map((page) => html("a", { "data-page": page }, page));
    header.replaceChildren(
      html("h1", {}, "jaxdl"),
      html("select", { "aria-label": "Run", onchange: choose, hidden: !entries.length }, options),
      html("nav", {}, tabs),
      html("span", { class: "status" }),
    );
  }
  const select = header.querySelector("select");
  if (entry && select.value !== entry.name) select.value = entry.name;
  for (const tab of header.querySelectorAll("nav a")) {
    tab.href = linkTo({ page: tab.dataset.page });
    tab.setAttribute("aria-current", tab.dataset.page === place.page);
  }
  const status = isConnected ? (entry ?? { status: "waiting" }) : { status: "disconnected" };
  header.querySelector(".status").replaceWith(statusBadge(status));
  document.title = entry ? `${entry.name} · jaxdl` : "jaxdl";
}

async function content(entry) {
  if (!entry) return note("No runs yet. They show up here as soon as a StatsListener or a Recorder starts.");
  if (entry.error && place.page !== "compare") return note(entry.error);
  try {
    return await PAGES.get(place.page)(entry.error ? null : await source.run(entry), entries);
  } catch (error) {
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
  const entry = readPlace();
  drawnRevisions = shownRevisions();
  drawHeader(entry);
  const page = html("div", { class: "stack" }, await content(entry));
  const { scrollTop = 0, scrollLeft = 0 } = document.getElementById("graph") ?? {};
  main.replaceChildren(page);
  document.getElementById("graph")?.scrollTo(scrollLeft, scrollTop);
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
    [entries, isConnected] = [fetched ?? entries, fetched !== null];
    if (shownRevisions() === drawnRevisions) drawHeader(entries.find(({ name }) => name === place.run));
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
