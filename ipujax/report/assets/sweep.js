// A sweep: a plot for each figure, and its table.

const SYMBOLS = { fits: "circle", doubtful: "circle-open", "does not fit": "x" };
const KEY = "● fits, ○ doubtful, ✖ does not fit. A point that failed is only in the table.";

/** Plots a figure against one key, with a line for each setting of the others. */
function plotFigure(chart, key, { across, lines }) {
  const values = [...new Set(lines.flatMap(([, rows]) => rows.map((row) => row.x)))];
  const isNumeric = values.every((value) => typeof value === "number");
  const isWide = isNumeric && Math.min(...values) > 0 && largest(values) >= 16 * Math.min(...values);
  const traces = lines.map(([name, rows]) => ({
    name: plain(name),
    x: rows.map(({ x }) => (isNumeric ? x : plain(x))),
    y: rows.map((row) => row[key]),
    text: rows.map((row) => row.verdict),
    mode: "lines+markers",
    marker: { size: 11, symbol: rows.map((row) => SYMBOLS[row.verdict] ?? "circle") },
  }));
  return plot(chart, traces, {
    height: 280 + 20 * Math.min(lines.length, 8),
    showlegend: lines.length > 1,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
    xaxis: {
      title: { text: plain(across) },
      type: isWide ? "log" : isNumeric ? "linear" : "category",
      tickformat: ",~g",
      tickvals: isNumeric && values.length <= 8 ? values : undefined,
    },
    yaxis: { rangemode: "tozero", exponentformat: "SI" },
  });
}

const { title, notes, figures, cells, kinds, verdicts } = content;
const charts = figures.map(() => el("div"));
const plots = figures.map(([, heading], i) => card([heading, ""], charts[i]));
const listing = table(kinds, cells[0], cells.slice(1));
verdicts.forEach((verdict, i) =>
  listing.rows[i + 1].classList.toggle("bad", !verdict || verdict === "does not fit"),
);
document.title = title;
main.append(
  el(
    "div.stack.sweep",
    el("h1", title),
    el("div", each("p.hint", [...notes, KEY])),
    el("div.halves", plots),
    el("div.card.listing.scroll", listing),
  ),
);
for (const [i, [key]] of figures.entries()) await plotFigure(charts[i], key, content);
document.body.dataset.ready = "true";
