"""Say what to try when float16 fails: modules to keep in float32, or a loss scale."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ipujax.numerics.tensors import NarrowTensor
from ipujax.report import Remedy

_HEADROOM = 8  # as in PopART's automatic scale, gradients stay below an eighth of the range
_NOTABLE_LOSS = 1e-3  # the share of the backward pass's values that may round to zero without a word
_PROBING_FACTOR = 2**10
_FLOAT16_SCALES = 2.0**-14, 2.0**15
_IN_FLOAT32 = {"precision": "float32"}

Limits = tuple[float, float]  # the least and the largest loss scale


class LossScaling(NamedTuple):
    """This holds the loss scale with which a step ran, and the best one."""

    used: float
    best: float


def search_loss_scale(
    watch: Callable[[float], Sequence[NarrowTensor]],
    seen: Sequence[NarrowTensor],
    used: float,
    limits: Limits,
) -> LossScaling:
    """Find the best scale. An overflow hides the gradients after it, so `watch` then tries a lower one."""
    scale = used
    while _has_overflowing_gradients(seen) and scale > limits[0]:
        scale = max(_best_scale(seen, scale, limits) / _PROBING_FACTOR, limits[0])
        seen = watch(scale)
    return LossScaling(used, _best_scale(seen, scale, limits))


def _best_scale(tensors: Sequence[NarrowTensor], used: float, limits: Limits) -> float:
    """Return the largest power of two that leaves the largest gradient its headroom."""
    room = _room(tensors)
    if _has_overflowing_gradients(tensors):
        room = min(room, 1 / _HEADROOM)
    elif any(tensor.has_failed for tensor in tensors if tensor.phase == "forward"):
        room = min(room, 1)  # the gradients may not be the true ones
    return min(max(2.0 ** math.floor(math.log2(used * room)), limits[0]), limits[1])


def _has_overflowing_gradients(tensors: Sequence[NarrowTensor]) -> bool:
    return any(tensor.overflows for tensor in _backward(tensors))


def lost_gradients(tensors: Sequence[NarrowTensor]) -> tuple[int, int]:
    """Count the values of the backward pass that were rounded to zero, and all its values."""
    backward = _backward(tensors)
    return sum(tensor.underflows for tensor in backward), sum(tensor.size for tensor in backward)


def modules_to_keep(tensors: Sequence[NarrowTensor]) -> list[str]:
    """Name the forward pass from its first failure on, since too large a value may reach any of it."""
    forward = [tensor for tensor in tensors if tensor.phase == "forward"]
    first = next((tensor for tensor in forward if tensor.has_failed), None)
    if first is None:
        return []
    loop = first.site.within[:1]  # its next trip reads the value too
    start = next(i for i, t in enumerate(forward) if t is first or (loop and t.site.within[:1] == loop))
    healthy = {prefix for tensor in forward[:start] for prefix in _prefixes(tensor.module)}
    names = (
        next((prefix for prefix in _prefixes(tensor.module) if prefix not in healthy), _name(tensor))
        for tensor in forward[start:]
    )
    return list(dict.fromkeys(filter(None, names)))


def remedies(
    tensors: Sequence[NarrowTensor], first: NarrowTensor | None, scaling: LossScaling | None
) -> Iterator[Remedy]:
    """Yield what to try against the first failure, or else against lost gradients."""
    if first is None:
        lost, size = lost_gradients(tensors)
        if lost > _NOTABLE_LOSS * size and _room(tensors) >= 2:
            yield from _rescaled(tensors, scaling, "lifts the gradients that are rounded to zero")
    elif first.site.is_partial_sum:
        yield Remedy("a running sum overflows, though the whole sum may not", {"partials": "float32"})
    elif first.phase == "update":
        code = "keep the parameters in float32, or lower the learning rate"
        yield Remedy("the optimizer's new values leave the range", code=code, run={"precision": "mixed"})
    elif first.phase == "backward":
        if first.overflows:
            yield from _rescaled(tensors, scaling, "brings the gradients within range")
        yield _kept([_name(first)], "computes that gradient in float32")
    elif first.dtype != "float16":
        code = "give ipujax.quantize a sample with such values, or name that weight in its keep"
        yield Remedy("float8 has too small a range here", code=code, run={"precision": "float16"})
    else:
        keep = modules_to_keep(tensors)
        yield _kept(keep, "computes in float32 from there on, and no loss scale helps a forward pass")
        if keep != [_name(first)] and _name(first):
            yield Remedy("is enough if its own results fit float16", code=_autocast([_name(first)]))


def _kept(names: Sequence[str], reason: str) -> Remedy:
    return Remedy(reason, code=_autocast(names), run=_IN_FLOAT32)


def _autocast(names: Sequence[str]) -> str:
    return f"ipujax.autocast(fn, keep={list(filter(None, names))})"


def _rescaled(tensors: Sequence[NarrowTensor], scaling: LossScaling | None, reason: str) -> Iterator[Remedy]:
    """A function that takes its own gradient must also scale its own loss."""
    used, best = scaling or (1, _best_scale(tensors, 1, _FLOAT16_SCALES))
    if best == used:
        return
    shown = int(best) if best >= 1 else best
    if scaling:
        yield Remedy(reason, {"loss_scale": shown})
    else:
        code = f"multiply the loss by {shown}, divide the gradients by it in float32, and check again"
        yield Remedy(reason, code=code)


def _room(tensors: Sequence[NarrowTensor]) -> float:
    """Return the factor by which all gradients could grow, and still have their headroom."""
    return min((t.limit / _HEADROOM / t.largest for t in _backward(tensors) if t.largest), default=1.0)


def _backward(tensors: Sequence[NarrowTensor]) -> list[NarrowTensor]:
    return [tensor for tensor in tensors if tensor.phase == "backward"]


def _name(tensor: NarrowTensor) -> str:
    return tensor.module or tensor.source


def _prefixes(module: str) -> list[str]:
    return list(itertools.accumulate(module.split("/"), "{}/{}".format)) if module else []
