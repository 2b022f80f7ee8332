// The table of operations: grouped, searched and sorted. With two reports, a row holds both.

const PAGE_ROWS = 25;
const TEXT_COLUMNS = Object.entries({ name: "Operation", scope: "Module", source: "Source" }).map(
  ([key, title]) => ({ key, title, value: (row) => row[key], show: wrappable }),
);
const GROUPINGS = {
  "By operation, module and line": ["name", "scope", "source"],
  "By module and line": ["scope", "source"],
  "By source line": ["source"],
  "By module": ["scope"],
  "By operation": ["name"],
};

const noTotals = (sides) => range(sides).map(() => ({ calls: 0, seconds: 0, compute: 0, flops: 0 }));

function addTotals(totals, more) {
  more.forEach((added, side) => {
    for (const key in added) totals[side][key] += added[key];
  });
}

/** Rows of the operations that match every word, in one stage or in all, with totals for each report. */
function operationRows(reports, keys, words, onlyStage) {
  const rows = new Map();
  reports.forEach((report, side) => {
    for (const [name, scope, source, calls, seconds, compute, flops, stage] of report.operations) {
      const texts = { name, scope, source };
      const searched = `${name} ${scope} ${source}`.toLowerCase();
      if ((onlyStage && stage !== onlyStage) || !words.every((word) => searched.includes(word))) continue;
      // Operations without a line, such as the host's call, are told apart by their names.
      const id = JSON.stringify(keys.map((key) => texts[key] || name));
      if (!rows.has(id)) rows.set(id, { ...texts, names: [], totals: noTotals(reports.length) });
      const row = rows.get(id);
      row.names.push([name, seconds]);
      addTotals([row.totals[side]], [{ calls, seconds, compute, flops }]);
    }
  });
  return [...rows.values()].map((row) => {
    const [[costliest], ...others] = tally(row.names);
    return { ...row, name: others.length ? `${costliest} and ${others.length} more` : costliest };
  });
}

/** Each has a `title`, a `value` to sort by, and a way to `show` it. The first in `sorts` is the opening order. */
function numberColumns(reports, busy) {
  const column = (title, value, show, sorts) => {
    return { title, value: ({ totals }) => value(...totals), show, sorts, isNumber: true };
  };
  const signed = (change) => (change > 0 ? "+" : "") + duration(change);
  const rate = (teraflops) => (teraflops >= 0.01 ? figure(teraflops) : teraflops ? "<0.01" : "");
  const bar = (share) => [percent(share, 1), meter(share)];
  if (reports.length > 1) {
    return [
      column("Calls in A", (a) => a.calls, whole),
      column("Calls in B", (_, b) => b.calls, whole),
      column("Time in A", (a) => a.seconds, duration, true),
      column("Time in B", (_, b) => b.seconds, duration),
      column("Change", (a, b) => b.seconds - a.seconds, signed),
    ];
  }
  return [
    column("Calls", (t) => t.calls, whole),
    column("Computing", (t) => t.compute / t.seconds || 0, percent),
    column("TFLOP/s", (t) => (t.seconds ? t.flops / t.seconds / 1e12 : 0), rate),
    column("Time", (t) => t.seconds, duration, true),
    column("Share", (t) => t.seconds / busy || 0, bar),
  ];
}

function showOperations(parent, reports) {
  const busy = reports.map((report) => sum(report.operations.map((operation) => operation[4])));
  const numbers = numberColumns(reports, busy[0]);
  const times = numbers.slice(numbers.findIndex((column) => column.sorts));
  const placeholder = "Search operations, modules and lines";
  const search = elWith({ type: "search", placeholder, ariaLabel: "Search" }, "input");
  const grouping = select("Grouping", Object.keys(GROUPINGS));
  // Two plans may fuse a line's operations differently, so a comparison starts with whole lines.
  if (reports.length > 1) grouping.value = "By module and line";
  const [holder, count] = [el("div.scroll"), elWith({ role: "status" }, "p.count")];
  const more = button("Show more", () => draw(shown * 4));
  const collator = new Intl.Collator("en", { numeric: true }); // layer_2 comes before layer_10
  const stages = new Set(reports.flatMap((report) => report.operations.map((operation) => operation[7])));
  const stage = select("Stage", ["All stages", ...[...stages].sort(collator.compare)]);
  stage.hidden = stages.size < 2;
  const matching = (keys) =>
    operationRows(reports, keys, search.value.toLowerCase().split(/\s+/), stage.selectedIndex && stage.value);
  const listed = el("p.hint");
  let [order, descending, shown] = [times[0], true, PAGE_ROWS];

  const heading = (column) =>
    button(column.title, () => {
      descending = column === order ? !descending : Boolean(column.isNumber);
      order = column;
      draw(shown);
      holder.querySelector("[aria-sort] button").focus();
    });

  function draw(limit) {
    shown = limit;
    const keys = GROUPINGS[grouping.value];
    const isShown = ({ key }) => keys.includes(key) || (key === "name" && keys.includes("source"));
    const columns = [...TEXT_COLUMNS.filter(isShown), ...numbers];
    if (!columns.includes(order)) [order, descending] = [times[0], true];
    const rows = matching(keys);
    const compare = order.isNumber ? (a, b) => a - b : collator.compare;
    rows.sort((a, b) => (descending ? -1 : 1) * compare(order.value(a), order.value(b)));
    const kinds = columns.map((column) => (column.isNumber ? "number" : "text"));
    const cells = rows.slice(0, shown).map((row) => columns.map((column) => column.show(column.value(row))));
    holder.replaceChildren(table(kinds, columns.map(heading), cells));
    holder.querySelectorAll("th")[columns.indexOf(order)].ariaSort = descending ? "descending" : "ascending";
    listed.textContent = `${whole(Math.min(shown, rows.length))} of ${whole(rows.length)} rows`;
    more.hidden = rows.length <= shown;
  }

  function filter() {
    const rows = matching(["scope"]);
    const shares = reports.map((_, side) => {
      const seconds = sum(rows.map((row) => row.totals[side].seconds));
      const owner = reports.length > 1 ? ` in ${"AB"[side]}` : "";
      return `${duration(seconds)}${owner}, ${percent(seconds / busy[side], 1)} of the busy time`;
    });
    count.textContent = rows.length ? `These operations take ${shares.join("; ")}.` : "No operation matches.";
    drawModules(rows);
    draw(PAGE_ROWS);
  }

  search.oninput = stage.onchange = filter;
  grouping.onchange = () => draw(PAGE_ROWS);
  const hint = "in one step, summed over the IPUs of one replica";
  const cards = parent.appendChild(el("div.stack", card(["Busy time", hint, search, stage], count)));
  const drawModules = showModules(cards, reports.length, times);
  const title = head("By operation", "Click a heading to sort.", grouping);
  cards.append(el("div.card.listing", title, holder, el("div.head.more", more, listed)));
  filter();
}
