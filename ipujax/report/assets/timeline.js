// Time: the pipeline's schedule, and the supersteps of one section. Both are lanes of spans.

function superstepSpans({ timeline, supersteps, strings }, section) {
  return timeline.spans[section].flatMap(([step, ipu, start]) =>
    Object.entries(timeline.kinds)
      .filter(([, lengths]) => lengths[step])
      .map(([kind, lengths]) => ({
        step,
        ipu,
        kind,
        start,
        stop: (start += lengths[step]),
        label: kind === "sync" || kind === "exchange" ? "" : strings[supersteps.name[step]],
      })),
  );
}

/** The time that no superstep holds, drawn at the end on each IPU that works. */
function hostWaits({ timeline: { runs, working, host_wait: wait } }) {
  const kind = "waiting for the host";
  const ipus = wait ? new Set(runs.map(([, ipu]) => ipu)) : [];
  return [...ipus].map((ipu) => ({
    ipu,
    kind,
    label: kind,
    start: working,
    stop: working + wait,
    section: null,
    microBatch: null,
  }));
}

function describeSuperstep({ supersteps, strings }, { step, kind, start, stop }) {
  if (step === undefined) return [kind, duration((stop - start) * PICOSECOND)];
  const text = (key) => strings[supersteps[key][step]];
  const trips = supersteps.trips[step];
  return [
    text("name"),
    `${kind} ${duration((stop - start) * PICOSECOND)}${trips > 1 ? ` over ${whole(trips)} trips` : ""}`,
    text("scope"),
    text("source"),
    text("results"),
    `superstep ${whole(step)}, on ${whole(supersteps.tiles[step])} tiles`,
  ];
}

function kindOfTransfer(section, isHostCall) {
  return "before_slot" in section ? "streaming" : isHostCall ? "host" : "update";
}

function scheduleSpans({ timeline, sections, host_calls: hostCalls, pipeline: { slots, training } }) {
  const kinds = slots.map(({ stage }, task) => {
    const [first, last] = [
      slots.findIndex((s) => s.stage === stage),
      slots.findLastIndex((s) => s.stage === stage),
    ];
    return training && first === last ? "forward and backward" : task === first ? "forward" : "backward";
  });
  const stalls = timeline.stalls.map(([ipu, start, stop, kind]) => ({
    section: null,
    ipu,
    start,
    stop,
    microBatch: null,
    kind: "waiting for copies",
    label: `waiting for copies: ${kind}`,
  }));
  const runs = timeline.runs
    .filter(([, , start, stop]) => stop > start)
    .map(([section, ipu, start, stop, microBatch, folded]) => ({
      section,
      ipu,
      start,
      stop,
      microBatch,
      kind: folded
        ? "more of the same"
        : (kinds[section] ?? kindOfTransfer(sections[section], hostCalls[section])),
      label: folded ? `${whole(folded)} more micro-batches` : String(microBatch ?? sections[section].name),
    }));
  return [...runs, ...stalls].sort((a, b) => a.start - b.start);
}

/** The waits of the busiest IPU until the last micro-batch is through: what the verdict counts as the bubble. */
function bubbleSpans({ pipeline, timeline }, spans) {
  const work = new Map();
  const stalled = (task) => (pipeline.slots[task].stalls ?? []).reduce((a, b) => a + b, 0) / PICOSECOND;
  const ownPicoseconds = (task) => (timeline.spans[task].at(-1)?.[3] ?? 0) - stalled(task);
  pipeline.slots.forEach(({ ipu }, task) => work.set(ipu, (work.get(ipu) ?? 0) + ownPicoseconds(task)));
  const [[ipu]] = [...work].sort(([, a], [, b]) => b - a);
  const microBatches = spans.filter(({ section, microBatch }) => microBatch !== null || section === null);
  const busy = microBatches.filter((span) => span.ipu === ipu);
  const starts = [...busy.map(({ start }) => start), largest(microBatches.map(({ stop }) => stop))];
  return starts
    .map((stop, i) => ({
      ipu,
      kind: "bubble",
      label: "bubble",
      start: busy[i - 1]?.stop ?? 0,
      stop,
      section: null,
      microBatch: null,
    }))
    .filter(({ start, stop }) => stop > start);
}

async function showSchedule(chart, controls, report, onSection) {
  const { pipeline, sections, timeline } = report;
  const spans = scheduleSpans(report);
  const describe = ({ section, microBatch, label, start, stop }) => [
    sections[section]?.name ?? label,
    microBatch !== null && `micro-batch ${whole(microBatch)}`,
    duration((stop - start) * PICOSECOND),
  ];
  const lanes = new Lanes(
    chart,
    report.ipu_names,
    describe,
    ({ section }) => section !== null && onSection(section),
  );
  const inTasks = spans.filter(({ microBatch }) => microBatch !== null);
  const drained = largest(inTasks.map(({ stop }) => stop));
  const bubble = report.is_phased ? [] : bubbleSpans(report, spans);
  // A long step opens on its first micro-batches, where the shape of the schedule shows.
  const shown = Math.max(4, Math.ceil((2.5 * pipeline.slots.length) / pipeline.period));
  const opening = report.is_phased
    ? inTasks.find(({ section }) => section === 4)?.start
    : pipeline.micro_batches > 2 * shown && inTasks.find(({ microBatch }) => microBatch === shown)?.start;
  if (opening) {
    controls.append(
      button("Start", () => lanes.show(0, opening)),
      button("End", () => lanes.show(drained - opening, lanes.end)),
    );
  }
  controls.append(...lanes.controls());
  const all = [...spans, ...bubble, ...hostWaits(report)].sort((a, b) => a.start - b.start);
  await lanes.load(all, timeline.host_wait ? undefined : opening);
}

async function showTimeline(parent, report) {
  const { pipeline, sections, timeline } = report;
  const [schedule, chart, controls] = [el("div.schedule"), el("div.supersteps"), el("div.controls")];
  const lanes = new Lanes(chart, report.ipu_names, (span) => describeSuperstep(report, span));
  const lengths = timeline.spans.map((spans) => Math.max(0, largest(spans.map((span) => span[3]))));
  const picker = el(
    "select",
    sections.map(({ name }, i) => option(`${name}, ${duration(lengths[i] * PICOSECOND)}`, i)),
  );
  const waits = pipeline ? [] : hostWaits(report); // without a schedule, this chart is the whole step
  const choose = (section) => lanes.load([...superstepSpans(report, (picker.value = section)), ...waits]);
  schedule.ariaLabel = "Schedule";
  chart.ariaLabel = "Supersteps";
  Object.assign(picker, {
    ariaLabel: "Section",
    hidden: sections.length < 2,
    onchange: () => choose(Number(picker.value)),
  });
  if (pipeline) {
    const title = report.is_phased ? "Phases" : "Pipeline";
    parent.append(
      el(
        "div.card",
        head(
          title,
          "Numbers are micro-batches; gaps are idle. Click a bar, or press Enter on it, to see its supersteps.",
          controls,
        ),
        schedule,
      ),
    );
    await showSchedule(schedule, controls, report, choose);
  }
  parent.append(
    el(
      "div.card",
      head(
        "Supersteps",
        "Drag to zoom; double-click to see all. Arrow keys step through them.",
        picker,
        ...lanes.controls(),
      ),
      chart,
    ),
  );
  const costs = lengths.map((length, i) => (report.host_calls[i] ? 0 : length * sections[i].runs));
  await choose(costs.indexOf(largest(costs)));
}
