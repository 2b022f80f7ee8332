// Memory: every tile's peak, one IPU's tiles by category, and one tile over the supersteps.

const KIB = 1024;
const LISTED_BUFFERS = 200;

/** Answers from a report's buffers, each of which is some bytes on a wrapping run of tiles for a run of supersteps. */
class Buffers {
  constructor({ buffers, strings, system, supersteps, replica_peak_bytes, replica_peak_steps }) {
    this.tiles = system.tiles;
    this.steps = supersteps.name.length;
    this.peakSteps = replica_peak_steps;
    this.byIpu = replica_peak_bytes.map(() => []);
    buffers.ipus.forEach((ipus, i) => {
      const buffer = {
        name: strings[buffers.name[i]], category: strings[buffers.category[i]], type: strings[buffers.type[i]],
        first: buffers.first[i] % this.tiles, tiles: Math.min(buffers.tiles[i], this.tiles), bytes: buffers.tile_bytes[i],
        start: buffers.start[i], stop: buffers.stop[i] ?? Infinity,
      };
      for (const ipu of ipus) this.byIpu[ipu].push(buffer);
    });
  }

  on(ipu, tile) {
    return this.byIpu[ipu].filter((buffer) => (tile - buffer.first + this.tiles) % this.tiles < buffer.tiles);
  }

  /** What a tile holds at a superstep, largest first. Like buffers, such as its code, are one row. */
  held(ipu, tile, step) {
    const rows = new Map();
    for (const { name, category, type, bytes, start, stop } of this.on(ipu, tile)) {
      if (step < start || stop <= step) continue;
      const id = JSON.stringify([name, category, type]);
      const row = rows.get(id) ?? { bytes: 0, count: 0 };
      rows.set(id, { name, category, type, bytes: row.bytes + bytes, count: row.count + 1 });
    }
    return [...rows.values()].sort((a, b) => b.bytes - a.bytes);
  }

  /** By category, the bytes on each tile at that tile's own peak. */
  atPeaks(ipu) {
    const steps = this.peakSteps[ipu];
    return byCategory(this.byIpu[ipu], this.tiles, (bytes, buffer) => {
      for (let offset = 0; offset < buffer.tiles; offset++) {
        const tile = (buffer.first + offset) % this.tiles;
        if (buffer.start <= steps[tile] && steps[tile] < buffer.stop) bytes[tile] += buffer.bytes;
      }
    });
  }

  /** By category, the bytes on one tile at each superstep, and once more for the results at the end. */
  overSteps(ipu, tile) {
    const series = byCategory(this.on(ipu, tile), this.steps + 2, (changes, buffer) => {
      if (buffer.start < changes.length) changes[buffer.start] += buffer.bytes;
      if (buffer.stop <= this.steps) changes[buffer.stop] -= buffer.bytes;
    });
    for (const [, bytes] of series) for (let step = 1; step < bytes.length; step++) bytes[step] += bytes[step - 1];
    return series;
  }
}

function byCategory(buffers, length, add) {
  const series = new Map();
  for (const buffer of buffers) {
    if (!series.has(buffer.category)) series.set(buffer.category, new Float64Array(length));
    add(series.get(buffer.category), buffer);
  }
  const order = [...COLORS.keys()];
  return [...series].filter(([, bytes]) => bytes.some(Boolean)).sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));
}

/** Stacked bytes against the capacity line, with the chosen tile or superstep marked. */
function plotStack(chart, series, xs, { room, marked, title, describe, revision }) {
  const totals = xs.map((x) => sum(series.map(([, bytes]) => bytes[x])));
  const most = Math.max(1, largest(totals));
  const top = 1.12 * (most > room / 4 ? Math.max(most, room) : most); // a small model would be a flat line
  const traces = series.map(([category, bytes]) => ({
    name: plain(category), x: xs, y: xs.map((x) => bytes[x] / KIB), stackgroup: "bytes", mode: "lines",
    line: { width: 0, shape: "hv" }, fillcolor: color(category), hoverinfo: "skip",
  }));
  traces.push({
    x: xs, y: totals.map((bytes) => bytes / KIB), mode: "lines", hoverinfo: "text",
    line: { width: 0.75, shape: "hv", color: color(series.at(-1)?.[0]) }, // or a brief peak would be too thin to see
    hovertext: xs.map((x, i) => {
      const [name, ...lines] = describe(x);
      const parts = series.filter(([, bytes]) => bytes[x]).map(([category, bytes]) => `${category} ${size(bytes[x])}`);
      return tooltip(`${name}: ${size(totals[i])}`, ...lines, ...parts.reverse());
    }),
  });
  const rule = (ink, dash) => ({ type: "line", line: { color: theme(ink), width: 1.5, dash } });
  return plot(chart, traces, {
    height: 230, hovermode: "x", hoverdistance: -1, uirevision: revision,
    xaxis: { title: { text: title, standoff: 6, font: { size: 12 } }, showgrid: false, tickformat: ",", showspikes: false },
    yaxis: { range: [0, top / KIB], ticksuffix: " KiB ", tickformat: "," },
    shapes: [
      ...[rule("card", "solid"), rule("bad", "dash")].map((line) => ({ ...line, xref: "paper", x0: 0, x1: 1, y0: room / KIB, y1: room / KIB })),
      { ...rule("ink", "dot"), yref: "paper", y0: 0, y1: 1, x0: marked, x1: marked },
    ],
    annotations: [{
      text: `capacity ${size(room)}${room > top ? ", off the scale" : ""}`, showarrow: false, xref: "paper", x: 1, xanchor: "right",
      y: Math.min(room, top) / KIB, yanchor: room > top ? "top" : "bottom", font: { color: theme("bad") }, bgcolor: theme("card"),
    }],
  });
}

