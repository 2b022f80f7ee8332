"""`ipujax.quantize` gives a function and its weights float8 products, as a C600 has them.

A tensor is stored as `x / 2**scale`, with one scale for the whole of it. A product of two such tensors gives
float16. Scales are kept by weight, so they serve any function that uses those weights, at any shape.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ipujax.graph import compat
from ipujax.graph.scaled import scaled_cast, scaled_product
from ipujax.numerics.walk import Frame, apply
from ipujax.transforms.checks import require_callable
from ipujax.transforms.weight_uses import Follower, Weight, summed_channels

_FLOAT8 = jnp.float8_e4m3fnuz  # for weights and inputs alike, as in the vendor's PopRT examples
_LEAST_SCALE, _MOST_SCALE = -32, 31  # six bits (Poplar's QuarterFloat.hpp)
_HEADROOM = 4  # for inputs beyond the sample's
_FEW_CHANNELS = 16  # one pass of the float16 unit takes so many, so float8 cannot gain


class Scales(NamedTuple):
    """A product's scales are exponents of two."""

    weight: int
    input: int  #: of whatever is multiplied by the weight


@dataclass(frozen=True, eq=False)
class Quantized:
    """This holds the float8 weights that `quantize` gives, and their scales."""

    params: Any  #: like the given ones, with the converted weights in float8
    scales: Mapping[str, Scales]  #: of each converted weight, by its path, such as `layer_0/expand/kernel`
    _dtypes: Mapping[str, Any]  # that those weights had

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Turn `fn(params, ...)`, written for the original weights, into a function of these `params`."""
        require_callable("fn", fn)

        @functools.wraps(fn)
        def in_float8(params: Any, *args: Any, **kwargs: Any) -> Any:
            leaves = _by_path(params)
            for path in self.scales:
                if getattr(leaves.get(path), "dtype", None) != _FLOAT8:
                    raise TypeError(f"params has no float8 weight {path}; pass the params that quantize gave")
            types = {
                path: jax.typeof(leaves[path]).update(dtype=dtype) for path, dtype in self._dtypes.items()
            }
            return _Converter(self.scales).follow(
                lambda weights: fn(_replaced(params, weights), *args, **kwargs), types, leaves
            )

        return in_float8


def quantize(fn: Callable[..., Any], params: Any, *sample: Any, keep: Collection[str] = ()) -> Quantized:
    """Put into float8 each weight that `fn(params, *sample)` uses only in matmuls and convolutions.

    >>> small = ipujax.quantize(model.apply, params, batch)
    >>> logits = ipujax.jit(small.wrap(model.apply), system="c600", partials="float16")(small.params, batch)

    Args:
        sample: typical arguments, with real values. `fn` runs once on them, in plain JAX, and the largest
            input of each product decides its scale.
        keep: a weight stays as it is if its path holds one of these, such as `"classifier"`.
    """
    require_callable("fn", fn)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in jax.tree.leaves((params, sample))):
        raise TypeError("quantize takes its scales from real values: not from shapes, and not inside a jit")
    weights = _candidates(params, [keep] if isinstance(keep, str) else keep)
    calibrator = _Calibrator()

    def run(weights: dict[str, Any]) -> Any:
        types = {path: jax.typeof(x) for path, x in weights.items()}
        return calibrator.follow(lambda own: fn(_replaced(params, own), *sample), types, weights)

    # As constants, the sample's arrays would be worked on by the compiler, which is very slow.
    jaxpr, closed_over, _ = compat.closure_converted(run, weights)
    jax.block_until_ready(jax.jit(compat.as_function(jaxpr))(*closed_over, *jax.tree.leaves(weights)))
    jax.effects_barrier()
    chosen = {
        path: x for path, x in weights.items() if path in calibrator.peaks and path not in calibrator.unsuited
    }
    if not chosen:
        raise ValueError(
            "no weight can be float8: none is used only in matmuls or convolutions over more than "
            f"{_FEW_CHANNELS} channels"
        )
    scales = {
        path: Scales(
            weight=_scale(float(abs(np.asarray(x, np.float32)).max()), f"the weight {path}"),
            input=_scale(
                _HEADROOM * float(np.max(calibrator.peaks[path])), f"on this sample, the input of {path}"
            ),
        )
        for path, x in chosen.items()
    }
    narrowed = {path: scaled_cast(x, _FLOAT8, -scales[path].weight) for path, x in chosen.items()}
    return Quantized(_replaced(params, narrowed), scales, {path: x.dtype for path, x in chosen.items()})


def _candidates(params: Any, keep: Collection[str]) -> dict[str, Any]:
    leaves = _by_path(params)
    for word in keep:
        if not any(word in path for path in leaves):
            raise ValueError(
                f"keep has {word!r}, but no weight's path does. One is {next(iter(leaves), '')!r}"
            )
    return {
        path: x
        for path, x in leaves.items()
        if isinstance(x, jax.Array | np.ndarray) and x.ndim > 1 and x.size and x.itemsize > 1
        if jnp.issubdtype(x.dtype, jnp.floating) and not any(word in path for word in keep)
    }


def _scale(peak: float, what: str) -> int:
    """Return the least exponent at which `peak` is within float8's range."""
    if not math.isfinite(peak):
        raise ValueError(f"{what} is not finite, so it has no float8 scale")
    wanted = math.ceil(math.log2(peak / float(jnp.finfo(_FLOAT8).max))) if peak else 0
    return min(max(wanted, _LEAST_SCALE), _MOST_SCALE)


