// The page's data, and its elements, units and Plotly's settings. A page's scripts are joined into one module.

function inflate(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const [plotlySource, json] = await Promise.all([inflate("packed-plotly"), inflate("packed-data")]);
const content = JSON.parse(json);
const main = document.querySelector("main");
document.head.append(el("script", plotlySource));
main.replaceChildren();

const COLORS = new Map(
  Object.entries({
    compute: "#3b6fe0",
    exchange: "#f0a030",
    sync: "#e0607e",
    links: "#1fa89a",
    host: "#8f6bd8",
    streaming: "#7fae3f",
    idle: "#aab2c2",
    bubble: "#d5303e",
    "waiting for the host": "#7d6aa8",
    "waiting for copies": "#7d6aa8",
    forward: "#3b6fe0",
    "forward and backward": "#5f8f2f",
    backward: "#1fa89a",
    update: "#d97f1e",
    // Memory, in the order of stacking: what never changes lies at the bottom.
    code: "#8a94a8",
    constants: "#b08968",
    parameters: "#3b6fe0",
    arguments: "#3b6fe0",
    state: "#c9b83a",
    batch: "#5fb8c9",
    gradients: "#7fb2f5",
    "optimizer state": "#8f6bd8",
    stashes: "#1fa89a",
    results: "#7fae3f",
    activations: "#f0a030",
    temporaries: "#e0607e",
  }),
);
const color = (kind) => COLORS.get(kind) ?? "#8a94a8";
const byColor = (a, b) => [...COLORS.keys()].indexOf(a) - [...COLORS.keys()].indexOf(b);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** An element from "tag.class.class". Strings become text nodes, never markup. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const elWith = (properties, ...element) => Object.assign(el(...element), properties);
const each = (selector, contents) => contents.map((children) => el(selector, children));
const button = (label, onclick, properties) => elWith({ onclick, ...properties }, "button", label);
const select = (ariaLabel, labels) => elWith({ ariaLabel }, "select", each("option", labels));
const meter = (value) => elWith({ value }, "meter");
const head = (title, hint, ...controls) =>
  el("div.head", el("h3", title), el("p.hint", hint), controls.length > 0 && el("div.controls", controls));

const card = (heading, ...children) => el("div.card", head(...heading), ...children);

/** A table. Each row is a list of cells, and `kinds` gives each column's class, such as "number". */
function table(kinds, headings, rows) {
  const row = (tag, cells) => el("tr", ...cells.map((cell, i) => el(`${tag}.${kinds[i]}`, cell)));
  return el("table", el("thead", row("th", headings)), el("tbody", ...rows.map((cells) => row("td", cells))));
}

/** A name that may wrap only between its parts, so never inside a number. */
const wrappable = (name) => name.split(/(?<=[/+])/).flatMap((part) => [part, el("wbr")]);

const swatch = (kind) => elWith({ style: `background: ${color(kind)}` }, "span.swatch");
function legend(kinds, label = String) {
  const entries = kinds.map((kind) => el("span", swatch(kind), label(kind)));
  return el("div.legend", entries);
}

/** Plotly reads tags and entities in its labels, so every name passes through here. */
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clipped = (text) => (text.length > 90 ? `${text.slice(0, 40)}…${text.slice(-49)}` : text);
function tooltip(...lines) {
  const [title, ...rest] = lines.map((line) => line && plain(clipped(line)));
  return [`<b>${title}</b>`, ...rest.filter(Boolean)].join("<br>");
}

const range = (length) => Array.from({ length }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));
const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 }).format;
const figure = (value) => (Math.abs(value) >= 100 ? whole(value) : String(Number(value.toPrecision(3))));
const percent = (share, digits = 0) => `${(100 * (share || 0)).toFixed(digits)}%`;

/** From pairs of a key and an amount, each key's total, largest first. */
function tally(pairs) {
  const totals = new Map();
  for (const [key, amount] of pairs) totals.set(key, (totals.get(key) ?? 0) + amount);
  return new Map([...totals].sort(([, a], [, b]) => b - a));
}

function size(bytes) {
  const power = [3, 2, 1].find((power) => bytes >= 1024 ** power);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : `${bytes} B`;
}

const timeUnit = (seconds) =>
  Math.abs(seconds) >= 1 ? ["s", 1] : Math.abs(seconds) >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];

function duration(seconds) {
  const [unit, scale] = timeUnit(seconds);
  return `${figure(seconds / scale)} ${unit}`;
}

// Charts hold their colours as values, so they are given the new ones when the reader's scheme changes.
const HEAT = ["heat-0", "heat-1", "heat-2", "heat-3"]; // from the emptiest tile to a full one
const palette = () => ["card", "ink", "soft", "line", "lane", "bad", "over-0", "over-1", ...HEAT].map(theme);
let drawnPalette = palette();
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  const [before, after] = [drawnPalette, (drawnPalette = palette())];
  const swap = (value) => after[before.indexOf(value)] ?? value;
  const recolor = (key, value) =>
    key === "colorscale" ? value.map((stop) => stop.map(swap)) : key.endsWith("color") ? swap(value) : value;
  for (const chart of document.querySelectorAll(".js-plotly-plot"))
    Plotly.react(chart, ...JSON.parse(JSON.stringify([chart.data, chart.layout], recolor)));
};

// Plotly would take a swipe for a drag, and stop the page from scrolling. A tap still reaches it, as a click.
addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });

/** Draws or redraws a chart. */
function plot(chart, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: theme("line"), zeroline: false, automargin: true };
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: theme("soft") };
  const shared = {
    font,
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 8, t: 8, b: 8 },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, fixedrange: true, ...yaxis },
    hoverlabel: {
      bgcolor: theme("card"),
      bordercolor: theme("line"),
      align: "left",
      namelength: -1,
      font: { ...font, color: theme("ink") },
    },
  };
  chart.style.height = `${layout.height}px`;
  const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: "autosize" };
  return Plotly.react(chart, traces, { ...shared, ...layout }, config);
}
