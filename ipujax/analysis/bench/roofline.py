"""Uncalibrated roofline models: the graph that an IPU plan starts from, priced on another device.

A kernel takes a launch, and then the longer of its arithmetic at the peak rate and its traffic at the full
off-chip bandwidth. It reads each operand once and writes each result once, and no cache holds anything from
one kernel to the next. Views are free. A dataflow device runs a whole graph as one such kernel, so only
arguments and results leave its chip. Capacity is not checked.

    roofline(jnp.matmul, x, w, device=A100).seconds
"""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from ipujax import ops
from ipujax.graph.build import build_graph
from ipujax.graph.control import wiring
from ipujax.graph.ir import Graph, Value, total_bytes
from ipujax.hardware import system
from ipujax.hardware.devices import A100, Device
from ipujax.ops import pointwise
from ipujax.plan.tiles.fuse import Task, Views, expose_broadcasts, fuse


class Roofline(NamedTuple):
    """What an uncalibrated roofline model says of one call."""

    seconds: float
    kernels: int
    off_chip_bytes: int


class _Kernel(NamedTuple):
    arithmetic_seconds: float
    read_bytes: Mapping[Value, int]  # of each stored value
    written_bytes: int
    runs: int = 1


def roofline(fn: Callable[..., Any], *args: Any, device: Device = A100, fused: bool = True) -> Roofline:
    """One call of `fn` on arrays or `jax.ShapeDtypeStruct`s.

    With `fused`, a chain of elementwise operations is one kernel, and on a dataflow device the whole graph
    is. Without it, every primitive is a kernel.
    """
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device, such as ipujax.hardware.devices.A100, not {device!r}")
    graph = build_graph(jax.make_jaxpr(fn)(*args))
    kernels = list(_kernels(graph, device, fused))
    return _priced([_as_pipeline(graph, kernels)] if fused and device.dataflow else kernels, device)


def _priced(kernels: list[_Kernel], device: Device) -> Roofline:
    seconds, traffic = 0.0, 0
    for kernel in kernels:
        moved = sum(kernel.read_bytes.values()) + kernel.written_bytes
        busy = max(kernel.arithmetic_seconds, moved / device.off_chip_bytes_per_second)
        seconds += kernel.runs * (device.launch_seconds + busy)
        traffic += kernel.runs * moved
    return Roofline(seconds, sum(kernel.runs for kernel in kernels), traffic)


def _as_pipeline(graph: Graph, kernels: list[_Kernel]) -> _Kernel:
    read = collections.Counter[Value]()
    for kernel in kernels:
        read.update(kernel.read_bytes)
    views = Views(graph.nodes)
    for node in graph.nodes:
        if node.bodies:  # its kernels know their operands under other names
            read.update(_read_bytes(dict.fromkeys(node.inputs), views))
    given = {*graph.inputs, *(value for value in read if value.data is not None)}
    return _Kernel(
        sum(kernel.runs * kernel.arithmetic_seconds for kernel in kernels),
        {value: min(read[value], value.nbytes) for value in given},
        total_bytes(set(graph.outputs) - given),
    )


def _kernels(graph: Graph, device: Device, fused: bool) -> Iterator[_Kernel]:
    graph = expose_broadcasts(graph).pruned()
    views = Views(graph.nodes)
    alone = (Task((node,), node.inputs, node.outputs) for node in graph.nodes if not ops.is_view(node))
    for task in fuse(graph, views, set(graph.inputs)) if fused else alone:
        node = task.nodes[0]
        if not node.bodies:
            yield _kernel(task, views, device)
            continue
        bodies = [list(_kernels(body, device, fused)) for body in node.bodies]
        if node.name == "cond":
            bodies = [max(bodies, key=lambda body: _priced(body, device).seconds)]
        trips = wiring(node).trips
        yield from (kernel._replace(runs=kernel.runs * trips) for body in bodies for kernel in body)


def _kernel(task: Task, views: Views, device: Device) -> _Kernel:
    node, written = task.nodes[0], total_bytes(task.results)
    if ops.is_pointwise(node):
        flops = pointwise.fused(task.nodes, task.operands, task.results, in_turns=False).flops()
    else:
        flops = ops.describe(node, system(), "float32").flops()  # the count depends on neither
    rate = device.vector_flops_per_second
    if node.name in ops.PRODUCTS:
        is_half = max(value.itemsize for value in node.inputs) <= 2
        rate = device.half_flops_per_second if is_half else device.single_flops_per_second
    limits: dict[Value, int | None] = dict.fromkeys(task.operands)
    if node.name in ("gather", "dynamic_slice"):  # only the rows that it takes
        limits[node.inputs[0]] = written
    elif node.name == "dynamic_update_slice":  # in place
        limits[node.inputs[0]], written = 0, node.inputs[1].nbytes
    return _Kernel(flops / rate, _read_bytes(limits, views), written)


def _read_bytes(limits: Mapping[Value, int | None], views: Views) -> dict[Value, int]:
    """Through a broadcast a kernel reads what is repeated, and through a slice only that slice."""
    read = collections.Counter[Value]()
    for value, limit in limits.items():
        for root in views.roots(value):
            read[root] += value.nbytes if limit is None else min(value.nbytes, limit)
    return {root: min(size, root.nbytes) for root, size in read.items()}
