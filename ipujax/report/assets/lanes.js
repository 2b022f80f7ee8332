// Spans of time in lanes, drawn in as much detail as the zoom allows.

const PICOSECOND = 1e-12;
const MOST_BARS = 1500; // groups of spans in view; more would make zooming slow
const BAR_COLUMNS = ["x", "width", "base", "y", "text", "hovertext", "customdata"];
const BAR_STYLE = {
  type: "bar",
  hoverinfo: "text",
  textposition: "inside",
  insidetextanchor: "middle",
  textangle: 0,
  constraintext: "none",
  textfont: { color: "#fff", size: 11 },
};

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

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((step) => step * power >= least);
}

const KEYS_HINT = "Arrow keys move from bar to bar; Home, End, Page Up and Page Down jump; + and - zoom.";

/**
 * A zoomable chart with a lane for each IPU. Spans have an `ipu`, a `kind`, a `label`, and times in picoseconds.
 * `describe` gives a span's lines of text. Charts of one class, as in a comparison, show one range of time.
 */
class Lanes {
  static loaded = new Set();

  constructor(chart, names, describe, onClick) {
    const status = elWith({ role: "status" }, "p.hint.chosen");
    Object.assign(this, { chart, names, describe, onClick, status, legend: el("div") });
    Object.assign(chart, {
      tabIndex: 0,
      role: "application",
      onkeydown: (event) => this.press(event),
      onfocus: () => (status.textContent ||= KEYS_HINT),
    });
  }

  get peers() {
    return [...Lanes.loaded].filter(({ chart }) => chart.classList[0] === this.chart.classList[0]);
  }

  get end() {
    return largest(this.peers.map((peer) => peer.length));
  }

