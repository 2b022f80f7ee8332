"""Name the points where a pipeline can be cut as `stages=` takes them. This is the inverse of `names`."""

import collections
import itertools
from collections.abc import Iterator

from ipujax.plan.stages.assignment import Dataflow
from ipujax.plan.stages.stacks import stacked_weights

_FEW_MATRICES = 8  # with fewer, even a cut between a matrix and its bias is worth having


def cut_names(flow: Dataflow) -> dict[int, str]:
    """Give the briefest name of each position that has one. Those come before a parameter's first use."""
    first_uses: dict[str, int] = {}  # of each run of path components
    for weight, uses in flow.uses.items():
        parts = _path(weight.name)
        for start in range(len(parts)):
            for stop in range(start + 1, len(parts) + 1):
                name = "/".join(parts[start:stop])
                first_uses[name] = min(uses[0], first_uses.get(name, uses[0]))

    found: dict[int, list[str]] = collections.defaultdict(list)
    is_coarse = sum(len(weight.shape) > 1 for weight in flow.uses) < _FEW_MATRICES
    for weight, uses in flow.uses.items():
        parts = _path(weight.name)
        if "." in weight.name:
            names = _pytorch_names(parts)
        else:
            names = _names(parts if is_coarse or len(weight.shape) > 1 else parts[:-1])
        found[uses[0]] += (name for name in names if first_uses[name.replace(".", "/")] == uses[0])
    for index, weights in stacked_weights(flow.top_level).items():
        stacked = [_path(weight.name) for weight, trip in weights.items() if trip is None]
        stacked = [path for path in stacked if path]
        if stacked and (layer := flow.top_level.cut_points[index][1]):
            shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*(p[:-1] for p in stacked)))
            module = [parts[0] for parts in shared] or stacked[0]
            found[index] = ["/".join([*module, str(layer)])]
    return {flow.cut_before(index): names[0] for index, names in found.items() if names}


def _path(name: str) -> list[str]:
    """Split a name such as `params/layers/w[3:6]` into `layers` and `w`. Dots split it too."""
    return name.partition("[")[0].replace(".", "/").split("/")[1:]


def _pytorch_names(parts: list[str]) -> Iterator[str]:
    """Yield the whole name of each module around a weight, but for lists, which are never called."""
    return (".".join(parts[:stop]) for stop in range(1, len(parts)) if not parts[stop].isdigit())


def _names(parts: list[str]) -> Iterator[str]:
    """Yield a path's names, outer modules and short names first. A number alone would be cryptic."""
    for stop in range(1, len(parts) + 1):
        for start in reversed(range(stop)):
            # `dense` names every layer's, so it serves only the first, and would mislead.
            is_clear = start == 0 or (not parts[start].isdigit() and parts[start][-1:].isdigit())
            if is_clear:
                yield "/".join(parts[start:stop])
