"""Turn the marks of a watched run into small accumulators, which its loops and branches carry along."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ipujax.graph import compat
from ipujax.numerics.walk import Frame, Walk, apply
from ipujax.runtime.watch import Site, mark_p

EXPONENTS = range(-56, 40)  # of a histogram's bins. The first and the last also take all beyond them
COUNTS = "size", "overflows", "underflows", "invalid"
_MOST_SAMPLES = 1024  # of one result for its histogram, which costs far more for an element than a count does
_LOW_BITS = 20


class Tally(NamedTuple):
    """A tally has a row for each of some sites. Its columns are the `COUNTS`, then the histogram.

    A count is `high << 20 | low`, since a large step has more elements than an int32 can count.
    """

    low: Any
    high: Any
    largest: Any

    @staticmethod
    def zeros(rows: int) -> "Tally":
        counts = jnp.zeros((rows, len(COUNTS) + len(EXPONENTS)), jnp.int32)
        return Tally(counts, counts, jnp.zeros(rows, jnp.float32))

    def plus(self, rows: np.ndarray, other: "Tally") -> "Tally":
        """Add another tally to these rows."""
        low = self.low.at[rows].add(other.low % 2**_LOW_BITS)
        high = self.high.at[rows].add(other.high + (other.low >> _LOW_BITS)) + (low >> _LOW_BITS)
        return Tally(low % 2**_LOW_BITS, high, self.largest.at[rows].max(other.largest))

    def counts(self) -> np.ndarray:
        return (np.asarray(self.high, np.int64) << _LOW_BITS) + np.asarray(self.low)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recording:
    """A watched run gives a recording in place of its results."""

    sites: tuple[Site, ...] = field(metadata={"static": True})
    tally: Tally


def record(run: Callable[[], Any]) -> Recording:
    """Trace a watched run, and count what it marks."""
    traced = jax.make_jaxpr(run)()
    sites = _sites_in(traced)
    recorder = _Recorder(sites)
    tally, _ = recorder.body(traced, Tally.zeros(len(sites)), (), None)
    return Recording(sites, tally)


class _Summary(NamedTuple):
    counts: jax.Array
    largest: jax.Array
    bins: jax.Array  # of a sample of the elements; -1 for one that has no exponent


class _Recorder(Walk):
    """Its state is the tally of the innermost loop or branch. A body adds to that once, at its end."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._rows = {site: row for row, site in enumerate(sites)}
        self._summaries: list[tuple[Site, _Summary]] = []

    def operation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        if eqn.primitive is not mark_p:
            return apply(eqn, operands)
        self._summaries.append((eqn.params["site"], _summary(*operands)))
        return []

    def equation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        sites = _sites_in(*core.jaxprs_in_params(eqn.params))
        if not sites:
            return self.operation(eqn, operands, frame)
        if eqn.primitive.name in compat.CALLS:  # nothing here will be differentiated
            return self.call(eqn, operands, frame)
        inner = _Recorder(sites)
        inner.state = Tally.zeros(len(sites))
        results = Walk.equation(inner, eqn, operands, frame)
        self.state = self.state.plus(np.array([self._rows[site] for site in sites]), inner.state)
        return results

    def body(self, closed: compat.ClosedJaxpr, state: Any, operands: Sequence[Any], frame: Any) -> Any:
        self._summaries = []
        tally, results = super().body(closed, state, operands, frame)
        if self._summaries:
            sites, summaries = zip(*self._summaries)
            tally = tally.plus(np.array([self._rows[site] for site in sites]), _tally(summaries))
        return tally, results


def _sites_in(*jaxprs: compat.ClosedJaxpr) -> tuple[Site, ...]:
    sites = set()
    for closed in jaxprs:
        for eqn in compat.opened(closed)[0].eqns:
            inside = core.jaxprs_in_params(eqn.params)
            sites.update([eqn.params["site"]] if eqn.primitive is mark_p else _sites_in(*inside))
    return tuple(sorted(sites, key=lambda site: site.number))


@jax.jit
def _summary(wide: jax.Array, narrowed: jax.Array, from_finite: jax.Array, counts: jax.Array) -> _Summary:
    """Read a result once. XLA runs one reduction of many operands far faster than many of one."""
    limits = jnp.finfo(narrowed.dtype)
    half_a_place = 2.0 ** (math.frexp(float(limits.max))[1] - limits.nmant - 2)
    magnitude = jnp.where(counts, abs(wide), 0)
    is_finite = magnitude < np.inf
    is_too_large = (magnitude >= float(limits.max) + half_a_place) | ~jnp.isfinite(narrowed) & counts
    flags = (
        counts,
        jnp.where(is_finite, is_too_large, from_finite & (magnitude == np.inf)),
        (magnitude > 0) & (narrowed == 0),
        from_finite & jnp.isnan(magnitude),
    )
    # The bits of magnitudes are ordered as their values are.
    bits = jax.lax.bitcast_convert_type(jnp.where(is_finite, magnitude, 0), jnp.int32)
    largest, *sums = jax.lax.reduce(
        [bits, *(flag.astype(jnp.int32) for flag in flags)],
        [np.int32(0)] * (1 + len(flags)),
        lambda these, those: [jax.lax.max(these[0], those[0]), *map(jax.lax.add, these[1:], those[1:])],
        range(wide.ndim),
    )
    sample = bits.ravel()[:: _stride(bits.size)]
    exponents = (sample >> 23) - 127
    bins = jnp.where(sample > 0, jnp.clip(exponents - EXPONENTS.start, 0, len(EXPONENTS) - 1), -1)
    return _Summary(jnp.stack(sums), jax.lax.bitcast_convert_type(largest, jnp.float32), bins)


def _stride(size: int) -> int:
    """Choose a step that shares no factor with any dimension, so that a sample is not one column."""
    stride = -(-size // _MOST_SAMPLES)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _tally(summaries: Sequence[_Summary]) -> Tally:
    counts, largest, bins = zip(*summaries)
    rows = jnp.concatenate([jnp.full(len(some), row, jnp.int32) for row, some in enumerate(bins)])
    histograms = jnp.zeros((len(bins), len(EXPONENTS)), jnp.int32)
    histograms = histograms.at[rows, jnp.concatenate(bins)].add(1, mode="drop", wrap_negative_indices=False)
    return Tally(jnp.concatenate([jnp.stack(counts), histograms], 1), 0, jnp.stack(largest))