  /** Shows the spans up to `opening`, or all of them. */
  async load(spans, opening) {
    const lanes = new Map();
    for (const span of spans) (lanes.get(span.ipu) ?? lanes.set(span.ipu, []).get(span.ipu)).push(span);
    this.lanes = [...lanes].sort(([a], [b]) => a - b);
    this.kinds = [...new Set(spans.map((span) => span.kind))].sort(byColor);
    this.length = Math.max(1, largest(spans.map((span) => span.stop)));
    this.opening = opening || this.length;
    this.cursor = undefined;
    this.status.textContent = "";
    this.legend.replaceChildren(legend(this.kinds));
    this.chart.before(this.legend);
    this.chart.after(this.status);
    const isListening = Lanes.loaded.has(this);
    Lanes.loaded.add(this);
    await this.show(0, largest(this.peers.map((peer) => peer.opening)));
    if (isListening) return;
    this.chart.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) this.show();
      else if ("xaxis.range[0]" in change)
        this.show(...this.chart.layout.xaxis.range.map((x) => x * this.unit));
    });
    this.chart.on("plotly_click", ({ points: [{ customdata }] }) => {
      const span = this.drawn[customdata];
      const lane = this.lanes.findIndex(([ipu]) => ipu === span.ipu);
      this.choose(lane, this.lanes[lane][1].indexOf(span));
      this.onClick?.(span);
    });
  }

  press(event) {
    if (!this.lanes.length || event.altKey || event.ctrlKey || event.metaKey) return;
    const zoom = { "+": 1 / 3, "=": 1 / 3, "-": 3 }[event.key];
    if (zoom) return this.move(zoom);
    const indexAt = (lane, time) => {
      const index = this.lanes[lane][1].findLastIndex((span) => span.start <= time);
      return Math.max(0, index);
    };
    const { lane, index } = this.cursor ?? { lane: 0, index: indexAt(0, this.from) };
    const spans = this.lanes[lane][1];
    const along = (count) => [lane, clamp(index + count, 0, spans.length - 1)];
    const across = (other) => (this.lanes[other] ? [other, indexAt(other, spans[index].start)] : along(0));
    const [one, leap] = [this.cursor ? 1 : 0, Math.ceil(spans.length / 20)];
    const place = {
      ArrowLeft: along(-one),
      ArrowRight: along(one),
      ArrowUp: across(lane - one),
      ArrowDown: across(lane + one),
      PageUp: along(-leap),
      PageDown: along(leap),
      Home: along(-Infinity),
      End: along(Infinity),
      Enter: along(0),
    }[event.key];
    if (!place) return;
    event.preventDefault();
    this.choose(...place);
    if (event.key === "Enter") this.onClick?.(spans[index]);
  }

  /** Outlines a span, says what it is, and brings it into view. */
  choose(lane, index) {
    const span = this.lanes[lane][1][index];
    this.cursor = { lane, index, span };
    this.status.textContent = [this.names[span.ipu], ...this.describe(span)].filter(Boolean).join(" · ");
    const width = this.to - this.from;
    const from = this.shows(span) ? this.from : clamp(span.start - width / 2, 0, this.end - width);
    return this.show(from, from + width);
  }

  shows(span) {
    return span && span.stop > this.from && span.start < this.to;
  }

  /** Zooms by a factor, about the chosen bar if that is in view, or moves by a share of the view. */
  move(factor, shift = 0) {
    const { start = 0, stop = Infinity } = !shift && this.shows(this.cursor?.span) ? this.cursor.span : {};
    const middle = (Math.max(start, this.from) + Math.min(stop, this.to)) / 2;
    const width = clamp((this.to - this.from) * factor, 1000, this.end);
    const from = clamp(middle + (shift - 0.5) * width, 0, this.end - width);
    return this.show(from, from + width);
  }

  controls() {
    return [
      ["←", "Earlier", 1, -0.5],
      ["→", "Later", 1, 0.5],
      ["−", "Zoom out", 3],
      ["+", "Zoom in", 1 / 3],
      ["All", "Show all", Infinity],
    ].map(([label, title, ...how]) => button(label, () => this.move(...how), { title, ariaLabel: title }));
  }

  show(from = 0, to = this.end) {
    return Promise.all(this.peers.map((peer) => peer.draw(from, to)));
  }

  draw(from, to) {
    const [suffix, scale] = timeUnit(to * PICOSECOND);
    const unit = scale / PICOSECOND;
    Object.assign(this, { from, to, unit, drawn: [] });
    const pixel = (to - from) / Math.max(200, this.chart.clientWidth - 70);
    const least = Math.max(2 * pixel, ((to - from) * this.lanes.length) / MOST_BARS);
    const lanePixels = this.lanes.length === 1 ? 80 : this.lanes.length > 8 ? 22 : 38;
    const bars = [];
    this.lanes.forEach(([, spans], lane) => {
      for (const group of groupsInView(spans, from, to, least)) {
        const [start, stop] = [Math.max(from, group.start), Math.min(to, group.stop)];
        const [alone, pixels] = [group.count === 1, (stop - start) / pixel];
        const shares = this.kinds
          .filter((kind) => group.kinds.has(kind))
          .map((kind) => [kind, group.kinds.get(kind) / (group.stop - group.start)]);
        const hovertext = alone
          ? tooltip(...this.describe(group.first))
          : tooltip(
              `${whole(group.count)} spans; zoom in to part them`,
              ...shares.map(([kind, share]) => `${kind} ${percent(share)}`),
            );
        const text = alone && pixels > 7 * group.first.label.length + 4 ? plain(group.first.label) : "";
        let base = -lane - 0.42;
        for (const [kind, share] of shares) {
          const box = { x: (start + stop) / 2 / unit, width: (stop - start) / unit, base, y: 0.84 * share };
          const border = alone && pixels > 6 ? 0.5 : 0;
          bars.push({ kind, border, ...box, text, hovertext, customdata: this.drawn.length });
          base += box.y;
        }
        this.drawn.push(group.first);
      }
    });
    const traces = this.kinds.map((kind) => {
      const own = bars.filter((bar) => bar.kind === kind);
      const column = (key) => own.map((bar) => bar[key]);
      const marker = { color: color(kind), line: { color: theme("card"), width: column("border") } };
      const columns = Object.fromEntries(BAR_COLUMNS.map((key) => [key, column(key)]));
      return { ...BAR_STYLE, name: plain(kind), marker, ...columns };
    });
    const band = (lane, half) => ({ type: "rect", y0: -lane - half, y1: -lane + half });
    const ground = { layer: "below", line: { width: 0 }, xref: "paper", x0: 0, x1: 1 };
    const shapes = this.lanes.map((_, lane) => ({
      ...band(lane, 0.42),
      ...ground,
      fillcolor: theme("lane"),
    }));
    if (this.cursor) {
      const { lane, span } = this.cursor;
      const line = { color: theme("ink"), width: 2 };
      shapes.push({ ...band(lane, 0.46), x0: span.start / unit, x1: span.stop / unit, line });
    }
    return plot(this.chart, traces, {
      height: 40 + lanePixels * this.lanes.length,
      barmode: "overlay",
      hovermode: "closest",
      margin: { l: 56, r: 14, t: 4, b: 26 },
      xaxis: {
        range: [from / unit, to / unit],
        dtick: roundStep((60 * pixel) / unit), // or a lone bar would have a lone tick
        ticksuffix: ` ${suffix}`,
        showgrid: false,
        ticks: "outside",
        tickcolor: theme("line"),
      },
      yaxis: {
        range: [0.5 - Math.max(1, this.lanes.length), 0.5],
        showgrid: false,
        tickvals: this.lanes.map((_, lane) => -lane),
        ticktext: this.lanes.map(([ipu]) => `${this.names[ipu]} `),
      },
      shapes,
    });
  }
}
