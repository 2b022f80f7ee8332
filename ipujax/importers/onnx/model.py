"""What an importer returns."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.evaluation import evaluate
from ipujax.importers.onnx.graph import Input, OnnxGraph


class OnnxProgram(NamedTuple):
    """A graph, with all that it needs but the weights and the state."""

    graph: OnnxGraph
    inputs: tuple[Input, ...]
    constants: Mapping[str, np.ndarray]
    updated: tuple[str, ...] = ()  #: the state whose new values are the graph's last outputs
    aliases: Mapping[str, str] = {}  #: the graph's own names for weights and constants

    def accepts(self, arrays: Sequence[Any]) -> bool:
        """Return whether the graph takes arrays of these shapes."""
        return all(wanted.accepts(array.shape) for wanted, array in zip(self.inputs, arrays))


class ImportedModel:
    """Weights, and a JAX function of them.

    Attributes:
        params: the weights that training changes, by their own names.
        state: what a forward pass changes, such as the running statistics of a batch norm that is training.
        inputs: the name, type and shape of each input.
        output_names: the name of each output.
    """

    def __init__(self, program: OnnxProgram, params: dict[str, Any], state: dict[str, Any]) -> None:
        self._program = program
        self._shapes = {name: array.shape for name, array in (params | state).items()}
        self._names = frozenset(params), frozenset(state)
        self._is_half = False
        self.params = params
        self.state = state
        self.inputs = program.inputs
        self.output_names = program.graph.outputs

    def apply(self, params: Mapping[str, Any], /, *inputs: Any, key: jax.Array | None = None) -> Any:
        """Return the model's one output, or a tuple of several. Dropout that is on needs a `key`."""
        return self.apply_with_state(params, self.state, *inputs, key=key)[0]

    def apply_with_state(
        self,
        params: Mapping[str, Any],
        state: Mapping[str, Any],
        /,
        *inputs: Any,
        key: jax.Array | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Return what `apply` does and the new state, as `train_step(..., has_state=True)` wants it."""
        self._require_weights(params, state)
        if len(inputs) != len(self.inputs):
            raise ValueError(f"the model takes {_listed(self.inputs)}, but it got {len(inputs)} inputs")
        arrays = list(map(_as_input, self.inputs, inputs))
        program = self._program_for(arrays)
        weights = {name: jnp.asarray(array) for name, array in {**params, **state}.items()}
        values = {**program.constants, **weights}
        values |= {alias: values[name] for alias, name in program.aliases.items()}
        results = evaluate(
            program.graph, values | dict(zip(program.graph.inputs, arrays)), key, self._is_half
        )
        count = len(results) - len(program.updated)
        outputs = results[0] if count == 1 else tuple(results[:count])
        updated = {
            name: new.astype(weights[name].dtype) for name, new in zip(program.updated, results[count:])
        }
        return outputs, {**state, **updated}

    def half(self) -> Self:
        """Return the model with all its activations in float16, and its weights narrowed where they are used.

        Only sums inside a norm or a reduction stay in float32, so `ipujax.autocast` is safer in training.
        """
        narrow = copy.copy(self)
        narrow._is_half = True
        return narrow

    def _program_for(self, arrays: Sequence[jax.Array]) -> OnnxProgram:
        if not self._program.accepts(arrays):
            shapes = ", ".join(str(list(array.shape)) for array in arrays)
            raise ValueError(f"the model takes {_listed(self.inputs)}, but it got the shapes {shapes}")
        return self._program

    def _require_weights(self, params: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        for role, given, names in zip(("params", "state"), (params, state), self._names):
            if not isinstance(given, Mapping):
                raise TypeError(
                    f"{role} must be a dictionary like model.{role}, not a {type(given).__name__}"
                )
            if odd := names.symmetric_difference(given):
                raise ValueError(f"{role} must have the keys of model.{role}, but differs in {min(odd)!r}")
            for name, array in given.items():
                if jnp.shape(array) != self._shapes[name]:
                    raise ValueError(
                        f"{name} must have the shape {self._shapes[name]}, not {jnp.shape(array)}"
                    )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {_listed(self.inputs)}, with {len(self.params)} weights>"


def _as_input(wanted: Input, given: Any) -> jax.Array:
    """Convert an input to the model's type, unless that would drop its fractions."""
    array = jnp.asarray(given)
    if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(wanted.dtype, jnp.floating):
        raise ValueError(f"the model takes {wanted}, but it got {array.dtype}")
    return array.astype(jax.dtypes.canonicalize_dtype(wanted.dtype))


def _listed(inputs: Sequence[Input]) -> str:
    return f"({', '.join(map(str, inputs))})"