/** All the IPUs in one heat map: a block of cells for each, with a gap for its label. */
async function plotTiles(chart, report, reports) {
  const peaks = report.replica_peak_bytes;
  const { tiles, tile_bytes: room } = report.system;
  const across = Math.min(peaks.length, (peaks.length > 8 ? 8 : 4) / reports.length);
  const ideal = Math.min(tiles, Math.sqrt((tiles * Math.max(1.44, 5.75 / across / reports.length))));
  const width = range(tiles + 1).find((n) => tiles % n === 0 && n > 0.9 * ideal && n < 1.2 * ideal) ?? Math.ceil(ideal);
  const height = Math.ceil(tiles / width);
  const gap = Math.max(1, Math.round(width / 20));
  const columns = across * (width + gap) - gap;
  const cellPixels = Math.min(28, Math.max(1, ((chart.clientWidth || 1000) - 80) / columns));
  const label = Math.ceil(22 / cellPixels);
  const rows = Math.ceil(peaks.length / across) * (height + label);
  const place = (ipu, tile) => [
    (ipu % across) * (width + gap) + (tile % width),
    Math.floor(ipu / across) * (height + label) + label + Math.floor(tile / width),
  ];
  const [z, owners] = [0, 1].map(() => range(rows).map(() => Array(columns).fill(null)));
  peaks.forEach((row, ipu) => row.forEach((bytes, tile) => {
    const [x, y] = place(ipu, tile);
    z[y][x] = bytes / room;
    owners[y][x] = [ipu, tile, size(bytes)];
  }));
  // One scale for every report on the page, over the range in use: blue up to the capacity, red beyond.
  // The emptiest twentieth of the tiles share its palest colour, or those few would take up most of it.
  const shares = Float64Array.from(reports.flatMap((r) => r.replica_peak_bytes.flat().map((bytes) => bytes / r.system.tile_bytes))).sort();
  const zmax = shares.at(-1) || 1;
  const zmin = Math.min(shares[Math.floor(shares.length / 20)], 0.8 * (shares[0] > 1 ? zmax : Math.min(1, zmax)));
  const full = Math.min(1, Math.max(0, (1 + 0.5 / room - zmin) / (zmax - zmin)));
  const colorscale = [
    ...(full > 0 ? [[0, "#e2f1ee"], [0.35 * full, "#86cdd0"], [0.7 * full, "#3f86d6"], [full, "#1d2f86"]] : []),
    ...(full < 1 ? [[full, "#ffb199"], [1, "#b3122a"]] : []),
  ];
  const cellGap = cellPixels > 5 ? 1 : 0;
  await plot(chart, [{
    type: "heatmap", z, customdata: owners, zmin, zmax, colorscale, hoverongaps: false, xgap: cellGap, ygap: cellGap,
    hovertemplate: "<b>IPU %{customdata[0]}, tile %{customdata[1]}</b><br>%{customdata[2]}, %{z:.1%} full<extra></extra>",
    colorbar: { thickness: 10, outlinewidth: 0, tickformat: ".3~%", lenmode: "pixels", len: Math.min(220, rows * cellPixels), y: 1, yanchor: "top" },
  }], {
    height: Math.max(60, rows * cellPixels + 4), margin: { l: 0, r: 80, t: 0, b: 4 },
    xaxis: { visible: false, fixedrange: true, range: [-0.5, columns - 0.5] },
    yaxis: { visible: false, range: [rows - 0.5, -0.5] },
    annotations: peaks.map((row, ipu) => {
      const [x, y] = place(ipu, 0);
      const most = largest(row);
      return {
        x: x - 0.5, y: y - 0.5, xanchor: "left", yanchor: "bottom", showarrow: false,
        text: `<b>IPU ${ipu}</b>  ${percent(most / room)}`, font: { color: theme(most > room ? "bad" : "ink") },
      };
    }),
  });
  return function mark(ipu, tile) {
    const [xanchor, yanchor] = place(ipu, tile);
    const radius = Math.max(7, 0.6 * cellPixels);
    const ring = { type: "circle", xsizemode: "pixel", ysizemode: "pixel", xanchor, yanchor, x0: -radius, x1: radius, y0: -radius, y1: radius };
    return Plotly.relayout(chart, { shapes: [["#fff", 4.5], ["#111", 2]].map(([color, width]) => ({ ...ring, line: { color, width } })) });
  };
}

