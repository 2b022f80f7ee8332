"""Find the cut points that the module names of `stages=` stand for."""

from collections.abc import Mapping, Sequence

from ipujax.graph.ir import Value
from ipujax.graph.top_level import CutPoint, TopLevelGraph
from ipujax.plan.stages.stacks import stacked_weights

_SHOWN_MODULES = 12


def names_module(path: str, name: str) -> bool:
    """Return whether a parameter's path holds a module's name as whole components."""
    return f"/{_with_slashes(name).strip('/')}/" in f"/{_with_slashes(path)}/"


def module_and_trip(name: str) -> tuple[str, str]:
    """Part a name such as `layers/8` or `layers.8` before its last component."""
    module, _, trip = _with_slashes(name).rpartition("/")
    return module, trip


def _with_slashes(path: str) -> str:
    """Let dots part components too, as in PyTorch's names."""
    return path.replace(".", "/")


def module_starts(
    names: Sequence[str], whole: TopLevelGraph, first_uses: Mapping[Value, CutPoint]
) -> list[CutPoint]:
    """Find where a parameter of each module is first used. `"layers/8"` may be a trip of a scan."""
    scans = stacked_weights(whole)
    # A parameter that the function itself stacks for a scan is first used on its own trip.
    first_uses = dict(first_uses)
    for index, weights in scans.items():
        uid = whole.graph.nodes[index].uid
        stacked = (weight for weight in weights if first_uses.get(weight) == (uid, 0))
        first_uses.update((weight, (uid, weights[weight] or 0)) for weight in list(stacked))
    starts = []
    for name in names:
        uses = [cut_point for weight, cut_point in first_uses.items() if names_module(weight.name, name)]
        starts.append(min(uses) if uses else _layer_of_scan(name, whole, scans, list(first_uses)))
    require_order(names, starts)
    return starts


def require_order(names: Sequence[str], starts: Sequence[CutPoint]) -> None:
    """Refuse names whose stages would be repeated or out of order."""
    if list(starts) != sorted(set(starts)):
        ordered = list(dict(sorted(zip(starts, names))).values())
        raise ValueError(f"stages={list(names)} are repeated or out of order; stages={ordered} would work")


def _layer_of_scan(
    name: str, whole: TopLevelGraph, scans: Mapping[int, Mapping[Value, int | None]], weights: Sequence[Value]
) -> CutPoint:
    module, layer = module_and_trip(name)
    if not layer.isdigit():
        raise _no_such_module(name, weights)
    for index, scanned in scans.items():
        if any(names_module(weight.name, module) for weight in scanned):
            scan = whole.graph.nodes[index]
            layers = scan.params["length"]
            if int(layer) >= layers:
                raise ValueError(
                    f"stages: {name!r} is past the last of {layers} layers, {module}/{layers - 1}"
                )
            return scan.uid, int(layer)
    stacked = [weight.name for weight in weights if weight.shape[2:] and names_module(weight.name, module)]
    if stacked and not any(f"/{module}/0/" in f"{path}/" for path in stacked):
        raise ValueError(
            f"stages: {name!r} would cut {stacked[0]}, which is possible only if it reaches a scan as it is, "
            "or through transposes and arithmetic"
        )
    raise _no_such_module(name, weights)


def _no_such_module(name: str, weights: Sequence[Value]) -> ValueError:
    paths = (weight.name.partition("/")[2] for weight in weights)
    modules = list(dict.fromkeys(path.rpartition("/")[0] or path for path in paths if path))
    shown = ", ".join(modules[:_SHOWN_MODULES]) + (", ..." if len(modules) > _SHOWN_MODULES else "")
    known = f"There are: {shown}" if modules else "Its parameters have no names; put them in a dict or list"
    return ValueError(f"stages: {name!r} names no module that the function uses. {known}")
