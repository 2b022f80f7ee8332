"""Roofline models: the graph that an IPU plan starts from, priced on another device.

A kernel takes a launch, then the longer of its arithmetic and its traffic, then any work on indices. It reads
each operand once and writes each result once, and no cache holds anything from one kernel to the next. Views
are free. A dataflow device runs a whole graph as one such kernel, so only arguments and results leave its
chip. Capacity is not checked.
"""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ipujax import ops
from ipujax.graph.build import build_graph
from ipujax.graph.control import is_cond, wiring
from ipujax.graph.ir import Graph, Node, Value, total_bytes
from ipujax.hardware import system
from ipujax.hardware.devices import A100, DEVICES, Device
from ipujax.ops import indexing, pointwise
from ipujax.ops.lookups import Lookup
from ipujax.plan.tiles.fuse import Fusion, Views, expose_broadcasts, fuse
from ipujax.plan.tiles.simplify import simplify

_LOAD_BYTES = 16  # the widest load, which needs rows of a multiple of this
_LEAST_OCCUPANCY = 0.5  # below it, libraries turn to smaller blocks


class Roofline(NamedTuple):
    """What a roofline model says of one call."""

    seconds: float
    kernels: int
    off_chip_bytes: int


class DeviceKernel(NamedTuple):
    """Counts of work, without the figures that calibration fits."""

    read_bytes: Mapping[Value, int]  # of each stored value
    written_bytes: int
    vector_seconds: float = 0
    product_seconds: float = 0  # at the peak rate
    narrow_load_seconds: float = 0  # that, times the further loads for each 16 bytes
    gathered_elements: int = 0
    scattered_elements: int = 0
    lone_scattered_elements: int = 0
    runs: int = 1


def seconds_on(device: str, fn: Callable[..., Any], *args: Any, fused: bool = True) -> float:
    """Return the modeled time of one call of `fn` on another accelerator.

    Args:
        device: `"a100"`, which is calibrated on four float16 operations, or `"rdu"`, which is not calibrated.
        fn: a function that JAX can trace.
        args: arrays or `jax.ShapeDtypeStruct`s, which start in the device's off-chip memory.
        fused: whether the call is compiled. If so, a chain of elementwise operations is one kernel, and on
            the RDU the whole graph is. If not, each primitive is called on its own, as in eager PyTorch.
    """
    if not isinstance(device, str) or device.lower() not in DEVICES:
        raise ValueError(
            f"device must be {' or '.join(map(repr, DEVICES))}, not {device!r}. "
            "For an IPU, use ipujax.jit(fn, system=...).report(*args).step_seconds"
        )
    return roofline(fn, *args, device=DEVICES[device.lower()], fused=fused).seconds


def roofline(fn: Callable[..., Any], *args: Any, device: Device = A100, fused: bool = True) -> Roofline:
    """Model a call on any `Device`, as `seconds_on` does, and return the counts behind the time too."""
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device, such as ipujax.hardware.devices.A100, not {device!r}")
    return priced(kernels_of(fn, args, device, fused), device, fused)


def kernels_of(
    fn: Callable[..., Any], args: Sequence[Any], device: Device, fused: bool
) -> list[DeviceKernel]:
    graph = build_graph(jax.make_jaxpr(fn)(*args))
    kernels = list(_kernels(graph, device, fused))
    return [_as_pipeline(graph, kernels)] if fused and device.dataflow else kernels


def priced(kernels: Sequence[DeviceKernel], device: Device, fused: bool) -> Roofline:
    start_seconds = device.launch_seconds + (0 if fused else device.dispatch_seconds)
    seconds, traffic = 0.0, 0
    for kernel in kernels:
        moved_bytes = sum(kernel.read_bytes.values()) + kernel.written_bytes
        product_seconds = kernel.product_seconds + kernel.narrow_load_seconds * device.narrow_load_cost
        arithmetic_seconds = kernel.vector_seconds + product_seconds / device.product_efficiency
        index_seconds = (
            kernel.gathered_elements * device.gather_element_seconds
            + kernel.scattered_elements * device.scatter_element_seconds
            + kernel.lone_scattered_elements * device.lone_scatter_element_seconds
        )
        busy_seconds = max(arithmetic_seconds, moved_bytes / device.off_chip_bytes_per_second)
        seconds += kernel.runs * (start_seconds + busy_seconds + index_seconds)
        traffic += kernel.runs * moved_bytes
    return Roofline(seconds, sum(kernel.runs for kernel in kernels), traffic)


