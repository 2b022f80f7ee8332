"""Low-rank adapters (LoRA; Hu et al., 2021): a product with `kernel + ALPHA / rank * lora_a @ lora_b`.

The two factors lie beside their kernel in the tree of parameters.
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from ipujax.models.weights import flattened

#: The dense layers that get an adapter, which are all those of attention and of the feed-forward network.
ADAPTED = frozenset({"query", "key", "value", "qkv", "output", "gate", "expand", "contract"})
ALPHA = 16  # divided by the rank, so that one learning rate suits every rank
_FACTORS = ("lora_a", "lora_b")


class AdaptedDense(nn.Dense):
    """A dense layer with an adapter, which starts at zero. The product of its factors is never formed."""

    rank: int = 8

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        outputs = super().__call__(inputs)
        down = self.param("lora_a", _FIRST_DOWN, (inputs.shape[-1], self.rank), self.param_dtype)
        up = self.param("lora_b", nn.initializers.zeros, (self.rank, self.features), self.param_dtype)
        inputs, down, up = (x.astype(outputs.dtype) for x in (inputs, down, up))
        return outputs + (inputs @ down * (ALPHA / self.rank)) @ up


_FIRST_DOWN = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # as for PyTorch's `Linear`


def is_factor(path: str) -> bool:
    """Return whether a parameter, such as "layer_0/expand/lora_a", is part of an adapter."""
    return path.rpartition("/")[2] in _FACTORS


def merged(params: Any) -> dict[str, Any]:
    """Return the parameters of the same model without adapters: each is added to its kernel, in float32."""
    leaves = flattened(params)
    for layer in [path.removesuffix("lora_a") for path in leaves if path.endswith("/lora_a")]:
        down, up = (np.asarray(leaves.pop(layer + factor), np.float32) for factor in _FACTORS)
        kernel = np.asarray(leaves[layer + "kernel"])
        leaves[layer + "kernel"] = (kernel + down * (ALPHA / len(up)) @ up).astype(kernel.dtype)
    return traverse_util.unflatten_dict(leaves, sep="/")
