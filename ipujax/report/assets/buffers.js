// What each tile holds, and when.

/** Answers from a report's buffers, each of which is some bytes on a wrapping run of tiles for a run of supersteps. */
class Buffers {
  constructor({ buffers, strings, system, supersteps, replica_peak_bytes, replica_peak_steps }) {
    this.tiles = system.tiles;
    this.steps = supersteps.name.length;
    this.peakSteps = replica_peak_steps;
    this.byIpu = replica_peak_bytes.map(() => []);
    buffers.ipus.forEach((ipus, i) => {
      const buffer = {
        name: strings[buffers.name[i]],
        category: strings[buffers.category[i]],
        type: strings[buffers.type[i]],
        first: buffers.first[i] % this.tiles,
        tiles: Math.min(buffers.tiles[i], this.tiles),
        bytes: buffers.tile_bytes[i],
        start: buffers.start[i],
        stop: buffers.stop[i] ?? Infinity,
      };
      for (const ipu of ipus) this.byIpu[ipu].push(buffer);
    });
  }

  on(ipu, tile) {
    return this.byIpu[ipu].filter((buffer) => (tile - buffer.first + this.tiles) % this.tiles < buffer.tiles);
  }

  /** What a tile holds at a superstep, largest first. Like buffers, such as its code, are one row. */
  held(ipu, tile, step) {
    const rows = new Map();
    for (const { name, category, type, bytes, start, stop } of this.on(ipu, tile)) {
      if (step < start || stop <= step) continue;
      const id = JSON.stringify([name, category, type]);
      const row = rows.get(id) ?? { bytes: 0, count: 0 };
      rows.set(id, { name, category, type, bytes: row.bytes + bytes, count: row.count + 1 });
    }
    return [...rows.values()].sort((a, b) => b.bytes - a.bytes);
  }

  /** By category, the bytes on each tile at that tile's own peak. */
  atPeaks(ipu) {
    const steps = this.peakSteps[ipu];
    return byCategory(this.byIpu[ipu], this.tiles, (bytes, buffer) => {
      for (let offset = 0; offset < buffer.tiles; offset++) {
        const tile = (buffer.first + offset) % this.tiles;
        if (buffer.start <= steps[tile] && steps[tile] < buffer.stop) bytes[tile] += buffer.bytes;
      }
    });
  }

  /** By category, the bytes on one tile at each superstep, and once more for the results at the end. */
  overSteps(ipu, tile) {
    const series = byCategory(this.on(ipu, tile), this.steps + 2, (changes, buffer) => {
      if (buffer.start < changes.length) changes[buffer.start] += buffer.bytes;
      if (buffer.stop <= this.steps) changes[buffer.stop] -= buffer.bytes;
    });
    for (const [, bytes] of series)
      for (let step = 1; step < bytes.length; step++) bytes[step] += bytes[step - 1];
    return series;
  }
}

function byCategory(buffers, length, add) {
  const series = new Map();
  for (const buffer of buffers) {
    if (!series.has(buffer.category)) series.set(buffer.category, new Float64Array(length));
    add(series.get(buffer.category), buffer);
  }
  return [...series].filter(([, bytes]) => bytes.some(Boolean)).sort(([a], [b]) => byColor(a, b));
}
