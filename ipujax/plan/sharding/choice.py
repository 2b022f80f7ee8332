"""Choose the cuts of `shards=n`: every large matrix is cut, in the way that sends the fewest bytes.

Dimensions that edges tie together form a class, such as the heads of one attention or the hidden width of
a whole model. Cutting a class needs a collective only where it is summed over, or where an operation needs
it whole. No two classes of one operation can both be cut, so the choice is an independent set of most gain.
"""

import collections
import math
import statistics
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ipujax.graph.ir import Value, total_bytes
from ipujax.graph.mesh import Axes, DimSharding, DimShardings, ipus_along
from ipujax.ops import weight_operands
from ipujax.ops.dimensions import can_be_cut
from ipujax.plan.provenance import WeightFlow
from ipujax.plan.sharding.factor_graph import FactorEdge, FactorGraph
from ipujax.plan.sharding.propagation import Propagation

Dim = tuple[Value, int]

_SMALL_MATRIX = 1 / 8  # of the median one: such as a classifier, which is cut only if that is free
_SMALL_TABLE = 1 / 2  # of the largest matrix: such as that of positions
_ALONE = 3  # times the bytes of its activations: what a matrix would send if it were cut by itself


def chosen_cuts(
    propagation: Propagation, axes: Axes, weights: Collection[Value], large_bytes: int
) -> tuple[dict[Value, DimShardings], dict[Value, DimShardings]]:
    """Return seeds that spread through the graph, and seeds for the large tensors that those leave whole.

    Any input or output of `large_bytes` is cut, even if it is not among the `weights`.
    """
    factor_graph = propagation.factor_graph
    wanting = {
        value: gain_bytes
        for value, gain_bytes in _large_tensors(factor_graph, weights, large_bytes).items()
        if not propagation.uses(value, axes)
    }
    classes = _Classes(factor_graph)
    chosen = _best_set(*_candidates(propagation, classes, wanting, axes))
    wide, alone = {}, {}
    for value in wanting:
        roots = [classes.root((value, dim)) for dim in range(len(value.shape))]
        if not chosen.isdisjoint(roots):
            wide[value] = tuple(
                DimSharding.of(axes, classes.units(root)) if root in chosen else None for root in roots
            )
        else:
            alone[value] = _by_itself(value, propagation.cuts(value), classes, axes)
    return wide, alone


def _by_itself(value: Value, given: DimShardings, classes: "_Classes", axes: Axes) -> DimShardings:
    """Cut a tensor's columns, unless they are too few."""
    free = [
        dim for dim, cut in enumerate(given) if not cut and classes.root((value, dim)) not in classes.scanned
    ]
    best = max(free, key=lambda dim: (min(value.shape[dim], 8 * ipus_along(axes)), dim), default=None)
    return tuple(DimSharding.of(axes, size) if dim == best else None for dim, size in enumerate(value.shape))


def _large_tensors(
    factor_graph: FactorGraph, weights: Collection[Value], large_bytes: int
) -> dict[Value, int]:
    """Return the tensors to cut, each with the bytes that cutting it with a class would save."""
    gains = collections.Counter[Value]()
    matrices: dict[Value, int] = {}
    for edge, weight, shown in _uses(factor_graph, weights):
        others = sum(value.nbytes for value, _ in edge.ends if value is not shown)
        gains[weight] += _ALONE * edge.runs * others
        if edge.is_product:
            matrices[weight] = shown.size
    least_matrix = _SMALL_MATRIX * statistics.median(matrices.values() or [0])
    least_table = _SMALL_TABLE * max(matrices.values(), default=0)
    large = {
        weight: gain_bytes
        for weight, gain_bytes in gains.items()
        if (matrices[weight] >= least_matrix if weight in matrices else weight.size >= least_table)
    }
    graph = factor_graph.graph
    boundary = [
        value for value in (*graph.inputs, *graph.outputs) if can_be_cut(value) and value.data is None
    ]
    if not large:
        large_bytes = min(large_bytes, max((value.nbytes for value in boundary), default=0))
    return {value: value.nbytes for value in boundary if value.nbytes >= large_bytes} | large


def _uses(factor_graph: FactorGraph, weights: Collection[Value]) -> Iterator[tuple[FactorEdge, Value, Value]]:
    """Yield each product and lookup of a weight: its edge, the weight, and the view or cast that it reads."""
    flow = WeightFlow(factor_graph.graph, filter(can_be_cut, weights))
    for node in dict.fromkeys(use.node for use in flow.uses):
        if read := [value for value in weight_operands(node) if value in flow.aliases]:
            shown = max(reversed(read), key=lambda value: value.size)
            yield factor_graph.of_node(node), flow.aliases[shown].weight, shown


