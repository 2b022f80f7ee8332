"""An imported model with all its sizes settled, as a function of a batch of any number of rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from ipujax.importers.onnx.graph import Input
    from ipujax.importers.onnx.model import ImportedModel


@dataclasses.dataclass(frozen=True)
class Sized:
    """A model that takes a fixed number of rows is mapped over as many groups of them as a batch has."""

    model: "ImportedModel"
    sample: Mapping[str, jax.ShapeDtypeStruct]  #: one row of each input, as the host sends it
    fixed_rows: int | None = None  #: the rows of one call of the model, if it has no choice
    has_rows: bool = True  #: false if the inputs share no leading axis, so that a row is one whole call

    @property
    def params(self) -> dict[str, Any]:
        """The shapes of the weights."""
        return self.model.params

    @functools.cached_property
    def half(self) -> "Sized":
        """The same model with its activations in float16."""
        return dataclasses.replace(self, model=self.model.half())

    def inputs(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the shapes of a batch of so many rows."""
        return {name: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for name, x in self.sample.items()}

    def apply(self, params: Any, batch: Mapping[str, Any], key: jax.Array | None = None) -> dict[str, Any]:
        """Return the outputs by name. Any key costs the same, so one is made up if none is given."""
        key = jax.random.key(0) if key is None else key

        def call(*inputs: jax.Array) -> dict[str, Any]:
            outputs = self.model.apply(params, *(x if self.has_rows else x[0] for x in inputs), key=key)
            return dict(zip(self.model.output_names, jax.tree.leaves(outputs)))

        inputs = [batch[name] for name in self.sample]
        rows = len(inputs[0])
        if self.fixed_rows in (None, rows):
            return call(*inputs)
        if rows % self.fixed_rows:
            raise ValueError(
                f"the file fixes its batch at {self.fixed_rows}, so a micro-batch must have a multiple of "
                f"that many rows, not {rows}"
            )
        outputs = jax.vmap(call)(*(x.reshape(-1, self.fixed_rows, *x.shape[1:]) for x in inputs))
        return {name: jax.lax.collapse(y, 0, min(y.ndim, 2)) for name, y in outputs.items()}

    @property
    def description(self) -> str:
        """A sentence that gives the shapes of a row."""
        shapes = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.sample.items())
        return f"One sample is {shapes}." + ("" if self.has_rows else " That is one whole call of the model.")

    @functools.cached_property
    def float_outputs(self) -> list[str]:
        """The names of the outputs that a loss can be taken of."""
        outputs = jax.eval_shape(self.apply, self.params, self.inputs(self.fixed_rows or 2))
        return [name for name in self.model.output_names if jnp.issubdtype(outputs[name].dtype, jnp.floating)]


def sized(model: "ImportedModel", sizes: Mapping[str, int]) -> Sized:
    """Give a file's open sizes their values. The leading axis is the batch, if the inputs agree on it."""
    declared = _declared_shapes(model.inputs)
    leading = _leading_size(declared)
    shapes = {name: shape if leading is None else shape[1:] for name, shape in declared.items()}
    open_sizes = list(
        dict.fromkeys(size for shape in shapes.values() for size in shape if isinstance(size, str))
    )
    inputs = "; ".join(map(str, model.inputs))
    if leading in sizes:
        raise ValueError(f"{leading} is the model's batch, so --batch-size sets it")
    if unknown := sizes.keys() - open_sizes:
        raise ValueError(f"the model leaves no size {min(unknown)!r} open. Its inputs are {inputs}")
    if missing := [name for name in open_sizes if name not in sizes]:
        flag = ",".join(f"{name}=N" for name in missing)
        raise ValueError(f"the model leaves sizes open, so add --sizes {flag}. Its inputs are {inputs}")
    sample = {
        each.name: jax.ShapeDtypeStruct(
            tuple(sizes[size] if isinstance(size, str) else size for size in shapes[each.name]),
            jax.dtypes.canonicalize_dtype(each.dtype),
        )
        for each in model.inputs
    }
    return Sized(model, sample, None if isinstance(leading, str) else leading or 1, leading is not None)


def _declared_shapes(inputs: Sequence["Input"]) -> dict[str, tuple[int | str, ...]]:
    if not inputs:
        raise ValueError("the model has no inputs")
    if unknown := [each.name for each in inputs if each.shape is None]:
        raise ValueError(f"the file gives no shape for its input {unknown[0]!r}, so it needs MODULE:FUNCTION")
    return {each.name: each.shape or () for each in inputs}


def _leading_size(shapes: Mapping[str, tuple[int | str, ...]]) -> int | str | None:
    """Return the size or the name that leads every input, and that is no other axis's name."""
    if not all(shapes.values()):
        return None
    firsts = [shape[0] for shape in shapes.values()]
    if all(first == f"{name}.0" for name, first in zip(shapes, firsts)):  # none has a name of its own
        return firsts[0]
    others = {size for shape in shapes.values() for size in shape[1:] if isinstance(size, str)}
    return firsts[0] if len(set(firsts)) == 1 and firsts[0] not in others else None
