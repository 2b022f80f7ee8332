"""Where a block-sparse product beats the dense one, by the side of its blocks and their density."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import ipujax
from ipujax.analysis.bench.table import ResultTable, Row, chosen, progress
from ipujax.analysis.validation.operations import Product

SIDES = 1, 4, 8, 16
SIZES = 1024, 4096
WIDTH = 256
DENSITIES = tuple(2.0**-halvings for halvings in range(8))
# Speed-ups on one Bow, by size and side. Read from a heat map of graphcore-research/sparsity-benchmarks.
_MEASURED_DENSITIES = 1 / 4, 1 / 8, 1 / 16, 1 / 32
_MEASURED = {
    (1024, 1): (0.308, 0.578, 0.843, 1.1),
    (1024, 4): (0.743, 0.973, 1.25, 1.17),
    (1024, 8): (1.05, 0.922, 1.23, 1.42),
    (1024, 16): (1.32, 1.19, 1.37, 1.64),
    (4096, 1): (0.271, 0.5, 0.939, 1.61),
    (4096, 4): (0.704, 1.01, 1.42, 2.53),
    (4096, 8): (1.39, 1.47, 1.96, 3.68),
    (4096, 16): (1.89, 1.93, 3.49, 4.83),
}


def compare(size: int, side: int, density: float) -> Row:
    """Model a sparse product beside the dense one of its size."""
    product = Product(ipujax.system("bow"), "float16", "float16", size, size, WIDTH)
    dense_seconds = product.dense().plan().step_seconds()
    plan = product.sparse(side, density).plan()
    return {
        "size": size,
        "block": side,
        "density": density,
        "dense_us": 1e6 * dense_seconds,
        "sparse_us": 1e6 * plan.step_seconds(),
        "nonzero_tflops": plan.flops / plan.step_seconds() / 1e12,
        "speedup": dense_seconds / plan.step_seconds(),
        "measured_speedup": dict(zip(_MEASURED_DENSITIES, _MEASURED[size, side])).get(density),
    }


def break_even(rows: list[Row], column: str) -> float | None:
    """Return the highest density at which the speed-up is 1, if these rows, densest first, straddle one."""
    points = [(row[column], row["density"]) for row in rows if row[column] is not None]
    first = next((index for index, (speedup, _) in enumerate(points) if speedup >= 1), 0)
    if not first:
        return None
    speedups, densities = np.log(points[first - 1 : first + 1]).T
    return float(np.exp(np.interp(0, speedups, densities)))


def _curves(rows: list[Row]) -> dict[tuple[int, int], list[Row]]:
    return {key: list(own) for key, own in itertools.groupby(rows, lambda row: (row["size"], row["block"]))}


def _plot(figure: Any, rows: list[Row]) -> None:
    figure.set_size_inches(9, 4.5)
    panels: dict[int, Any] = dict(zip(SIZES, figure.subplots(1, len(SIZES), sharey=True)))
    for (size, side), own in _curves(rows).items():
        color = f"C{SIDES.index(side)}"
        label = f"{side} x {side} blocks" if size == SIZES[0] else None
        panels[size].loglog(DENSITIES, [row["speedup"] for row in own], color=color, label=label)
        panels[size].loglog(_MEASURED_DENSITIES, _MEASURED[size, side], "o", color=color)
    for size, axes in panels.items():
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_xticks(DENSITIES, ["1", *(f"1/{1 / density:.0f}" for density in DENSITIES[1:])])
        axes.set_xticks([], minor=True)
        axes.invert_xaxis()
        axes.set(xlabel="density", title=f"{size} x {size}, times {WIDTH} columns")
    panels[SIZES[0]].set(ylabel="dense time / sparse time")
    figure.suptitle("Sparse wins above the line. Curves are modeled, and points measured on a Bow")
    figure.legend(loc="outside lower center", ncols=len(SIDES))


def run(parts: Sequence[str] = ()) -> list[ResultTable]:
    """Compare sparse and dense products. The `parts` are sides of blocks."""
    sides = sorted(map(int, chosen(parts, list(map(str, SIDES)))))
    rows = [compare(*case) for case in progress(list(itertools.product(SIZES, sides, DENSITIES)), "sparse")]
    crossings = [
        {
            "size": size,
            "block": side,
            "modeled_density": break_even(own, "speedup"),
            "measured_density": break_even(own, "measured_speedup"),
        }
        for (size, side), own in _curves(rows).items()
    ]
    title = f"A square float16 matrix of random blocks, times {WIDTH} columns, on a modeled Bow"
    note = (
        "A speed-up is the dense product's time over the sparse one's. The model was fitted to these points."
    )
    gaps = "Densities from 1/32 to 1/4 were measured. A dash means that sparse wins even at 1/4."
    return [
        ResultTable("sparse", title, rows, note, _plot),
        ResultTable("sparse-break-even", "The density below which sparse wins", crossings, gaps),
    ]
