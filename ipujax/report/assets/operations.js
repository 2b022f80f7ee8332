// The table of operations: grouped, searched and sorted. With two reports, a row holds both.

const PAGE_ROWS = 25;
const TEXT_COLUMNS = { name: "Operation", scope: "Module", source: "Source" };
const GROUPINGS = [
  ["By module and line", ["name", "scope", "source"]],
  ["By source line", ["name", "source"]],
  ["By module", ["scope"]],
  ["By operation", ["name"]],
];

/** Rows of the operations that match every word, with totals for each report. */
function operationRows(reports, keys, words) {
  const rows = new Map();
  reports.forEach((report, side) => {
    for (const [name, scope, source, calls, seconds, compute, flops] of report.operations) {
      const texts = { name, scope, source };
      const searched = `${name} ${scope} ${source}`.toLowerCase();
      if (!words.every((word) => searched.includes(word))) continue;
      const id = JSON.stringify(keys.map((key) => texts[key]));
      if (!rows.has(id))
        rows.set(id, {
          ...texts,
          totals: reports.map(() => ({ calls: 0, seconds: 0, compute: 0, flops: 0 })),
        });
      for (const [key, value] of Object.entries({ calls, seconds, compute, flops }))
        rows.get(id).totals[side][key] += value;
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
  const busy = sum(reports[0].operations.map((operation) => operation[4]));
  const numbers = numberColumns(reports, busy);
  const texts = Object.entries(TEXT_COLUMNS).map(([key, title]) => ({
    key,
    title,
    value: (row) => row[key],
    show: String,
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
  const [table, count] = [el("table"), el("p.hint.count")];
  const more = button("Show more", () => draw(shown * 4));
  const collator = new Intl.Collator("en", { numeric: true }); // layer_2 comes before layer_10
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
    const columns = [...texts.filter(({ key }) => keys.includes(key)), ...numbers];
    if (!columns.includes(order)) [order, descending] = [numbers.find((column) => column.sorts), true];
    const rows = operationRows(reports, keys, search.value.toLowerCase().split(/\s+/));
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
    const totals = reports.map((_, side) => duration(sum(rows.map((row) => row.totals[side].seconds))));
    count.textContent = rows.length
      ? `${whole(Math.min(shown, rows.length))} of ${whole(rows.length)} rows, which take ${totals.join(" and ")} in all`
      : "No operation matches.";
    more.hidden = rows.length <= shown;
  }

  search.oninput = grouping.onchange = () => draw(PAGE_ROWS);
  parent.append(
    el(
      "div.card",
      head("Busy time", "in one step, summed over the IPUs of one replica", search, grouping),
      el("div.scroll", table),
      el("div.head.more", more, count),
    ),
  );
  draw(PAGE_ROWS);
}
