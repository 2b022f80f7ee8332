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

/** A span in which an IPU runs no section. */
function waitSpan(kind, ipu, start, stop, label = kind) {
  return { kind, ipu, start, stop, label, section: null, microBatch: null };
}

/** The time that no superstep holds, drawn at the end on each IPU that works. */
function hostWaits({ timeline: { runs, working, host_wait: wait } }) {
  const ipus = wait ? new Set(runs.map(([, ipu]) => ipu)) : [];
  return [...ipus].map((ipu) => waitSpan("waiting for the host", ipu, working, working + wait));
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
  const stages = slots.map(({ stage }) => stage);
  const kinds = stages.map((stage, task) => {
    const [first, last] = [stages.indexOf(stage), stages.lastIndexOf(stage)];
    return training && first === last ? "forward and backward" : task === first ? "forward" : "backward";
  });
  const stalls = timeline.stalls.map(([ipu, start, stop, kind]) =>
    waitSpan("waiting for copies", ipu, start, stop, `waiting for copies: ${kind}`),
  );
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
  const stalled = (task) => sum(pipeline.slots[task].stalls ?? []) / PICOSECOND;
  const [[ipu]] = tally(pipeline.slots.map(({ ipu }, task) => [ipu, timeline.lengths[task] - stalled(task)]));
  const microBatches = spans.filter(({ section, microBatch }) => microBatch !== null || section === null);
  const busy = microBatches.filter((span) => span.ipu === ipu);
  const starts = [...busy.map(({ start }) => start), largest(microBatches.map(({ stop }) => stop))];
  return starts
    .map((stop, i) => waitSpan("bubble", ipu, busy[i - 1]?.stop ?? 0, stop))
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
  const open = ({ section }) => section !== null && onSection(section);
  const lanes = new Lanes(chart, report.ipu_names, describe, open);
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
  const chart = elWith({ ariaLabel: "Supersteps" }, "div.supersteps");
  const lanes = new Lanes(chart, report.ipu_names, (span) => describeSuperstep(report, span));
  const labels = sections.map(({ name }, i) => `${name}, ${duration(timeline.lengths[i] * PICOSECOND)}`);
  const picker = select("Section", labels);
  const waits = pipeline ? [] : hostWaits(report); // without a schedule, this chart is the whole step
  const choose = (section) =>
    lanes.load([...superstepSpans(report, (picker.selectedIndex = section)), ...waits]);
  picker.hidden = sections.length < 2;
  picker.onchange = () => choose(picker.selectedIndex);
  if (pipeline) {
    const [schedule, controls] = [elWith({ ariaLabel: "Schedule" }, "div.schedule"), el("div.controls")];
    const hint =
      "Numbers are micro-batches; gaps are idle. Click a bar, or press Enter on it, to see its supersteps.";
    parent.append(card([report.is_phased ? "Phases" : "Pipeline", hint, controls], schedule));
    await showSchedule(schedule, controls, report, choose);
  }
  const hint = "Drag to zoom; double-click to see all. Arrow keys step through them.";
  parent.append(card(["Supersteps", hint, picker, ...lanes.controls()], chart));
  const costs = timeline.lengths.map((length, i) => (report.host_calls[i] ? 0 : length * sections[i].runs));
  await choose(costs.indexOf(largest(costs)));
}