class _Classes:
    """This finds classes of tied dimensions, by union and find. A class's units divide all its sizes."""

    def __init__(self, factor_graph: FactorGraph) -> None:
        self._parents: dict[Dim, Dim] = {}
        self._units: dict[Dim, int] = {}
        for edge in factor_graph.edges.values():
            firsts: dict[int, Dim] = {}
            for value, factors in edge.ends:
                for dim, factor in enumerate(factors):
                    if factor is not None and value.shape[dim] > 1:
                        self._join(firsts.setdefault(factor, (value, dim)), (value, dim))
        # A scan takes one row at a time, so it would gather a stack that was cut by rows.
        self.scanned = {self.root((stack, 0)) for stack in factor_graph.stacks}

    def root(self, dim: Dim) -> Dim:
        root = dim
        while root in self._parents:
            root = self._parents[root]
        while dim != root:
            self._parents[dim], dim = root, self._parents[dim]
        return root

    def units(self, root: Dim) -> int:
        value, dim = root
        return self._units.get(root) or value.shape[dim]

    def _join(self, first: Dim, second: Dim) -> None:
        first, second = self.root(first), self.root(second)
        if first != second and (units := math.gcd(self.units(first), self.units(second))) > 1:
            self._parents[second] = first
            self._units[first] = units


def _candidates(
    propagation: Propagation, classes: _Classes, wanting: dict[Value, int], axes: Axes
) -> tuple[dict[Dim, float], set[frozenset[Dim]]]:
    """Return the classes that gain, and the groups of them that exclude each other."""
    gains: dict[Dim, float] = collections.defaultdict(float)
    for value, gain_bytes in wanting.items():
        for root in (classes.root((value, dim)) for dim in range(len(value.shape))):
            units = classes.units(root)
            if units > 1:
                gains[root] += gain_bytes * (1 - DimSharding.of(axes, units).length(units) / units)
    for root in (
        *classes.scanned,
        *_too_coarse(propagation.factor_graph, classes, wanting, ipus_along(axes)),
    ):
        gains[root] = -math.inf
    groups = set()
    for edge in propagation.factor_graph.edges.values():
        factors_of: dict[Dim, set[int]] = collections.defaultdict(set)
        for number, (value, factors) in enumerate(edge.ends):
            roots = [classes.root((value, dim)) for dim in range(len(factors))]
            for root, factor in zip(roots, factors):
                if root not in gains:
                    continue
                if roots.count(root) > 1 or propagation.uses(edge, axes):
                    gains[root] = -math.inf
                if factor is not None:
                    factors_of[root].add(factor)
                elif number < len(edge.operands):  # it would be gathered
                    gains[root] -= edge.runs * value.nbytes
            groups.add(frozenset(gains.keys() & roots))
        for root, own in factors_of.items():
            if len(own) > 1:
                gains[root] = -math.inf
            elif not own.isdisjoint(edge.reduced):
                gains[root] -= 2 * edge.runs * edge.results[0][0].nbytes
        groups.add(frozenset(factors_of))
    return {root: gain for root, gain in gains.items() if gain > 0}, groups


def _too_coarse(
    factor_graph: FactorGraph, classes: _Classes, weights: Collection[Value], ipus: int
) -> list[Dim]:
    """Return the classes with so few units that each IPU holds less if their weights are cut by themselves.

    Their activations are then whole on every IPU, so the weights must save more than all of those take.
    """
    weights_in: dict[Dim, list[Value]] = collections.defaultdict(list)
    for weight in weights:
        for root in (classes.root((weight, dim)) for dim in range(len(weight.shape))):
            if 1 < classes.units(root) < ipus // 2:
                weights_in[root].append(weight)
    # Views, casts, gradients and rows of the weights shrink with them.
    shapes = {tuple(sorted(weight.shape[first:])) for weight in weights for first in (0, 1)}
    activation_bytes = collections.Counter[Dim]()
    for value in factor_graph.touching if weights_in else ():
        for root in weights_in.keys() & (classes.root((value, dim)) for dim in range(len(value.shape))):
            if tuple(sorted(value.shape)) not in shapes:
                activation_bytes[root] += value.nbytes
    return [
        root
        for root, own in weights_in.items()
        if total_bytes(own) * (1 / classes.units(root) - 1 / ipus) > activation_bytes[root]
    ]


def _best_set(gains: dict[Dim, float], groups: Collection[frozenset[Dim]]) -> set[Dim]:
    from scipy import optimize, sparse  # slow to import

    numbers = {root: number for number, root in enumerate(gains)}
    rows: Sequence[Sequence[int]] = sorted({
        tuple(sorted(numbers[root] for root in group if root in numbers)) for group in groups
    })  # fmt: skip
    rows = [row for row in rows if len(row) > 1]
    if not rows:
        return set(gains)
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)  # older SciPy's solver takes no wider indices
    columns = np.concatenate(rows, dtype=np.int32)
    excluding = sparse.csr_array((np.ones(len(columns)), columns, starts), (len(rows), len(gains)))
    worth = np.array(list(gains.values()))
    result = optimize.milp(
        -worth / worth.mean(),
        integrality=np.ones(len(gains)),
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(excluding, ub=1),
        options={"mip_rel_gap": 0},
    )
    return {root for root, share in zip(gains, result.x) if share > 0.5}
