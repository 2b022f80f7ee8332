// The tree of modules. Each holds the time of all those below it.

const OPEN_SHARE = 0.15; // a module with more of the time starts open

/** From rows by module. With `merges`, siblings whose names differ only in a last number are one. */
function moduleTree(rows, sides, merges) {
  const make = (path) => ({
    path,
    names: new Set(),
    children: new Map(),
    totals: noTotals(sides),
    own: noTotals(sides),
  });
  const root = make("");
  for (const { scope, totals } of rows) {
    let node = root;
    addTotals(root.totals, totals);
    for (const name of scope.split("/")) {
      const key = merges ? name.replace(/\d+$/, "*") : name;
      if (!node.children.has(key)) node.children.set(key, make(`${node.path}/${key}`));
      node = node.children.get(key);
      node.names.add(name);
      addTotals(node.totals, totals);
    }
    addTotals(node.own, totals);
  }
  return root;
}

/** Adds the tree's card, and gives a way to fill it with rows. */
function showModules(parent, sides, columns) {
  const holder = el("div.scroll");
  const merging = elWith({ type: "checkbox", checked: true, onchange: () => draw(rows) }, "input");
  const opened = new Map(); // by path, where the reader has chosen
  const seconds = ({ totals }) => largest(totals.map((total) => total.seconds));
  let rows;

  const line = (depth, label, totals) => [
    elWith({ style: `--depth: ${depth}` }, "div", label),
    ...columns.map((column) => column.show(column.value({ totals }))),
  ];

  function toggle(label, { path }, isOpen) {
    const flip = () => {
      opened.set(path, !isOpen);
      draw(rows);
      [...holder.querySelectorAll("button")].find(({ value }) => value === path).focus();
    };
    return button(label, flip, { value: path, ariaExpanded: String(isOpen) });
  }

  function lines(node, depth, all) {
    const children = [...node.children].sort(([, a], [, b]) => seconds(b) - seconds(a));
    const below = children.flatMap(([key, child]) => {
      const label = child.names.size > 1 ? `${key} × ${whole(child.names.size)}` : [...child.names][0];
      if (!child.children.size) return [line(depth, el("span", label), child.totals)];
      const isOpen = opened.get(child.path) ?? seconds(child) > OPEN_SHARE * all;
      return [
        line(depth, toggle(label, child, isOpen), child.totals),
        ...(isOpen ? lines(child, depth + 1, all) : []),
      ];
    });
    const hasOwn = node.own.some((total) => total.calls);
    return hasOwn ? [...below, line(depth, el("span.own", "its own operations"), node.own)] : below;
  }

  function draw(given) {
    rows = given;
    const root = moduleTree(rows, sides, merging.checked);
    const headings = ["Module", ...columns.map(({ title }) => title)];
    const kinds = ["text", ...columns.map(() => "number")];
    holder.replaceChildren(table(kinds, headings, lines(root, 0, seconds(root))));
  }

  const title = head(
    "By module",
    "each with all that it holds",
    el("label", merging, " Merge numbered layers"),
  );
  parent.append(el("div.card.modules", title, holder));
  return draw;
}
