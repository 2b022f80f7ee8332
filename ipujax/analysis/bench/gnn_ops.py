"""The operations of graph networks on an IPU, an A100 and an RDU, fused and kernel by kernel.

The four are those of Argonne and SambaNova's study (ISC 2023, doi:10.1007/978-3-031-40843-4_48). Its shapes
are not known here, so these are our own. `compare` takes any other `Operation`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import ipujax
from ipujax.analysis.bench.roofline import roofline
from ipujax.analysis.bench.table import ROOFLINE, Row, Table, chosen, progress
from ipujax.graph.build import build_graph
from ipujax.graph.ir import Node
from ipujax.hardware.devices import A100, RDU
from ipujax.ops import is_view


class Operation(NamedTuple):
    fn: Callable[..., Any]
    shapes: Sequence[Sequence[jax.ShapeDtypeStruct]]  # the arguments at each size
    published: str | None = None  # the RDU's speed over the A100's


def _addmm(bias: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
    return bias + x @ w


# Like PyTorch's operations, these spend no kernel on negative indices.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _index_select_reduce(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table.at[indices].get(**_UNCHECKED).sum(0)


def _index_add_reduce(table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    return table.at[indices].add(updates, **_UNCHECKED).sum(0)


_shape = jax.ShapeDtypeStruct
_SQUARES = [_shape((n, n), jnp.float16) for n in (128, 512, 2048, 8192)]
# Nodes of 128 features, and four edges for each.
_GRAPHS = [
    (
        _shape((nodes, 128), jnp.float32),
        _shape((4 * nodes,), jnp.int32),
        _shape((4 * nodes, 128), jnp.float32),
    )
    for nodes in (256, 2048, 16384, 65536)
]
# The ratios are vendor-reported, in SambaNova's blog post of 16 December 2022.
OPERATIONS = {
    "matmul": Operation(jnp.matmul, [(x, x) for x in _SQUARES], "above 1"),
    "addmm": Operation(_addmm, [(x, x, x) for x in _SQUARES], "above 1"),
    "index_select_reduce": Operation(_index_select_reduce, [graph[:2] for graph in _GRAPHS], "2 to 3"),
    "index_add_reduce": Operation(_index_add_reduce, _GRAPHS, "1.3 to 1.5"),
}


def compare(operations: Mapping[str, Operation]) -> Table:
    """A row for each operation and size."""
    if not operations or not all(operation.shapes for operation in operations.values()):
        raise ValueError("operations must name at least one Operation, each with at least one set of shapes")
    cases = [(name, operation, args) for name, operation in operations.items() for args in operation.shapes]
    note = (
        "`fused` is one program; in `kernels` each primitive is a call of its own. The IPU's operands are in "
        "SRAM; the others' come from off the chip. rdu_speedup is the A100's time kernel by kernel over the "
        "RDU's fused; `published` is the vendor's figure for that, at unknown sizes."
    )
    title = f"Microseconds on a modeled Bow, and on {ROOFLINE} models of an A100 and an RDU"
    return Table("gnn-ops", title, [_row(*case) for case in progress(cases, "gnn-ops")], note, _plot)


def _row(name: str, operation: Operation, args: Sequence[Any]) -> Row:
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
        "a100_roofline": f"A100, {ROOFLINE}",
        "rdu_roofline": f"RDU, {ROOFLINE}",
    }
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, min(len(names), 2), place)
        own = [row for row in rows if row["operation"] == name]
        sizes = [row["argument_bytes"] / 2**20 for row in own]
        for color, (device, label) in enumerate(devices.items()):
            axes.loglog(sizes, [row[f"{device}_fused_us"] for row in own], f"C{color}.-", label=label)
            axes.loglog(sizes, [row[f"{device}_kernels_us"] for row in own], f"C{color}x--")
        axes.set(title=name, xlabel="arguments (MiB)", ylabel="µs")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        *legend, loc="outside lower center", ncols=3, title="solid: fused; dashed: kernel by kernel"
    )


def run(parts: Sequence[str] = ()) -> list[Table]:
    return [compare({name: OPERATIONS[name] for name in chosen(parts, OPERATIONS)})]
