"""Decide a job's mesh and the cuts of its inputs, once. Every graph of the job then follows from those."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from ipujax.graph.ir import Graph, Value
from ipujax.graph.mesh import Axes, Axis, DimShardings, Sharding, ipus_along
from ipujax.options import Options
from ipujax.plan.sharding.choice import chosen_cuts
from ipujax.plan.sharding.factor_graph import FactorGraph
from ipujax.plan.sharding.propagation import Propagation
from ipujax.plan.sharding.resharding import sharding_of
from ipujax.plan.sharding.rewriting import rewritten

_LARGE_SHARE = 1 / 4  # of an IPU's memory: any such argument or result is cut, whatever reads it


@dataclass(frozen=True)
class Meshing:
    """A meshing is a job's mesh with the shardings of its inputs and outputs."""

    mesh: Axes = ()  # the IPUs of one stage
    data_axes: Axes = ()  # those of its axes that cut only the batch
    inputs: tuple[Sharding, ...] = ()
    wide_cuts: tuple[DimShardings, ...] = ()  # of each input: those that spread beyond its own layer
    outputs: tuple[Sharding, ...] = ()  # of a call

    @property
    def ipus(self) -> int:
        return ipus_along(self.mesh)

    @property
    def shards(self) -> int:
        return self.ipus // ipus_along(self.data_axes)


def described(mesh: Axes) -> str:
    """Write a mesh as its axes and their sizes, such as `data=2 x model=4`."""
    return " x ".join(f"{axis.name}={axis.size}" for axis in mesh)


def sharded_call(graph: Graph, annotated: Axes, options: Options) -> tuple[Meshing, Graph]:
    """Shard the graph of one call. Its results stay cut as they are made, and the host joins them."""
    if not annotated and options.shards == 1:
        return Meshing(), graph
    meshing, cuts = decided(FactorGraph(graph, options.system), annotated, options)
    local = rewritten(graph, cuts, meshing.inputs, [None] * len(graph.outputs), options.partials)
    return dataclasses.replace(meshing, outputs=tuple(map(sharding_of, local.outputs))), local


def decided(
    factor_graph: FactorGraph, annotated: Axes, options: Options, weights: Collection[Value] | None = None
) -> tuple[Meshing, Propagation]:
    """Follow the annotations, and then `shards`. Under `jit` nothing says which inputs are `weights`."""
    graph = factor_graph.graph
    propagation = Propagation(factor_graph)
    propagation.spread()
    data_axes = tuple(axis for axis in annotated if _cuts_only_the_batch(axis, propagation, weights))
    tensor_axes = tuple(axis for axis in annotated if axis not in data_axes)
    mesh = annotated
    alone: dict[Value, DimShardings] = {}
    if options.shards > 1:
        if not tensor_axes:
            name = "shards'" if any(axis.name == "shards" for axis in mesh) else "shards"
            tensor_axes = (Axis(name, options.shards),)
            mesh += tensor_axes
        if ipus_along(tensor_axes) != options.shards:
            raise ValueError(
                f"shards={options.shards}, but the function's own shardings cut its tensors over "
                f"{ipus_along(tensor_axes)} IPUs ({described(tensor_axes)}); leave shards out"
            )
        large_bytes = int(_LARGE_SHARE * options.system.tiles * options.system.tile_bytes)
        candidates = graph.inputs if weights is None else weights
        wide, alone = chosen_cuts(propagation, tensor_axes, candidates, large_bytes)
        for value, cuts in wide.items():
            propagation.seed(value, cuts)
        propagation.spread()
    wide_cuts = tuple(map(propagation.cuts, graph.inputs))
    for value, cuts in alone.items():
        propagation.seed(value, cuts)
    propagation.spread(past_layers=False)
    inputs = tuple(Sharding(value.shape, propagation.cuts(value)) for value in graph.inputs)
    return Meshing(mesh=mesh, data_axes=data_axes, inputs=inputs, wide_cuts=wide_cuts), propagation


def _cuts_only_the_batch(axis: Axis, propagation: Propagation, weights: Collection[Value] | None) -> bool:
    """Return whether an axis cuts no weight or, if none is known, only the rows of arguments and layers."""
    graph: Graph = propagation.factor_graph.graph
    if weights is not None:
        return not any(_dims_cut_by(axis, propagation.cuts(weight)) for weight in weights)
    dims = {dim for value in graph.inputs for dim in _dims_cut_by(axis, propagation.cuts(value))}
    for edge, cuts in propagation.of_edges.items():
        is_forward_layer = edge.is_layer and edge.node and not edge.node.scope.transposed
        if is_forward_layer and any(axis in cut.axes for cut in cuts.values()):
            dims.update(_dims_cut_by(axis, propagation.sharding(edge, edge.results[0]).cuts) or [-1])
    return dims == {0}


def _dims_cut_by(axis: Axis, cuts: DimShardings) -> list[int]:
    return [dim for dim, cut in enumerate(cuts) if cut and axis in cut.axes]
