// Memory: every tile's peak, one IPU's tiles by category, and one tile over the supersteps.

const KIB = 1024;
const LISTED_BUFFERS = 200;

/** Stacked bytes against the capacity line, with the chosen tile or superstep marked. */
function plotStack(chart, series, xs, { capacity, scale, marked, title, describe, revision }) {
  const totals = xs.map((x) => sum(series.map(([, bytes]) => bytes[x])));
  const [most, largestCapacity] = scale ?? [Math.max(1, largest(totals)), capacity];
  const top = 1.12 * (most > largestCapacity / 4 ? Math.max(most, largestCapacity) : most); // a small model would be a flat line
  const traces = series.map(([category, bytes]) => ({
    name: plain(category),
    x: xs,
    y: xs.map((x) => bytes[x] / KIB),
    stackgroup: "bytes",
    mode: "lines",
    line: { width: 0, shape: "hv" },
    fillcolor: color(category),
    hoverinfo: "skip",
  }));
  traces.push({
    x: xs,
    y: totals.map((bytes) => bytes / KIB),
    mode: "lines",
    hoverinfo: "text",
    line: { width: 0.75, shape: "hv", color: color(series.at(-1)?.[0]) }, // or a brief peak would be too thin to see
    hovertext: xs.map((x, i) => {
      const [name, ...lines] = describe(x);
      const parts = series
        .filter(([, bytes]) => bytes[x])
        .map(([category, bytes]) => `${category} ${size(bytes[x])}`);
      return tooltip(`${name}: ${size(totals[i])}`, ...lines, ...parts.reverse());
    }),
  });
  const rule = (ink, dash) => ({ type: "line", line: { color: theme(ink), width: 1.5, dash } });
  const limit = { xref: "paper", x0: 0, x1: 1, y0: capacity / KIB, y1: capacity / KIB };
  return plot(chart, traces, {
    height: 230,
    hovermode: "x",
    hoverdistance: -1,
    uirevision: revision,
    xaxis: {
      title: { text: title, standoff: 6, font: { size: 12 } },
      showgrid: false,
      tickformat: ",",
      showspikes: false,
      dtick: xs.at(-1) < 10 ? 1 : undefined,
    },
    yaxis: { range: [0, top / KIB], ticksuffix: " KiB ", tickformat: "," },
    shapes: [
      { ...rule("card", "solid"), ...limit },
      { ...rule("bad", "dash"), ...limit },
      { ...rule("ink", "dot"), yref: "paper", y0: 0, y1: 1, x0: marked, x1: marked },
    ],
    annotations: [
      {
        text: `capacity ${size(capacity)}${capacity > top ? ", off the scale" : ""}`,
        showarrow: false,
        xref: "paper",
        x: 1,
        xanchor: "right",
        y: Math.min(capacity, top) / KIB,
        yanchor: capacity > top ? "top" : "bottom",
        font: { color: theme("bad") },
        bgcolor: theme("card"),
      },
    ],
  });
}

function heldTable(held) {
  const rows = held
    .slice(0, LISTED_BUFFERS)
    .map(({ bytes, name, type, category, count }) => [
      size(bytes),
      wrappable(name),
      type && count > 1 ? `${count} × ${type}` : type,
      [swatch(category), category],
    ]);
  const rest = held.slice(LISTED_BUFFERS);
  if (rest.length) rows.push([size(sum(rest.map((row) => row.bytes))), `${whole(rest.length)} smaller rows`]);
  const headings = ["On this tile", "Tensor", "Whole shape", "Category"];
  return el("div.scroll", table(["number", "text", "whole", "whole"], headings, rows));
}

