// Time: the pipeline's schedule, and the supersteps of one section. Both are lanes of spans.

function superstepSpans({ timeline, supersteps, strings }, section) {
  return timeline.spans[section].flatMap(([step, ipu, start]) =>
    Object.entries(timeline.phases)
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

function describeSuperstep({ supersteps, strings }, { step, kind, start, stop }) {
  const text = (key) => strings[supersteps[key][step]];
  const trips = supersteps.trips[step];
  return tooltip(
    text("name"),
    `${kind} ${duration((stop - start) * PICOSECOND)}${trips > 1 ? ` over ${whole(trips)} trips` : ""}`,
    text("scope"),
    text("source"),
    text("results"),
    `superstep ${whole(step)}, on ${whole(supersteps.tiles[step])} tiles`,
  );
}

function kindOfTransfer(section) {
  return "before_slot" in section ? "streaming" : section.name === "host's call" ? "host" : "update";
}

function scheduleSpans({ timeline, sections, pipeline: { slots, training } }) {
  const kinds = slots.map(({ stage }, slot) => {
    const [first, last] = [
      slots.findIndex((s) => s.stage === stage),
      slots.findLastIndex((s) => s.stage === stage),
    ];
    return training && first === last ? "forward and backward" : slot === first ? "forward" : "backward";
  });
  return timeline.runs
    .filter(([, , start, stop]) => stop > start)
    .map(([section, ipu, start, stop, piece, folded]) => ({
      section,
      ipu,
      start,
      stop,
      piece,
      kind: folded ? "more of the same" : (kinds[section] ?? kindOfTransfer(sections[section])),
      label: folded ? `${whole(folded)} more pieces` : String(piece ?? sections[section].name),
    }));
}

async function showSchedule(chart, controls, report, onSection) {
  const { pipeline, sections } = report;
  const spans = scheduleSpans(report);
  const describe = ({ section, piece, label, start, stop }) =>
    tooltip(
      sections[section]?.name ?? label,
      piece !== null && `piece ${whole(piece)}`,
      duration((stop - start) * PICOSECOND),
    );
  const lanes = new Lanes(chart, report.ipu_names, describe, ({ section }) => section !== null && onSection(section));
  const inSlots = spans.filter(({ piece }) => piece !== null);
  const filled = inSlots.find(({ section }) => section === pipeline.slots.length - 1)?.start ?? 0;
  const draining = inSlots.findLast(({ section }) => section === 0)?.stop ?? 0;
  const drained = largest(inSlots.map(({ stop }) => stop));
  const bubble =
    filled <= draining
      ? [
          ["bubble: filling", 0, filled],
          ["bubble: draining", draining, drained],
        ]
      : [["bubble: too few pieces to fill the pipeline", 0, drained]];
  // A long step opens on its first pieces, where the shape of the schedule shows.
  const shown = Math.max(4, Math.ceil((2.5 * pipeline.slots.length) / pipeline.period));
  const opening =
    pipeline.schedule === "phased"
      ? inSlots.find(({ section }) => section === 4)?.start
      : pipeline.micro_batches > 2 * shown && inSlots.find(({ piece }) => piece === shown)?.start;
  if (opening) {
    controls.append(
      button("Start", () => lanes.show(0, opening)),
      button("End", () => lanes.show(drained - opening, lanes.end)),
    );
  }
  controls.append(...lanes.controls());
  await lanes.load(spans, {
    view: opening ? [0, opening] : undefined,
    bands: pipeline.period < pipeline.slots.length && pipeline.schedule !== "continuous" ? bubble : [],
  });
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
  const choose = (section) => lanes.load(superstepSpans(report, (picker.value = section)));
  Object.assign(picker, {
    ariaLabel: "Section",
    hidden: sections.length < 2,
    onchange: () => choose(Number(picker.value)),
  });
  if (pipeline) {
    const title = pipeline.schedule === "phased" ? "Phases" : "Pipeline";
    parent.append(
      el(
        "div.card",
        head(title, "Numbers are pieces; gaps are idle. Click a bar to see its supersteps.", controls),
        schedule,
      ),
    );
    await showSchedule(schedule, controls, report, choose);
  }
  parent.append(
    el(
      "div.card",
      head("Supersteps", "Drag to zoom; double-click to see all.", picker, ...lanes.controls()),
      chart,
    ),
  );
  const costs = lengths.map((length, i) => length * sections[i].runs);
  await choose(costs.indexOf(largest(costs)));
}
