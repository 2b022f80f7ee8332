"""A `NarrowTensor` is the record of one float16 or float8 result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from ipujax.numerics.recording import COUNTS, EXPONENTS, Recording
from ipujax.runtime.watch import Phase, Site


@dataclass(frozen=True, eq=False)
class NarrowTensor:
    """This describes one operation's result. Its counts add up over trips, micro-batches and IPUs."""

    module: str  #: the path of its scopes; in the update, the array that it replaces
    source: str  #: `file.py:line`
    phase: Phase  #: `"forward"`, `"backward"` or `"update"`
    operation: str
    dtype: str
    size: int
    overflows: int  #: values beyond the type's range, from finite operands
    underflows: int  #: values that were not zero before narrowing, and were zero after
    invalid: int  #: NaNs from finite operands, as from 0 / 0
    largest: float  #: the largest finite magnitude before narrowing
    #: How many values had each exponent of two before narrowing. A large result gives only a sample.
    histogram: Mapping[int, int] = field(repr=False)
    site: Site = field(repr=False)

    @property
    def limit(self) -> float:
        """The largest number of its type."""
        return float(jnp.finfo(self.dtype).max)

    @property
    def has_failed(self) -> bool:
        """Whether it overflowed, or became NaN, from finite operands."""
        return bool(self.overflows or self.invalid)

    def figures(self) -> list[str]:
        """Return its size, overflows, NaNs, underflows and largest value, as the cells of a table."""
        counts = self.size, self.overflows, self.invalid, self.underflows
        return [*(f"{count:,}" for count in counts), f"{self.largest:.3g}"]

    def failure(self) -> str:
        """Say where the tensor overflowed or became NaN, and how badly."""
        place = " ".join(
            filter(None, [self.module and f"in {self.module}", self.source and f"at {self.source}"])
        )
        when = "the update" if self.phase == "update" else f"the {self.phase} pass"
        what = f"{place}, in {when}" if place else f"in {when}"
        if not self.overflows:
            return (
                f"The first NaN is {what}: {self.operation} made {self.invalid:,} of {self.size:,} "
                f"{self.dtype} values NaN from finite operands."
            )
        reach = f", and reached {self.largest:.3g}" if self.largest > self.limit else ""
        return (
            f"The first overflow is {what}: {self.overflows:,} of {self.size:,} values of {self.operation} "
            f"passed {self.dtype}'s {self.limit:,.0f}{reach}."
        )


def tensors_of(recording: Recording) -> tuple[NarrowTensor, ...]:
    """Fetch a run's counts from the device, and make a record of each site."""
    tally = jax.device_get(recording.tally)
    return tuple(
        NarrowTensor(
            module=site.module,
            source=site.source,
            phase=site.phase,
            operation=f"{site.operation}'s partial sums" if site.is_partial_sum else site.operation,
            dtype=site.dtype.name,
            **dict(zip(COUNTS, row)),
            largest=largest,
            histogram={exponent: count for exponent, count in zip(EXPONENTS, row[len(COUNTS) :]) if count},
            site=site,
        )
        for site, row, largest in zip(recording.sites, tally.counts().tolist(), tally.largest.tolist())
    )
