"""The operations of graph networks on an IPU, an A100 and an RDU, fused and kernel by kernel.

The four, and their shapes, are those of Argonne and SambaNova's study (ISC 2023,
doi:10.1007/978-3-031-40843-4_48). `compare` takes any other `Operation`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

import ipujax
from ipujax.analysis.bench.table import ResultTable, Row, chosen, progress
from ipujax.analysis.roofline import roofline
from ipujax.analysis.validation import a100
from ipujax.graph.build import build_graph
from ipujax.graph.ir import Node
from ipujax.hardware.devices import A100, RDU
from ipujax.ops import is_view


class Operation(NamedTuple):
    """An operation is a function with the shapes to compare it at, and any published figures."""

    fn: Callable[..., Any]
    shapes: Sequence[Sequence[jax.ShapeDtypeStruct]]  # the arguments at each size
    published: str | None = None  # the RDU's speed over the A100's
    a100_seconds: Sequence[float] = ()  # measured at each size, kernel by kernel


def _from_study(name: str, published: str, seconds_by_side: Mapping[int, float]) -> Operation:
    """Return an operation of the study. The indexed ones pick as many rows as there are."""
    shapes = [a100.arguments(name, side, side) for side in seconds_by_side]
    return Operation(a100.function(name), shapes, published, tuple(seconds_by_side.values()))


_shape = jax.ShapeDtypeStruct
# The ratios are vendor-reported, in SambaNova's blog post of 16 December 2022. The A100's times are a few
# of those of Hosseini, Simini and Vishwanath: github.com/ryienh/gnn-ops-benchmark at 5dec2016, mem_prof_data.
OPERATIONS = {
    name: _from_study(name, *figures)
    for name, figures in {
        "matmul": ("above 1", {1581: 171e-6, 2772: 522.5e-6, 4544: 857.2e-6, 8125: 15.41e-3}),
        "addmm": ("above 1", {1581: 186.9e-6, 2772: 449.7e-6, 4544: 765.2e-6, 8125: 12.77e-3}),
        "index_select_reduce": ("2 to 3", {2738: 118.3e-6, 5190: 443.8e-6, 8113: 1.029e-3, 13509: 2.676e-3}),
        "index_add_reduce": ("1.3 to 1.5", {2738: 360.1e-6, 5190: 1.273e-3, 8113: 2.998e-3, 13509: 8.077e-3}),
    }.items()
}


def compare(operations: Mapping[str, Operation]) -> ResultTable:
    """Return a row for each operation and size."""
    if not operations or not all(operation.shapes for operation in operations.values()):
        raise ValueError("operations must name at least one Operation, each with at least one set of shapes")
    for name, operation in operations.items():
        if len(operation.a100_seconds) not in (0, len(operation.shapes)):
            raise ValueError(f"{name}: a100_seconds must have one time for each set of shapes, or none")
    cases = [(name, op, size) for name, op in operations.items() for size in range(len(op.shapes))]
    note = (
        "`fused` is one program; in `kernels` each primitive is a call of its own. The IPU's operands are in "
        "SRAM; the others' come from off the chip. rdu_speedup is the modeled A100's time kernel by kernel "
        "over the RDU's fused; `published` is the vendor's figure for that."
    )
    title = "Microseconds on a modeled Bow, A100 and RDU, and on a measured A100. The RDU is not calibrated"
    return ResultTable("gnn-ops", title, [_row(*case) for case in progress(cases, "gnn-ops")], note, _plot)


def _row(name: str, operation: Operation, size: int) -> Row:
    args = operation.shapes[size]
    report = _on_ipu(operation.fn, *args)
    nodes = build_graph(jax.make_jaxpr(operation.fn)(*args)).nodes
    times = {
        "ipu_fused_us": 1e6 * report.step_seconds,
        "ipu_kernels_us": 1e6 * sum(_alone(node).step_seconds for node in nodes if not is_view(node)),
    }
    for device in (A100, RDU):
        for mode in ("fused", "kernels"):
            seconds = roofline(operation.fn, *args, device=device, fused=mode == "fused").seconds
            times[f"{device.name.lower()}_roofline_{mode}_us"] = 1e6 * seconds
    return {
        "operation": name,
        "shape": "x".join(map(str, jax.tree.leaves(args)[0].shape)),
        "argument_bytes": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args)),
        "fits": report.fits,
        **times,
        "a100_measured_us": 1e6 * operation.a100_seconds[size] if operation.a100_seconds else None,
        "rdu_speedup": times["a100_roofline_kernels_us"] / times["rdu_roofline_fused_us"],
        "published": operation.published,
    }


def _on_ipu(fn: Callable[..., Any], *args: Any) -> ipujax.Report:
    return ipujax.jit(fn, partials="float16").report(*args)


def _alone(node: Node) -> ipujax.Report:
    return _on_ipu(functools.partial(Node.apply, node), *(_shape(v.shape, v.dtype) for v in node.inputs))


def _plot(figure: Any, rows: list[Row]) -> None:
    names = list(dict.fromkeys(row["operation"] for row in rows))
    lines = -(-len(names) // 2)
    figure.set_size_inches(8, 1 + 2.5 * lines)
    devices = {
        "ipu": "Bow, modeled",
        "a100_roofline": "A100, modeled",
        "rdu_roofline": "RDU, modeled, not calibrated",
    }
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, min(len(names), 2), place)
        own = [row for row in rows if row["operation"] == name]
        sizes = [row["argument_bytes"] / 2**20 for row in own]
        for color, (device, label) in enumerate(devices.items()):
            axes.loglog(sizes, [row[f"{device}_fused_us"] for row in own], f"C{color}.-", label=label)
            axes.loglog(sizes, [row[f"{device}_kernels_us"] for row in own], f"C{color}x--")
        if own[0]["a100_measured_us"]:
            measured = [row["a100_measured_us"] for row in own]
            axes.loglog(sizes, measured, "ko", fillstyle="none", label="A100, measured kernel by kernel")
        axes.set(title=name, xlabel="arguments (MiB)", ylabel="µs")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        *legend, loc="outside lower center", ncols=2, title="solid: fused; dashed: kernel by kernel"
    )


def run(parts: Sequence[str] = ()) -> list[ResultTable]:
    """Compare the study's operations. The `parts` are their names."""
    return [compare({name: OPERATIONS[name] for name in chosen(parts, OPERATIONS)})]
