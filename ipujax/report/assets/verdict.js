// The answer, before the evidence: fit, speed, what bounds the step, and what to try.

const MEANINGS = new Map(
  Object.entries({
    compute: "tiles computing",
    exchange: "moving data between tiles",
    sync: "tiles synchronising",
    links: "moving data between IPUs",
    host: "the host's call, or its copies",
    streaming: "moving data to and from Streaming Memory",
    idle: "IPUs waiting for each other",
  }),
);

/** The card of a pipeline's stages or, if they run in phases, of the parts of its step. */
function stagesCard({ stages, phases, is_phased: isPhased, mesh_ipus: meshIpus }) {
  const tabled = (title, hint, ...parts) =>
    el("div.card.stages", head(title, hint), el("div.scroll", table(...parts)));
  if (isPhased) {
    const rows = Object.entries(phases).map(([part, seconds]) => [part, duration(seconds)]);
    return tabled("The step", "over all phases", ["text", "number"], ["Part", "Time"], rows);
  }
  const slowest = largest(stages.map(([, , , seconds]) => seconds));
  const rows = stages.map(([stage, ipu, bytes, seconds]) => {
    return [stage, ipu * meshIpus, size(bytes), [duration(seconds), meter(seconds / slowest || 0)]];
  });
  const headings = ["Stage", "IPU", "Fullest tile", "Micro-batch"];
  return tabled(
    "Stages",
    "with the time of one micro-batch in each",
    Array(4).fill("number"),
    headings,
    rows,
  );
}

async function showVerdict(parent, report, reports) {
  const [ipu, tile, peak] = report.fullest;
  const capacity = report.system.tile_bytes;
  const [bound, boundShare] = report.shares[0];
  const stat = (label, value, hint, isBad) =>
    el("div.card", el("p.hint", label), el(isBad ? "b.bad" : "b", value), el("p.hint", hint));
  const list = (lines) => el("ul", each("li", lines));
  const shares = new Map(report.shares);
  const chart = el("div.phases");
  const [streamed, available] = [report.streaming_bytes, report.system.streaming_bytes];
  const longest = largest(reports.map((other) => other.step_seconds));
  const cause = bound === "host" && report.host_cause ? `mostly ${report.host_cause}` : MEANINGS.get(bound);
  const proviso = report.fits ? "" : ", with enough memory";
  const fill = report.fits ? `${percent(peak / capacity)} full` : `${size(capacity - peak)} spare`;
  const scope = `mean over the IPUs in use${reports.length > 1 ? "; A and B on one scale" : ""}`;
  const details = Object.entries(report.details).flatMap(([label, value]) => [
    el("dt", label),
    el("dd", value),
  ]);
  parent.append(
    el(report.verdict === "fits" ? "h1" : report.fits ? "h1.doubtful" : "h1.bad", report.headline),
    el(
      "div.figures",
      streamed > available &&
        stat(
          "Streaming Memory",
          `${size(streamed - available)} too much`,
          `${size(streamed)} of ${size(available)} a machine`,
          true,
        ),
      stat(
        report.fits || peak > capacity ? "Fullest tile" : "Tiles fit",
        peak > capacity ? `${size(peak - capacity)} too much` : fill,
        `${size(peak)} of ${size(capacity)}, ${report.ipu_names[ipu]} tile ${tile}`,
        peak > capacity || report.verdict === "doubtful",
      ),
      stat(`Throughput${proviso}`, report.throughput || report.rate, report.throughput && report.rate),
      stat(
        `Modeled step${proviso}`,
        duration(report.step_seconds),
        report.likely_step && `on real IPUs ${report.likely_step}`,
      ),
      boundShare > 0 && stat("Bound by", `${bound} ${percent(boundShare)}`, cause),
    ),
    el(
      "div.halves",
      card(
        ["Where the time goes", scope],
        chart,
        legend(
          [...shares.keys()].filter((kind) => shares.get(kind) > 0.005),
          (kind) => `${kind} ${percent(shares.get(kind))}`,
        ),
        el("dl", details),
      ),
      el(
        "div.card.advice",
        head("What to try next", ""),
        report.advice.length
          ? list(report.advice)
          : el("p.hint", "No option stands out. The costliest operations are listed below."),
        report.notes.length > 0 && [el("h3", "Notes"), list(report.notes)],
      ),
      report.stages.length > 1 && stagesCard(report),
    ),
  );
  const bars = report.shares
    .filter(([, share]) => share > 0)
    .map(([kind, share]) => ({
      type: "bar",
      orientation: "h",
      x: [report.seconds[kind]],
      y: [0],
      marker: { color: color(kind) },
      hoverinfo: "text",
      hovertext: tooltip(`${kind} ${percent(share, 1)}`, duration(report.seconds[kind]), MEANINGS.get(kind)),
    }));
  await plot(chart, bars, {
    height: 24,
    barmode: "stack",
    bargap: 0,
    hovermode: "closest",
    margin: { l: 0, r: 0, t: 0, b: 4 },
    xaxis: { visible: false, range: [0, longest || 1], fixedrange: true },
    yaxis: { visible: false },
  });
}

function showComparison(parent, { headline, notes, tables }, names) {
  const tabled = ([heading, rows]) => {
    const columns = rows.some((row) => row[3]) ? 4 : 3;
    const [headings, ...body] = [[heading, "A", "B", "change"], ...rows].map((row) => row.slice(0, columns));
    return el("div.card.scroll", table(["text", "number", "number", "number"], headings, body));
  };
  parent.append(
    el("p.faster", headline),
    ...notes.map((note) => el("p.hint", `${note}.`)),
    el("p.owner", `A: ${names[0]}`, el("br"), `B: ${names[1]}`),
    el("div.halves.always", Object.entries(tables).map(tabled)),
  );
}