def _as_pipeline(graph: Graph, kernels: list[DeviceKernel]) -> DeviceKernel:
    read = collections.Counter[Value]()
    for kernel in kernels:
        read.update(kernel.read_bytes)
    views = Views(graph.nodes)
    for node in graph.nodes:
        if node.bodies:  # its kernels know their operands under other names
            read.update(_read_bytes(dict.fromkeys(node.inputs), views))
    given = {*graph.inputs, *(value for value in read if value.data is not None)}
    work = (name for name in DeviceKernel._fields if name.endswith(("_seconds", "_elements")))
    return DeviceKernel(
        read_bytes={value: min(read[value], value.nbytes) for value in given},
        written_bytes=total_bytes(set(graph.outputs) - given),
        **{name: sum(kernel.runs * getattr(kernel, name) for kernel in kernels) for name in work},
    )


def _kernels(graph: Graph, device: Device, fused: bool) -> Iterator[DeviceKernel]:
    graph = expose_broadcasts(simplify(graph)).pruned()
    views = Views(graph.nodes)
    alone = (Fusion((node,), node.inputs, node.outputs) for node in graph.nodes if not ops.is_view(node))
    for fusion in fuse(graph, views, set(graph.inputs)) if fused else alone:
        node = fusion.nodes[0]
        if not node.bodies:
            yield _kernel(fusion, views, device)
            continue
        bodies = [list(_kernels(body, device, fused)) for body in node.bodies]
        if is_cond(node):
            bodies = [max(bodies, key=lambda body: priced(body, device, fused).seconds)]
        trips = wiring(node).trips
        yield from (kernel._replace(runs=kernel.runs * trips) for body in bodies for kernel in body)


def _kernel(fusion: Fusion, views: Views, device: Device) -> DeviceKernel:
    node = fusion.nodes[0]
    if ops.is_pointwise(node):
        flops = pointwise.fused(fusion.nodes, fusion.operands, fusion.results, is_serial=False).flops()
    else:
        flops = ops.describe(node, system(), "float32").flops()  # the count depends on neither
    operation = ops.traits(node)
    limits: dict[Value, int | None] = dict.fromkeys(fusion.operands)
    kernel = DeviceKernel(
        {}, total_bytes(fusion.results), vector_seconds=flops / device.vector_flops_per_second
    )
    if ops.is_product(node):
        kernel = _as_product(kernel, node, flops, device)
    elif operation.is_lookup and not indexing.is_indexed(node):
        limits[node.inputs[0]] = kernel.written_bytes
    elif operation.is_update and not indexing.is_indexed(node):  # in place
        limits[node.inputs[0]] = 0
        kernel = kernel._replace(written_bytes=node.inputs[1].nbytes)
    elif operation.is_lookup:  # only the sectors that it takes
        run_bytes = _run_elements(node.inputs[0], Lookup.of(node).window_shape) * node.inputs[0].itemsize
        limits[node.inputs[0]] = round(kernel.written_bytes * max(1, device.sector_bytes / run_bytes))
        kernel = kernel._replace(gathered_elements=node.outputs[0].size)
    elif operation.is_update:
        table, _, updates = node.inputs
        is_lone = len(table.shape) - 1 not in Lookup.of(node).windows
        kernel = kernel._replace(
            scattered_elements=updates.size, lone_scattered_elements=updates.size if is_lone else 0
        )
    return kernel._replace(read_bytes=_read_bytes(limits, views))


def _as_product(kernel: DeviceKernel, node: Node, flops: int, device: Device) -> DeviceKernel:
    """Count a product. Its last wave of blocks leaves the chip part idle, and odd rows need narrow loads."""
    factors = node.inputs[:2]
    itemsize = max(value.itemsize for value in factors)
    rate = device.half_flops_per_second if itemsize <= 2 else device.single_flops_per_second
    waves = max(node.outputs[0].size, 1) / device.wave_elements
    seconds = flops / rate / max(waves / math.ceil(waves), _LEAST_OCCUPANCY)
    row_bytes = (value.shape[-1] * value.itemsize for value in factors if value.shape)
    load_bytes = math.gcd(_LOAD_BYTES, *row_bytes)
    if load_bytes == _LOAD_BYTES // 2:  # the measurements show no kernel for this width
        load_bytes //= 2
    return kernel._replace(
        vector_seconds=0,
        product_seconds=seconds,
        narrow_load_seconds=seconds * (_LOAD_BYTES / load_bytes - 1),
    )


def _run_elements(table: Value, slice_sizes: Sequence[int]) -> int:
    """Return how many elements of a slice lie side by side in memory."""
    run = 1
    for size, taken in zip(reversed(table.shape), reversed(slice_sizes)):
        run *= taken
        if taken < size:
            break
    return max(run, 1)


def _read_bytes(limits: Mapping[Value, int | None], views: Views) -> dict[Value, int]:
    """Return the bytes that a kernel reads: of a broadcast what is repeated, and of a slice only that."""
    read = collections.Counter[Value]()
    for value, limit in limits.items():
        for root in views.roots(value):
            read[root] += value.nbytes if limit is None else min(value.nbytes, limit)
    return {root: min(size, root.nbytes) for root, size in read.items()}
