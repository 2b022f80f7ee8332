"""Follow weights through a graph: which values still show one, who reads those, and what they determine."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ipujax.graph.control import wiring
from ipujax.graph.ir import Graph, Node, Value, total_bytes
from ipujax.ops import shows_operand
from ipujax.ops.views import source_axes

Sources = Mapping[Value, tuple[Value, ...]]  # the parameters behind each value that they alone determine
_SUMMARY_BYTES = 64


class Alias(NamedTuple):
    """An alias is a value that is still a weight: viewed, cast, or passed into a loop or a branch."""

    weight: Value
    # The weight's axis behind each of its own, as long as it has the weight's blocks, where they lie.
    axes: tuple[int | None, ...] | None

    def through(self, node: Node) -> "Alias":
        """Return the alias that a view or a cast makes of this one."""
        order = source_axes(node)
        if order is None or self.axes is None:
            return Alias(self.weight, None)
        return Alias(self.weight, tuple(None if axis is None else self.axes[axis] for axis in order))


class Use(NamedTuple):
    """A use is an alias as the operand of a node that does more than show it."""

    node: Node
    position: int
    weight: Value
    axes: tuple[int | None, ...] | None


class WeightFlow:
    """A flow follows weights through the nodes that it `passes`, and into the loops that it `enters`.

    It finds their `aliases`, the weights themselves included, and their `uses` in program order.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Iterable[Value],
        passes: Callable[[Node], bool] = shows_operand,
        enters: Callable[[Node], bool] = lambda node: True,
    ) -> None:
        self.aliases = {weight: Alias(weight, tuple(range(len(weight.shape)))) for weight in weights}
        self.uses: list[Use] = []
        self._passes = passes
        self._enters = enters
        self._follow(graph)

    def _follow(self, graph: Graph) -> None:
        aliases = self.aliases
        for node in graph.nodes:
            if aliases.keys().isdisjoint(node.inputs):
                continue
            read = {
                position: aliases[value] for position, value in enumerate(node.inputs) if value in aliases
            }
            if self._passes(node):
                aliases.update(dict.fromkeys(node.outputs, read[min(read)].through(node)))
            elif node.bodies and self._enters(node):
                self._enter(node, read)
            else:
                self.uses += (Use(node, position, *alias) for position, alias in read.items())

    def _enter(self, node: Node, read: Mapping[int, Alias]) -> None:
        wires = wiring(node)
        for body, positions in zip(node.bodies, wires.operands):
            for inner, position in zip(body.inputs, positions):
                if alias := read.get(position):
                    moves = position in wires.carried or position in wires.sliced
                    self.aliases[inner] = Alias(alias.weight, None) if moves else alias
            self._follow(body)


def parameter_sources(
    graph: Graph,
    parameters: Iterable[Value],
    is_layer: Callable[[Node, Sources], bool] = lambda node, sources: False,
) -> Sources:
    """Return the values that only parameters and constants determine, each with the parameters behind it.

    The results of a node that `is_layer` count as activations. A summary has no parameters behind it,
    since a penalty on the weights is no use of them.
    """
    sources: dict[Value, tuple[Value, ...]] = {value: (value,) for value in parameters}
    for node in graph.nodes:
        for value in node.inputs:
            if value not in sources and value.data is None:
                break
        else:
            if not node.has_effects and not is_layer(node, sources):
                behind = () if summarises(node) else parameters_read(node, sources)
                sources.update(dict.fromkeys(node.outputs, behind))
    return sources


def is_derived(node: Node, sources: Sources) -> bool:
    """Return whether only parameters and constants determine a node's results."""
    return bool(node.outputs) and node.outputs[0] in sources


def parameters_read(node: Node, sources: Sources) -> tuple[Value, ...]:
    """Return the parameters behind a node's operands, each once."""
    return tuple({parameter: None for value in node.inputs for parameter in sources.get(value, ())})


def summarises(node: Node) -> bool:
    """Return whether a forward pass boils tensors down to a few numbers here, as for a weight's norm."""
    return total_bytes(node.outputs) <= _SUMMARY_BYTES < total_bytes(node.inputs) and not node.scope.backward
