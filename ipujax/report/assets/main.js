// Inflates Plotly and the data, then draws the parts from the top down, a column for each report.

function inflate(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

function addSection(title, isHeaded = true) {
  const section = Object.assign(el("section", isHeaded && el("h2", title)), {
    id: title.toLowerCase(),
    ariaLabel: title,
    tabIndex: -1,
  });
  document.querySelector("main").append(section);
  // Not a link: in a notebook's frame, a link to "#memory" would load the notebook.
  const visit = () => {
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
  document.querySelector("nav").append(button(title, visit));
  return section;
}

const [source, packed] = await Promise.all([inflate("packed-plotly"), inflate("packed-data")]);
document.head.append(el("script", source));
const { reports, names, comparison } = JSON.parse(packed);
document.title = `${names.join(" and ") || reports[0].system.name} · ipujax profile`;
document.getElementById("status").remove();
document.querySelector("main").classList.toggle("pair", Boolean(comparison));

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
  for (const column of columns) {
    // like parts of two reports stand next to each other
    column.style.setProperty("--rows", column.children.length);
    column.classList.toggle(
      "aligned",
      columns.every((other) => other.children.length === column.children.length),
    );
  }
  await new Promise((resolve) => setTimeout(resolve)); // lets the browser paint what is there
}
showOperations(addSection("Operations"), reports);
document.body.dataset.ready = "true";
