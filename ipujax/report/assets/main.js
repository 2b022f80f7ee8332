// Draws the parts of a profile from the top down, with a column for each report.

function addSection(title, isHeaded = true) {
  const properties = { id: title.toLowerCase(), ariaLabel: title, tabIndex: -1 };
  const section = main.appendChild(elWith(properties, "section", isHeaded && el("h2", title)));
  // Not a link: in a notebook's frame, a link to "#memory" would load the notebook.
  const visit = () => {
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
  document.querySelector("nav").append(button(title, visit));
  return section;
}

const { reports, names, comparison } = content;
document.title = `${names.join(" and ") || reports[0].system.name} · ipujax profile`;
main.classList.toggle("pair", Boolean(comparison));

if (comparison) showComparison(addSection("Comparison"), comparison, names);
for (const [title, show] of [
  ["Verdict", showVerdict],
  ["Memory", showMemory],
  ["Timeline", showTimeline],
]) {
  const columns = reports.map((_, side) =>
    el("div.stack", comparison && el("div.owner", `${"AB"[side]}: ${names[side]}`)),
  );
  addSection(title, show !== showVerdict || Boolean(comparison)).append(el("div.columns", columns));
  for (const [side, report] of reports.entries()) await show(columns[side], report, reports);
  // Like parts of two reports stand next to each other.
  const isAligned = new Set(columns.map((column) => column.children.length)).size === 1;
  for (const column of columns) {
    column.style.setProperty("--rows", column.children.length);
    column.classList.toggle("aligned", isAligned);
  }
  await new Promise((resolve) => setTimeout(resolve)); // lets the browser paint what is there
}
showOperations(addSection("Operations"), reports);
document.body.dataset.ready = "true";
