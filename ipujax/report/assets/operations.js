// The table of operations: grouped, searched and sorted. With two reports, a row holds both.

const PAGE_ROWS = 25;
const TEXT_COLUMNS = { name: "Operation", scope: "Module", source: "Source" };
const GROUPINGS = [
  ["By module and line", ["name", "scope", "source"]],
  ["By source line", ["name", "source"]],
  ["By module", ["scope"]],
  ["By operation", ["name"]],
];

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
      const id = JSON.stringify(keys.map((key) => texts[key]));
      if (!rows.has(id)) rows.set(id, { ...texts, totals: noTotals(reports.length) });
      addTotals([rows.get(id).totals[side]], [{ calls, seconds, compute, flops }]);
    }
  });
  return [...rows.values()];
}

/** Each has a `title`, a `value` to sort by, and a way to `show` it. The first in `sorts` is the opening order. */
function numberColumns(reports, busy) {
  const column = (title, value, show, sorts) => ({
    title,
    value: ({ totals }) => value(...totals),
    show,
    sorts,
    isNumber: true,
  });
  if (reports.length > 1) {
    return [
      column("Calls in A", (a) => a.calls, whole),
      column("Calls in B", (_, b) => b.calls, whole),
      column("Time in A", (a) => a.seconds, duration, true),
      column("Time in B", (_, b) => b.seconds, duration),
      column(
        "Change",
        (a, b) => b.seconds - a.seconds,
        (change) => (change > 0 ? "+" : "") + duration(change),
      ),
    ];
  }
  return [
    column("Calls", (t) => t.calls, whole),
    column("Computing", (t) => t.compute / t.seconds || 0, percent),
    column(
      "TFLOP/s",
      (t) => (t.seconds ? t.flops / t.seconds / 1e12 : 0),
      (rate) => (rate >= 0.01 ? figure(rate) : rate ? "<0.01" : ""),
    ),
    column("Time", (t) => t.seconds, duration, true),
    column(
      "Share",
      (t) => t.seconds / busy || 0,
      (share) => [percent(share, 1), Object.assign(el("meter"), { value: share })],
    ),
  ];
}

function showOperations(parent, reports) {
  const busy = reports.map((report) => sum(report.operations.map((operation) => operation[4])));
  const numbers = numberColumns(reports, busy[0]);
  const firstTime = numbers.findIndex((column) => column.sorts);
  const [counts, times] = [numbers.slice(0, firstTime), numbers.slice(firstTime)];
  const isNarrow = matchMedia("(max-width: 600px)").matches; // the last columns must be scrolled to
  const texts = Object.entries(TEXT_COLUMNS).map(([key, title]) => ({
    key,
    title,
    value: (row) => row[key],
    show: wrappable,
  }));
  const search = Object.assign(el("input"), {
    type: "search",
    placeholder: "Search operations, modules and lines",
    ariaLabel: "Search",
  });
  const grouping = Object.assign(
    el(
      "select",
      GROUPINGS.map(([label], i) => option(label, i)),
    ),
    { ariaLabel: "Grouping" },
  );
  const [table, count] = [el("table"), Object.assign(el("p.count"), { role: "status" })];
  const more = button("Show more", () => draw(shown * 4));
  const collator = new Intl.Collator("en", { numeric: true }); // layer_2 comes before layer_10
  const stages = new Set(reports.flatMap((report) => report.operations.map((operation) => operation[7])));
  const stage = Object.assign(
    el(
      "select",
      option("All stages", ""),
      [...stages].sort(collator.compare).map((name) => option(name, name)),
    ),
    { ariaLabel: "Stage", hidden: stages.size < 2 },
  );
  const matching = (keys) =>
    operationRows(reports, keys, search.value.toLowerCase().split(/\s+/), stage.value);
  const listed = el("p.hint");
  let [order, descending, shown] = [numbers.find((column) => column.sorts), true, PAGE_ROWS];

  function heading(column) {
    const cell = el(
      column.isNumber ? "th.number" : "th",
      button(column.title, () => {
        descending = column === order ? !descending : Boolean(column.isNumber);
        order = column;
        draw(shown);
        table.querySelector("[aria-sort] button").focus();
      }),
    );
    if (column === order) cell.ariaSort = descending ? "descending" : "ascending";
    return cell;
  }

  function draw(limit) {
    shown = limit;
    const keys = GROUPINGS[grouping.value][1];
    const names = texts.filter(({ key }) => keys.includes(key));
    const columns = isNarrow ? [...names, ...times, ...counts] : [...names, ...numbers];
    if (!columns.includes(order)) [order, descending] = [numbers.find((column) => column.sorts), true];
    const rows = matching(keys);
    const compare = order.isNumber ? (a, b) => a - b : collator.compare;
    rows.sort((a, b) => (descending ? -1 : 1) * compare(order.value(a), order.value(b)));
    table.replaceChildren(
      el("thead", el("tr", columns.map(heading))),
      el(
        "tbody",
        rows.slice(0, shown).map((row) =>
          el(
            "tr",
            columns.map((column) => el(column.isNumber ? "td.number" : "td", column.show(column.value(row)))),
          ),
        ),
      ),
    );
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
  const cards = el(
    "div.stack",
    el(
      "div.card",
      head("Busy time", "in one step, summed over the IPUs of one replica", search, stage),
      count,
    ),
  );
  const drawModules = showModules(cards, reports.length, times);
  cards.append(
    el(
      "div.card.listing",
      head("By operation", "Click a heading to sort.", grouping),
      el("div.scroll", table),
      el("div.head.more", more, listed),
    ),
  );
  parent.append(cards);
  filter();
}