def _path(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _by_path(params: Any) -> dict[str, Any]:
    leaves = {}
    for keys, leaf in jax.tree.leaves_with_path(params):
        if (path := _path(keys)) in leaves:
            raise ValueError(f"two leaves of params have the path {path}")
        leaves[path] = leaf
    return leaves


def _replaced(params: Any, leaves: Mapping[str, Any]) -> Any:
    return jax.tree.map_with_path(lambda keys, leaf: leaves.get(_path(keys), leaf), params)


class _Calibrator(Follower):
    """This runs the function as it is, and notes how each weight is used."""

    def __init__(self) -> None:
        self.peaks: dict[str, list[float]] = {}  # of its inputs; a branch that never ran gives none
        self.unsuited: set[str] = set()

    def ipu_call(self, call: Any, operands: list[Any], frame: Frame) -> Sequence[Any]:
        """Run a call in plain JAX, since the original weights need not fit the IPU."""
        arguments, _ = call.split(operands)
        return self.run(call.jaxpr, arguments, frame)

    def product(self, eqn: Any, operands: list[Any], position: int, memo: dict[Any, Any]) -> Any:
        weight, x = operands[position], operands[1 - position]
        is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
        if summed_channels(eqn) <= _FEW_CHANNELS or not is_float:
            self.unsuited.add(weight.name)
        else:
            peak = jnp.abs(jnp.asarray(x, jnp.float32)).max(initial=0)
            jax.debug.callback(functools.partial(self._note, weight.name), peak)
        array = jnp.asarray(weight.array, eqn.invars[position].aval.dtype)
        return apply(eqn, [x, array] if position else [array, x])[0]

    def plain(self, weight: Weight, dtype: Any) -> Any:
        self.unsuited.add(weight.name)
        return jnp.asarray(weight.array, dtype)

    def _note(self, name: str, peak: Any) -> None:
        self.peaks.setdefault(name, []).append(float(peak))


class _Converter(Follower):
    """This runs the function on float8 weights, which have these scales."""

    def __init__(self, scales: Mapping[str, Scales]) -> None:
        self.scales = scales

    def product(self, eqn: Any, operands: list[Any], position: int, memo: dict[Any, Any]) -> Any:
        weight, x = operands[position], operands[1 - position]
        scales = self.scales[weight.name]
        key = id(x), scales.input
        if key not in memo:  # products of one input, such as queries, keys and values, share its cast
            memo[key] = scaled_cast(x, _FLOAT8, -scales.input)
        pair = [memo[key], weight.array] if position else [weight.array, memo[key]]
        result = scaled_product(eqn.primitive, pair, scales.weight + scales.input, **eqn.params)
        return result.astype(eqn.outvars[0].aval.dtype)

    def plain(self, weight: Weight, dtype: Any) -> Any:
        return (weight.array.astype(jnp.float32) * 2.0 ** self.scales[weight.name].weight).astype(dtype)
