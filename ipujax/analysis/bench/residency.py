"""IPU against A100 as weights outgrow SRAM: our plans, beside the textbook's two formulas."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import ipujax
from ipujax.analysis.bench.table import ResultTable, Row, chosen, progress
from ipujax.analysis.roofline import roofline

MIB = 2**20
SIZES_MIB = 10, 20, 40, 50, 75, 100, 200, 400, 600, 800, 850, 900, 1024, 1400, 2048, 4096, 8192
LAYERS = 32
_SRAM_BYTES = ipujax.system("bow").tiles * ipujax.system("bow").tile_bytes


def textbook_speedup(weight_bytes: float) -> float:
    """Return A100 time over IPU time, by a common illustration. Some of its constants are not real."""
    ipu = 1.1 * 2 * weight_bytes / 350e12 + 50e-6 + max(weight_bytes - _SRAM_BYTES, 0) / 38.4e9
    refresh = weight_bytes / 1555e9 if weight_bytes > 40 * MIB else 0
    return max(2 * weight_bytes / 312e12, refresh) / ipu


def _layers(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    return functools.reduce(jnp.matmul, weights, x)


def compare(weight_mib: int) -> Row:
    """Model one vector's way through square float16 matrices of this size in all."""
    width = round(math.sqrt(weight_mib * MIB / 2 / LAYERS))
    matrix, vector = (jax.ShapeDtypeStruct((rows, width), jnp.float16) for rows in (width, 1))
    args = [matrix] * LAYERS, vector
    report = ipujax.jit(_layers, offload="auto", partials="float16").report(*args)
    a100 = roofline(_layers, *args).seconds
    return {
        "weight_mib": weight_mib,
        "streamed_mib": round(report.plan.machine_streaming_bytes / MIB),
        "fits": report.fits,
        "ipu_us": 1e6 * report.step_seconds,
        "ipu_compute_us": 1e6 * report.seconds["compute"],
        "a100_roofline_us": 1e6 * a100,
        "speedup": a100 / report.step_seconds,
        "textbook_speedup": textbook_speedup(weight_mib * MIB),
    }


def _plot(figure: Any, rows: list[Row]) -> None:
    axes, sizes = figure.subplots(), [row["weight_mib"] for row in rows]
    axes.loglog(sizes, [row["speedup"] for row in rows], "o-", label="modeled Bow and A100")
    smooth = jnp.geomspace(min(sizes), max(sizes), 400).tolist()
    axes.loglog(smooth, [textbook_speedup(size * MIB) for size in smooth], "--", label="textbook formulas")
    axes.axvline(_SRAM_BYTES / MIB, color="gray", linestyle=":", label="SRAM of one Bow")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(xlabel="weights (MiB)", ylabel="A100 time / IPU time", title="The lead ends with the SRAM")
    figure.legend(loc="outside lower center", ncols=2)


def run(parts: Sequence[str] = ()) -> list[ResultTable]:
    """Compare each size of weights. The `parts` are sizes in MiB."""
    rows = [compare(int(size)) for size in progress(chosen(parts, list(map(str, SIZES_MIB))), "residency")]
    title = f"One vector through {LAYERS} float16 matrices: a modeled Bow against a modeled A100"
    note = "A speed-up is the A100's time over the IPU's. What does not fit SRAM is streamed at each call."
    return [ResultTable("residency", title, sorted(rows, key=lambda row: row["weight_mib"]), note, _plot)]
