// The peak of every tile.

/** All the IPUs in one heat map: a block of cells for each, with a gap for its label. Gives a way to mark a tile. */
async function plotTiles(chart, report, reports) {
  const peaks = report.replica_peak_bytes;
  const { tiles, tile_bytes: capacity } = report.system;
  const pixels = (chart.clientWidth || 1000) - 80;
  const labelled = Math.max(1, Math.floor(pixels / 110)); // blocks with space for a label
  const across = Math.min(peaks.length, labelled, (peaks.length > 8 ? 8 : 4) / reports.length);
  const ideal = Math.min(tiles, Math.sqrt(tiles * Math.max(1.44, 5.75 / across / reports.length)));
  const width =
    range(tiles + 1).find((n) => tiles % n === 0 && n > 0.9 * ideal && n < 1.2 * ideal) ?? Math.ceil(ideal);
  const height = Math.ceil(tiles / width);
  const gap = Math.max(1, Math.round(width / 20));
  const columns = across * (width + gap) - gap;
  const cellPixels = clamp(pixels / columns, 1, 28);
  const label = Math.ceil(22 / cellPixels);
  const rows = Math.ceil(peaks.length / across) * (height + label);
  const place = (ipu, tile) => [
    (ipu % across) * (width + gap) + (tile % width),
    Math.floor(ipu / across) * (height + label) + label + Math.floor(tile / width),
  ];
  const [z, owners] = [0, 1].map(() => range(rows).map(() => Array(columns).fill(null)));
  peaks.forEach((row, ipu) =>
    row.forEach((bytes, tile) => {
      const [x, y] = place(ipu, tile);
      z[y][x] = bytes / capacity;
      owners[y][x] = [ipu, tile, size(bytes), report.ipu_names[ipu]];
    }),
  );
  // One scale for every report on the page, over the range in use: blue up to the capacity, red beyond.
  // The emptiest twentieth of the tiles share its faintest colour, or those few would take up most of it.
  const fullness = (r) => r.replica_peak_bytes.flat().map((bytes) => bytes / r.system.tile_bytes);
  const shares = Float64Array.from(reports.flatMap(fullness)).sort();
  const zmax = shares.at(-1) || 1;
  const top = shares[0] > 1 ? zmax : Math.min(1, zmax);
  const zmin = Math.min(shares[Math.floor(shares.length / 20)], 0.8 * top);
  const full = clamp((1 + 0.5 / capacity - zmin) / (zmax - zmin), 0, 1);
  const colorscale = [
    ...(full > 0 ? [0, 0.35, 0.7, 1].map((share, i) => [share * full, theme(HEAT[i])]) : []),
    ...(full < 1 ? [full, 1].map((stop, i) => [stop, theme(`over-${i}`)]) : []),
  ];
  const len = Math.min(220, rows * cellPixels);
  const cells = {
    type: "heatmap",
    z,
    customdata: owners,
    zmin,
    zmax,
    colorscale,
    hoverongaps: false,
    xgap: cellPixels > 5 ? 1 : 0,
    ygap: cellPixels > 5 ? 1 : 0,
    hovertemplate:
      "<b>%{customdata[3]}, tile %{customdata[1]}</b><br>%{customdata[2]}, %{z:.1%} full<extra></extra>",
    colorbar: {
      thickness: 10,
      outlinewidth: 0,
      tickformat: ".3~%",
      lenmode: "pixels",
      len,
      y: 1,
      yanchor: "top",
    },
  };
  await plot(chart, [cells], {
    height: Math.max(60, rows * cellPixels + 4),
    margin: { l: 0, r: 80, t: 0, b: 4 },
    xaxis: { visible: false, fixedrange: true, range: [-0.5, columns - 0.5] },
    yaxis: { visible: false, range: [rows - 0.5, -0.5] },
    annotations: peaks.map(largest).map((most, ipu) => {
      const [x, y] = place(ipu, 0).map((centre) => centre - 0.5);
      const text = `<b>${report.ipu_names[ipu]}</b>  ${percent(most / capacity)}`;
      const font = { color: theme(most > capacity ? "bad" : "ink") };
      return { x, y, text, font, xanchor: "left", yanchor: "bottom", showarrow: false };
    }),
  });
  return function mark(ipu, tile) {
    const [xanchor, yanchor] = place(ipu, tile);
    const radius = Math.max(7, 0.6 * cellPixels);
    const circle = { type: "circle", xsizemode: "pixel", ysizemode: "pixel", xanchor, yanchor };
    const bounds = { x0: -radius, x1: radius, y0: -radius, y1: radius };
    const ring = (color, width) => ({ ...circle, ...bounds, line: { color, width } });
    return Plotly.relayout(chart, { shapes: [ring("#fff", 4.5), ring("#111", 2)] });
  };
}
