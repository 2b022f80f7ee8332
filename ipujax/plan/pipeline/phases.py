"""In phased execution one layer is on the chip at a time, and all else waits in Streaming Memory."""

import dataclasses
import re
import statistics
from collections.abc import Hashable, Mapping

import numpy as np

from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Value
from ipujax.graph.mesh import Axes, DimSharding, Sharding, ipus_along
from ipujax.graph.top_level import CutPoint
from ipujax.hardware import System
from ipujax.ops.dimensions import can_be_cut
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import ACTIVATIONS, OPTIMIZER_STATE, Port, Stash
from ipujax.plan.sections import SectionSpec
from ipujax.plan.sharding.resharding import Resharder, shard_of, sharding_of
from ipujax.plan.stages.assignment import Dataflow
from ipujax.plan.tiles.exchanges import Level

_WEIGHTS_SHARE = 1 / 4  # of an IPU: a larger layer is parted, since its gradients need as much again
_SMALL_LAYER = 1 / 8  # of the median one: such as a norm, which joins the layer before it
# A path up to its first number, or a stack's rows; failing those, the top module.
_LAYER = re.compile(r".*(?P<rows>\[[\d:,]+\])$|\D*\d+|[^/]*/?[^/]*")


def layer_starts(flow: Dataflow, weight_bytes: Mapping[Value, int], system: System) -> tuple[CutPoint, ...]:
    """Find where each later layer begins: at the first use of a numbered module, or at a trip of a scan."""
    most_bytes = _WEIGHTS_SHARE * system.tiles * system.tile_bytes
    layers: dict[int, int] = {}  # the bytes of weights, by the position at which they start
    current = None
    position = 0
    for weight in sorted(flow.uses, key=lambda weight: flow.uses[weight][0]):
        found = _LAYER.match(weight.name)
        layer = found and (found["rows"] or found[0])
        is_full = layers.get(position, 0) + weight_bytes[weight] > most_bytes
        cut = flow.cut_before(flow.uses[weight][0])
        if layers and (layer != current or is_full) and np.isfinite(flow.crossing_bytes[cut]):
            position = cut
        current = layer
        layers[position] = layers.get(position, 0) + weight_bytes[weight]
    least_bytes = _SMALL_LAYER * statistics.median(layers.values() or [0])
    return tuple(
        flow.top_level.cut_points[cut]
        for cut, size_bytes in layers.items()
        if cut and size_bytes >= least_bytes
    )


def offload_groups(pipeline: Pipeline) -> frozenset[Hashable]:
    """List what waits in Streaming Memory between phases, which is everything."""
    return frozenset({ACTIVATIONS, OPTIMIZER_STATE, *(part.leaf for part in pipeline.parts)})


def with_parking(pipeline: Pipeline, mesh: Axes) -> Pipeline:
    """Let each task store what later ones need of a micro-batch, and load what it needs itself."""
    return pipeline._replace(tasks=tuple(_with_copies(task, mesh) for task in pipeline.tasks))


def _is_parked(port: Port) -> bool:
    return isinstance(port, Stash) and port.is_parked


def _parked_sharding(value: Value, mesh: Axes) -> Sharding:
    """Shard a stored value further, so that IPUs that have the same value each keep a part."""
    held = sharding_of(value)
    axes = tuple(axis for axis in mesh if axis not in (*held.axes, *held.partial))
    free = [dim for dim, cut in enumerate(held.cuts) if cut is None and held.shape[dim] >= ipus_along(axes)]
    if not axes or not free or held.partial or not can_be_cut(value):
        return held
    dim = max(free, key=lambda dim: (held.shape[dim] % ipus_along(axes) == 0, held.shape[dim]))
    return held.with_cut(dim, DimSharding.of(axes, held.shape[dim]))


def _with_copies(task: SectionSpec, mesh: Axes) -> SectionSpec:
    graph = task.graph
    out = Resharder([])
    remote = {v: shard_of(v, _parked_sharding(v, mesh)) for v, port in task.reads.items() if _is_parked(port)}
    waiting = dict(remote)
    stores: list[Node] = []  # they come last, and fusion moves each up to its maker

    def load(value: Value, reader: Node) -> None:
        stored = waiting.pop(value)
        part = stored.another()
        out.nodes.append(reader.beside(COPY, (stored,), part, channel=Level.STREAMING))
        out.resharded(part, sharding_of(value), reader)
        out.nodes[-1] = out.nodes[-1].replace(outputs=(value,))

    def store(value: Value, maker: Node) -> Value:
        part = out.resharded(value, _parked_sharding(value, mesh), maker)
        stores.append(maker.beside(COPY, (part,), part.another(), channel=Level.STREAMING))
        return stores[-1].outputs[0]

    leaving = {value for value, port in zip(graph.outputs, task.writes) if _is_parked(port)}
    stored: dict[Value, Value] = {}
    for node in graph.nodes:
        for value in filter(waiting.__contains__, node.inputs):
            load(value, node)
        out.nodes.append(node)
        stored.update((value, store(value, node)) for value in node.outputs if value in leaving)
    for value in graph.outputs:  # what it only passes on
        if value in waiting:
            load(value, Node(COPY, (), ()))
        if value in leaving and value not in stored:
            stored[value] = store(value, Node(COPY, (), ()))

    reads = {remote.get(value, value): port for value, port in task.reads.items()}
    outputs = tuple(stored[v] if _is_parked(port) else v for v, port in zip(graph.outputs, task.writes))
    placements = {**graph.placements, **dict.fromkeys((*remote.values(), *stored.values()), OFF_CHIP)}
    nodes = (*out.nodes, *stores)
    nodes = tuple(node if node.channel == Level.LINK else node.on((task.ipu,)) for node in nodes)
    return dataclasses.replace(
        task, graph=Graph(tuple(reads), nodes, outputs, placements), reads=reads, is_preloaded=True
    )
