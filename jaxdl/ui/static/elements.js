// Builds elements and formats numbers. Text only ever enters the page as text nodes.

function fill(element, attributes, children) {
  element.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.handlers[name] = element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Makes the children of `parent` like those of `model`, keeping the elements that are there, and so
// their focus and scroll position. Elements that may change places have a `data-key`.
function patch(parent, model) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = [...model.childNodes].map((wanted) => {
    const node = spare.get(identity(wanted))?.shift();
    if (node) update(node, wanted);
    return node ?? wanted;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  const focused = document.activeElement;
  nodes.forEach((node, n) => parent.childNodes[n] === node || parent.insertBefore(node, parent.childNodes[n] ?? null));
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // it was moved
}

function update(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
  } else if (!node.classList.contains("plot")) { // which is Plotly's
    const { checked, value } = wanted;
    for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    Object.assign(node, wanted.handlers);
    patch(node, wanted);
    // Once the user has touched a control, it no longer follows its attributes.
    const isBeingTyped = node.type === "search" && node === document.activeElement;
    if (node.type === "checkbox") node.checked = checked;
    else if (node.matches("select, input") && node.value !== value && !isBeingTyped) node.value = value;
  }
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (...text) => html("p", { class: "note" }, text);

function card(title, hint, ...content) {
  const small = hint && html("small", { title: typeof hint === "string" && hint }, hint);
  return html("section", { class: "card", "data-key": title }, html("h2", {}, title, small), content);
}

const button = (text, onclick) => html("button", { class: "action", onclick }, text);

const searchBox = (label, value, attributes) =>
  html("input", { type: "search", "aria-label": label, placeholder: label, value, ...attributes });

const wordsOf = (text) => String(text).toLowerCase().split(/\s+/);

// Parts of words are enough.
const hasWords = (text, query) => wordsOf(query).every((word) => text.toLowerCase().includes(word));

const grid = (...cards) => html("div", { class: "grid" }, cards);

function facts(pairs) {
  const row = (cells) => html("tr", {}, cells.map((cell) => html("td", {}, String(cell))));
  return html("table", { class: "facts" }, pairs.filter(([, value]) => value != null && value !== "").map(row));
}

// Each is a label, a value, and perhaps what exactly that is of.
function tiles(rows) {
  const tile = ([label, value, of]) =>
    html("div", { class: "tile" }, html("span", {}, label), html("b", {}, value), of && html("small", {}, of));
  return html("div", { class: "tiles" }, rows.filter(([, value]) => value != null).map(tile));
}

const last = (values) => values?.findLast((value) => value != null);
const sizeOf = (shape) => shape.reduce((product, length) => product * length, 1);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const unique = (values) => [...new Set(values)];
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const spaced = (name) => name.replaceAll("_", " ");
const whole = (value) => (value == null ? null : Math.round(value).toLocaleString("en-US"));

function number(value) {
  if (value == null) return null;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  const rounded = (digits) => Number(value.toPrecision(digits));
  let digits = 4;
  while (value < rounded(digits) && [1, 100].includes(rounded(digits))) digits++; // not a perfect score
  return size >= 1000 ? whole(value) : String(rounded(digits));
}

function bytes(value) {
  if (value == null) return null;
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  if (seconds == null) return null;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}
