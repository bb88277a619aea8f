// Builds elements and formats numbers. Text only ever enters the page as text nodes.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (...text) => html("p", { class: "note" }, text);

const card = (title, hint, ...content) =>
  html("section", { class: "card" }, html("h2", {}, title, hint && html("small", {}, hint)), content);

const grid = (...cards) => html("div", { class: "grid" }, cards);

function table(header, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell ?? "–")));
  return html("table", {}, header && line("th", header), rows.map((row) => line("td", row)));
}

const facts = (pairs) => table(null, pairs.filter(([, value]) => value != null && value !== ""));

function tiles(pairs) {
  const tile = ([label, value]) =>
    html("div", { class: "tile" }, html("span", {}, label), html("b", {}, value));
  return html("div", { class: "tiles" }, pairs.filter(([, value]) => value != null).map(tile));
}

const last = (values) => values?.findLast((value) => value != null);
const sizeOf = (shape) => shape.reduce((product, length) => product * length, 1);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const spaced = (name) => name.replaceAll("_", " ");
const whole = (value) => (value == null ? null : Math.round(value).toLocaleString("en-US"));

function number(value) {
  if (value == null) return null;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  return size >= 1000 ? whole(value) : String(Number(value.toPrecision(4)));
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
