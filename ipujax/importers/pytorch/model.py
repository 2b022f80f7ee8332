"""A PyTorch module as weights and a JAX function."""

# pyright: reportMissingImports=false

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ipujax.importers.onnx.model import ImportedModel, OnnxProgram
from ipujax.importers.pytorch.export import FlatModule, as_numpy, export, export_with_free_rows, numpy_type


class TorchModel(ImportedModel):
    """An imported module. It is exported again for inputs of a shape that no earlier export takes.

    Its `params` are the parameters that require gradients, or all if none does. On the meta device they
    are shapes. The other parameters, and the buffers that a call leaves alone, are constants.
    """

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}")
        self._call = FlatModule(module, args, kwargs)
        if not self._call.examples():
            raise TypeError("from_torch needs example inputs, as in from_torch(module, torch.randn(2, 8))")
        first = export_with_free_rows(self._call)
        weights = dict(module.named_parameters())
        trained = {name: x for name, x in weights.items() if x.requires_grad} or weights
        others = {
            name: x for name, x in (weights | dict(module.named_buffers())).items() if name not in trained
        }
        self._fixed = {name: as_numpy(x) for name, x in others.items()}
        state = {name: jnp.asarray(self._fixed.pop(name)) for name in first.program.updated}
        self._programs = [self._completed(first.program)]
        self._own_derivatives = first.own_derivatives
        super().__init__(self._programs[0], {name: _weight(x) for name, x in trained.items()}, state)
        self.output_names = first.output_names

    def apply_with_state(
        self,
        params: Mapping[str, Any],
        state: Mapping[str, Any],
        /,
        *inputs: Any,
        key: jax.Array | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        results = super().apply_with_state(params, state, *inputs, key=key)
        if not self._own_derivatives:
            return results

        def refuse(*_: Any) -> Any:
            names = ", ".join(sorted(self._own_derivatives))
            raise ValueError(
                f"the module cannot be differentiated, since an export loses the backward of {names}"
            )

        unchanged = jax.custom_jvp(lambda x: x)
        unchanged.defjvp(refuse)
        return unchanged(results)

    def state_dict(
        self, params: Mapping[str, Any], state: Mapping[str, Any] | None = None
    ) -> dict[str, torch.Tensor]:
        """Return trained weights, and any state, as the whole argument of `module.load_state_dict`."""
        if state is None and self.state:
            raise ValueError(
                f"training also changes {min(self.state)} and its like, so state_dict needs the state. Train "
                "with apply_with_state, or import the module after module.eval() to keep them as they are"
            )
        self._require_weights(params, state or {})
        values = {**self._fixed, **params, **(state or {})}
        module = self._call.wrapped
        names = {tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        return {
            name: _tensor(values[names[old]], old.dtype) if isinstance(old, torch.Tensor) else old
            for name, old in module.state_dict(keep_vars=True).items()
        }

    def _program_for(self, arrays: Sequence[jax.Array]) -> OnnxProgram:
        for program in self._programs:
            if program.accepts(arrays):
                return program
        examples = [like.new_zeros(array.shape) for like, array in zip(self._call.examples(), arrays)]
        self._programs.append(self._completed(export(self._call, examples, is_free=False).program))
        return self._programs[-1]

    def _completed(self, program: OnnxProgram) -> OnnxProgram:
        return program._replace(constants={**program.constants, **self._fixed})


def _weight(tensor: torch.Tensor) -> Any:
    if tensor.is_meta:
        return jax.ShapeDtypeStruct(
            tuple(tensor.shape), jax.dtypes.canonicalize_dtype(numpy_type(tensor.dtype))
        )
    return jnp.asarray(as_numpy(tensor))


def _tensor(array: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None), dtype=dtype)
