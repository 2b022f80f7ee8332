// Spans of time in lanes, drawn in as much detail as the zoom allows.

const PICOSECOND = 1e-12;
const MOST_BARS = 1500; // groups of spans in view; more would make zooming slow

/**
 * The spans in view, as groups. A span too narrow to see joins its neighbours, and such a group is drawn
 * as a stack of each kind's share of its time. So the work of drawing does not grow with the program.
 */
function groupsInView(spans, from, to, least) {
  const groups = [];
  for (const span of spans) {
    if (span.stop <= from || span.start >= to) continue;
    let group = groups.at(-1);
    const joins =
      group &&
      group.stop - group.start < least &&
      span.stop - span.start < least &&
      span.start - group.stop < least;
    if (!joins) groups.push((group = { start: span.start, first: span, count: 0, kinds: new Map() }));
    group.stop = span.stop;
    group.count += 1;
    group.kinds.set(span.kind, (group.kinds.get(span.kind) ?? 0) + span.stop - span.start);
  }
  return groups;
}

/** A zoomable chart with a lane for each IPU. Spans have an `ipu`, a `kind`, a `label`, and times in picoseconds. */
class Lanes {
  constructor(chart, names, describe, onClick) {
    Object.assign(this, { chart, names, describe, onClick, legend: el("div") });
  }

  async load(spans, { view, bands = [] } = {}) {
    const lanes = new Map();
    for (const span of spans) (lanes.get(span.ipu) ?? lanes.set(span.ipu, []).get(span.ipu)).push(span);
    this.lanes = [...lanes].sort(([a], [b]) => a - b);
    this.kinds = [...new Set(spans.map((span) => span.kind))].sort(byColor);
    this.end = Math.max(1, largest(spans.map((span) => span.stop)));
    this.bands = bands;
    this.legend.replaceChildren(legend(this.kinds));
    this.chart.before(this.legend);
    await this.show(...(view ?? []));
    if (this.listening) return;
    this.listening = true;
    this.chart.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) this.show();
      else if ("xaxis.range[0]" in change)
        this.show(...this.chart.layout.xaxis.range.map((x) => x * this.unit));
    });
    this.chart.on("plotly_click", ({ points: [{ customdata }] }) => this.onClick?.(this.drawn[customdata]));
  }

  /** Zooms by a factor about the middle, then moves by a share of the view. */
  move(factor, shift = 0) {
    const width = Math.min(this.end, Math.max(1000, (this.to - this.from) * factor));
    const from = Math.min(this.end - width, Math.max(0, (this.from + this.to - width) / 2 + shift * width));
    return this.show(from, from + width);
  }

  controls() {
    return [
      ["←", "Earlier", 1, -0.5],
      ["→", "Later", 1, 0.5],
      ["−", "Zoom out", 3],
      ["+", "Zoom in", 1 / 3],
      ["All", "Show all", Infinity],
    ].map(([label, title, ...how]) =>
      Object.assign(
        button(label, () => this.move(...how)),
        { title, ariaLabel: title },
      ),
    );
  }

  show(from = 0, to = this.end) {
    const [suffix, scale] = timeUnit(to * PICOSECOND);
    const unit = scale / PICOSECOND;
    Object.assign(this, { from, to, unit, drawn: [] });
    const pixel = (to - from) / Math.max(200, this.chart.clientWidth - 70);
    const least = Math.max(2 * pixel, ((to - from) * this.lanes.length) / MOST_BARS);
    const lanePixels = this.lanes.length === 1 ? 80 : this.lanes.length > 8 ? 22 : 38;
    const traces = new Map(
      this.kinds.map((kind) => [
        kind,
        {
          type: "bar",
          name: plain(kind),
          x: [],
          width: [],
          base: [],
          y: [],
          text: [],
          hovertext: [],
          customdata: [],
          hoverinfo: "text",
          textposition: "inside",
          insidetextanchor: "middle",
          textangle: 0,
          constraintext: "none",
          textfont: { color: "#fff", size: 11 },
          marker: { color: color(kind), line: { color: theme("card"), width: [] } },
        },
      ]),
    );
    this.lanes.forEach(([, spans], lane) => {
      for (const group of groupsInView(spans, from, to, least)) {
        const [start, stop] = [Math.max(from, group.start), Math.min(to, group.stop)];
        const [alone, pixels] = [group.count === 1, (stop - start) / pixel];
        const shares = this.kinds
          .filter((kind) => group.kinds.has(kind))
          .map((kind) => [kind, group.kinds.get(kind) / (group.stop - group.start)]);
        const hovertext = alone
          ? this.describe(group.first)
          : tooltip(
              `${whole(group.count)} spans; zoom in to part them`,
              ...shares.map(([kind, share]) => `${kind} ${percent(share)}`),
            );
        const text = alone && pixels > 7 * group.first.label.length + 4 ? plain(group.first.label) : "";
        let base = -lane - 0.42;
        for (const [kind, share] of shares) {
          const trace = traces.get(kind);
          const bar = {
            x: (start + stop) / 2 / unit,
            width: (stop - start) / unit,
            base,
            y: 0.84 * share,
            text,
            hovertext,
            customdata: this.drawn.length,
          };
          for (const key in bar) trace[key].push(bar[key]);
          trace.marker.line.width.push(alone && pixels > 6 ? 0.5 : 0);
          base += bar.y;
        }
        this.drawn.push(group.first);
      }
    });
    const band = { type: "rect", layer: "below", line: { width: 0 } };
    const bands = this.bands
      .filter(([, start, stop]) => start < to && stop > from)
      .map(([text, start, stop]) => [text, Math.max(from, start) / unit, Math.min(to, stop) / unit]);
    return plot(this.chart, [...traces.values()], {
      height: 40 + lanePixels * this.lanes.length,
      barmode: "overlay",
      hovermode: "closest",
      margin: { l: 56, r: 14, t: 4, b: 26 },
      xaxis: {
        range: [from / unit, to / unit],
        ticksuffix: ` ${suffix}`,
        showgrid: false,
        ticks: "outside",
        tickcolor: theme("line"),
      },
      yaxis: {
        range: [0.5 - Math.max(1, this.lanes.length), bands.length ? 0.5 + 16 / lanePixels : 0.5],
        showgrid: false,
        tickvals: this.lanes.map((_, lane) => -lane),
        ticktext: this.lanes.map(([ipu]) => `${this.names[ipu]} `),
      },
      shapes: [
        ...this.lanes.map((_, lane) => ({
          ...band,
          xref: "paper",
          x0: 0,
          x1: 1,
          y0: -lane - 0.42,
          y1: -lane + 0.42,
          fillcolor: theme("lane"),
        })),
        ...bands.map(([, x0, x1]) => ({
          ...band,
          yref: "paper",
          y0: 0,
          y1: 1,
          x0,
          x1,
          fillcolor: theme("bad"),
          opacity: 0.1,
        })),
      ],
      annotations: bands
        .filter(([text, x0, x1]) => (x1 - x0) * unit > 6 * text.length * pixel)
        .map(([text, x0, x1]) => ({
          text,
          x: (x0 + x1) / 2,
          yref: "paper",
          y: 1,
          yanchor: "top",
          showarrow: false,
          font: { color: theme("bad"), size: 11 },
        })),
    });
  }
}