async function showMemory(parent, report, reports) {
  const { strings, supersteps, sections, replicas, ipu_names: ipuNames } = report;
  const { replica_peak_bytes: peaks, replica_peak_steps: peakSteps } = report;
  const buffers = new Buffers(report);
  const capacity = report.system.tile_bytes;
  const scale =
    reports.length > 1
      ? [largest([1, ...reports.map((r) => r.fullest[2])]), largest(reports.map((r) => r.system.tile_bytes))]
      : undefined;
  const [heat, tiles, live, held] = [el("div.heat"), el("div.tiles"), el("div.live"), el("div.card.held")];
  const [tilesHead, liveHead] = [el("div"), el("div")];
  const ipuInput = select("IPU", ipuNames);
  const tileInput = elWith({ type: "number", min: 0, max: buffers.tiles - 1 }, "input");
  const stepInput = elWith({ type: "number", min: 0, max: buffers.steps }, "input");
  const inputs = [ipuInput, el("label", "tile ", tileInput), el("label", "superstep ", stepInput)];
  const fullest = () => choose(report.fullest[0], report.fullest[1]);
  const hint = `Click a tile to see what it holds.${replicas > 1 ? ` All ${replicas} replicas are alike.` : ""}`;
  parent.append(
    card(["Peak of every tile", hint, ...inputs, button("Fullest", fullest)], heat),
    el("div.halves", el("div.card", tilesHead, tiles), el("div.card", liveHead, live)),
    held,
  );
  const mark = await plotTiles(heat, report, reports);

  function describeStep(step) {
    if (step >= buffers.steps) return ["The end"];
    const section = sections.find(({ stop }) => step < stop);
    return [
      `Superstep ${whole(step)}`,
      `${section.name}: ${strings[supersteps.name[step]]} ${strings[supersteps.source[step]]}`.trim(),
    ];
  }

  let chosen;
  async function choose(ipu, tile, step = peakSteps[ipu][tile]) {
    chosen = [ipuInput.selectedIndex, tileInput.value] = [ipu, tile];
    stepInput.value = step;
    const rows = buffers.held(ipu, tile, step);
    const when = step === peakSteps[ipu][tile] ? "at its peak" : `at superstep ${whole(step)}`;
    const totals = tally(rows.map(({ category, bytes }) => [category, bytes]));
    const title = `${ipuNames[ipu]}, tile ${tile} holds ${whole(sum([...totals.values()]))} bytes ${when}`;
    held.replaceChildren(
      head(title, describeStep(step).join(", ")),
      legend([...totals.keys()], (category) => `${category} ${size(totals.get(category))}`),
      heldTable(rows),
    );
    const [byTile, series] = [buffers.atPeaks(ipu), buffers.overSteps(ipu, tile)];
    const key = (stack) => legend(stack.map(([category]) => category));
    tilesHead.replaceChildren(head(`${ipuNames[ipu]}, by tile`, "each tile at its own peak"), key(byTile));
    liveHead.replaceChildren(
      head(`Tile ${tile}, over the supersteps`, "Click to list a superstep's tensors; drag to zoom."),
      key(series),
    );
    const changes = range(buffers.steps + 2).filter(
      (x) => x === 0 || x > buffers.steps || series.some(([, bytes]) => bytes[x] !== bytes[x - 1]),
    );
    const ofTiles = { marked: tile, title: "tile", describe: (x) => [`Tile ${x}`], revision: 1 };
    const ofSteps = { marked: step, title: "superstep, in program order", describe: describeStep };
    await Promise.all([
      mark(ipu, tile),
      plotStack(tiles, byTile, range(buffers.tiles), { ...ofTiles, capacity, scale }),
      plotStack(live, series, changes, { ...ofSteps, capacity, scale, revision: `${chosen}` }),
    ]);
  }

  await fullest();
  heat.on("plotly_click", ({ points: [{ customdata: owner }] }) => owner && choose(owner[0], owner[1]));
  tiles.on("plotly_click", ({ points: [{ x }] }) => choose(chosen[0], x));
  live.on("plotly_click", ({ points: [{ x }] }) => choose(...chosen, Math.min(x, buffers.steps)));
  ipuInput.onchange = () => {
    const ipu = ipuInput.selectedIndex;
    choose(ipu, peaks[ipu].indexOf(largest(peaks[ipu])));
  };
  const within = ({ value, max }) => clamp(Math.round(value), 0, max);
  tileInput.onchange = () => choose(chosen[0], within(tileInput));
  stepInput.onchange = () => choose(...chosen, within(stepInput));
}
