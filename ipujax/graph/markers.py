"""Markers say where, when and how often operations run.

They are name scopes, so they do nothing in plain JAX and survive `grad` and `checkpoint`.
"""

import numbers
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

TRANSPOSED = "transpose()"
SKEW_UNITS = 10**6  # a scope counts a share in these
_TAG = re.compile(r"ipujax_(ipu|stage|span|origin|backward|trips|skew|stationary)_(\d+(?:_\d+)*)")


def virtual_graph(ipu: int) -> AbstractContextManager[Any]:
    """Place the operations inside the `with` block on this IPU of a replica."""
    return jax.named_scope(tag("ipu", _index("virtual_graph", ipu)))


def pipeline_stage(stage: int) -> AbstractContextManager[Any]:
    """Put the operations inside the `with` block in this stage of a pipeline."""
    return jax.named_scope(tag("stage", _index("pipeline_stage", stage)))


def expected_trips(trips: int, *inner: int) -> AbstractContextManager[Any]:
    """Price the outermost `while` loops inside the `with` block for so many trips.

    Each further number is for the loops one level deeper. All of them still run their real trips.
    """
    return jax.named_scope(tag("trips", *(_index("expected_trips", count) for count in (trips, *inner))))


def skewed_indices(share: float) -> AbstractContextManager[Any]:
    """Price the gathers and scatters inside the `with` block as if this share of their indices named one row.

    That is what padding does. One worker then adds all those updates. The backward pass is priced likewise.
    """
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"skewed_indices takes a Python number, not {share!r}")
    if not 0 <= float(share) <= 1:
        raise ValueError(f"skewed_indices takes a share from 0 to 1, not {share}")
    return jax.named_scope(tag("skew", round(float(share) * SKEW_UNITS)))


def tag(field: str, *values: int) -> str:
    """Return the scope name that sets one field of `Scope`."""
    return f"ipujax_{field}_{'_'.join(map(str, values))}"


class Scope(NamedTuple):
    """A scope is what an equation's name stack says about it."""

    path: str = ""  # the user's own scopes, such as Linen's module names
    ipu: int | None = None
    stage: int | None = None
    origin: int | None = None  # the equation of a pipelined function that this one derives from
    span: int = 0  # the equation from which the tag of an origin counts
    backward: int = 0  # 1 in the backward pass of a pipelined function
    transposed: bool = False  # in any backward pass
    recomputed: bool = False
    trips: tuple[int, ...] = ()  # that a `while` loop is expected to make, then those nested in it
    skew: int = 0  # the share of a lookup's indices that name one row, in `SKEW_UNITS`
    stationary: int = 0  # 1 if a lookup's table stays where it lies, and its indices ascend

    def enter(self, names: tuple[str, ...], origin_paths: Sequence[str] = ()) -> "Scope":
        """Return the scope of an equation nested in this one. The innermost marker wins.

        An equation with an origin starts from that one's path, since layers that share a trace differ in it.
        """
        fields: dict[str, Any] = {}
        path = []
        for name in names:
            if found := _TAG.fullmatch(name):
                values = tuple(map(int, found[2].split("_")))
                fields[found[1]] = values if found[1] == "trips" else values[0]
            elif name == "rematted_computation":
                fields["recomputed"] = True
            elif name == TRANSPOSED:
                fields["transposed"] = True
            elif name != "checkpoint":
                path.append(name)
        outer, inner = self.path, "/".join(path)
        if "origin" in fields:
            origin: int = fields["origin"] + fields.get("span", self.span)
            fields["origin"] = origin
            outer = origin_paths[origin] if origin_paths else outer
        is_longer = inner and not f"/{outer}".endswith(f"/{inner}")  # a body may repeat its caller's steps
        return self._replace(**fields, path="/".join(filter(None, (outer, inner))) if is_longer else outer)

    def cost_tags(self) -> list[str]:
        """Return the names that state what the user said of costs, for a node that is traced again."""
        tags = [tag("trips", *self.trips)] if self.trips else []
        if self.skew:
            tags.append(tag("skew", self.skew))
        if self.stationary:
            tags.append(tag("stationary", self.stationary))
        return tags

    @property
    def is_marked(self) -> bool:
        """Return whether the user has given an IPU or a stage."""
        return self.ipu is not None or self.stage is not None


def _index(marker: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{marker} takes a Python integer, not {value!r}")
    if value < 0:
        raise ValueError(f"{marker} takes a number from 0 up, not {value}")
    return int(value)