function heldTable(rows) {
  const rest = rows.slice(LISTED_BUFFERS);
  return el("div.scroll", el("table",
    el("thead", el("tr", el("th.number", "On this tile"), el("th", "Tensor"), el("th", "Whole shape"), el("th", "Category"))),
    el("tbody",
      rows.slice(0, LISTED_BUFFERS).map(({ bytes, name, type, category, count }) =>
        el("tr", el("td.number", size(bytes)), el("td", name), el("td.whole", type && count > 1 ? `${count} × ${type}` : type), el("td.whole", swatch(category), category))),
      rest.length > 0 && el("tr", el("td.number", size(sum(rest.map((row) => row.bytes)))), el("td", `${whole(rest.length)} smaller rows`)))));
}

async function showMemory(parent, report, reports) {
  const { strings, supersteps, sections, replicas, replica_peak_bytes: peaks, replica_peak_steps: peakSteps } = report;
  const buffers = new Buffers(report);
  const room = report.system.tile_bytes;
  const [heat, tiles, live, held] = ["div.heat", "div.tiles", "div.live", "div.card.held"].map((name) => el(name));
  const [tilesHead, liveHead] = [el("div"), el("div")];
  const ipuInput = el("select", peaks.map((_, ipu) => option(`IPU ${ipu}`, ipu)));
  const tileInput = Object.assign(el("input"), { type: "number", min: 0, max: buffers.tiles - 1 });
  ipuInput.ariaLabel = "IPU";
  const fullest = () => choose(report.fullest[0], report.fullest[1]);
  parent.append(
    el("div.card",
      head("Peak of every tile", `Click a tile to see what it holds.${replicas > 1 ? ` All ${replicas} replicas are alike.` : ""}`,
        ipuInput, el("label", "tile ", tileInput), button("Fullest", fullest)),
      heat),
    el("div.halves", el("div.card", tilesHead, tiles), el("div.card", liveHead, live)),
    held,
  );
  const mark = await plotTiles(heat, report, reports);

  function describeStep(step) {
    if (step >= buffers.steps) return ["The end"];
    const section = sections.find(({ stop }) => step < stop);
    return [`Superstep ${whole(step)}`, `${section.name}: ${strings[supersteps.name[step]]} ${strings[supersteps.source[step]]}`.trim()];
  }

  let chosen;
  async function choose(ipu, tile, step = peakSteps[ipu][tile]) {
    chosen = [ipuInput.value, tileInput.value] = [ipu, tile];
    const rows = buffers.held(ipu, tile, step);
    const when = step === peakSteps[ipu][tile] ? "at its peak" : `at superstep ${whole(step)}`;
    const total = sum(rows.map((row) => row.bytes));
    held.replaceChildren(head(`IPU ${ipu}, tile ${tile} holds ${whole(total)} bytes ${when}`, describeStep(step).join(", ")), heldTable(rows));
    const [byTile, series] = [buffers.atPeaks(ipu), buffers.overSteps(ipu, tile)];
    const key = (stack) => legend(stack.map(([category]) => category));
    tilesHead.replaceChildren(head(`IPU ${ipu}, by tile`, "each tile at its own peak"), key(byTile));
    liveHead.replaceChildren(head(`Tile ${tile}, over the supersteps`, "Click to list a superstep's tensors; drag to zoom."), key(series));
    const changes = range(buffers.steps + 2).filter(
      (x) => x === 0 || x > buffers.steps || series.some(([, bytes]) => bytes[x] !== bytes[x - 1]));
    await Promise.all([
      mark(ipu, tile),
      plotStack(tiles, byTile, range(buffers.tiles), { room, marked: tile, title: "tile", describe: (x) => [`Tile ${x}`], revision: 1 }),
      plotStack(live, series, changes, { room, marked: step, title: "superstep, in program order", describe: describeStep, revision: `${chosen}` }),
    ]);
  }

  await fullest();
  heat.on("plotly_click", ({ points: [{ customdata }] }) => customdata && choose(customdata[0], customdata[1]));
  tiles.on("plotly_click", ({ points: [{ x }] }) => choose(chosen[0], x));
  live.on("plotly_click", ({ points: [{ x }] }) => choose(...chosen, Math.min(x, buffers.steps)));
  ipuInput.onchange = () => {
    const ipu = Number(ipuInput.value);
    choose(ipu, peaks[ipu].indexOf(largest(peaks[ipu])));
  };
  tileInput.onchange = () => choose(chosen[0], Math.min(buffers.tiles - 1, Math.max(0, Math.round(tileInput.value))));
}
