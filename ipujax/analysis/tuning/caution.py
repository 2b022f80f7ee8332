"""Whether a doubtful plan may win, and what it costs that it may not."""

import math
from collections.abc import Iterator

from ipujax.report import Report, trust
from ipujax.report.advice import Remedy, worded
from ipujax.report.units import throughput

_WORTH_A_NOTE = 1.05  # times as fast


class Caution:
    def __init__(self, allows_doubtful: bool) -> None:
        self.allows_doubtful = allows_doubtful
        # What must stay free: a share of a tile, and a share of its temporaries.
        self.tile_share = 0.0 if allows_doubtful else trust.UNSEEN_SHARE
        self.temporaries_share = 0.0 if allows_doubtful else trust.UNSEEN_TEMPORARIES
        self._refused_seconds = math.inf

    @property
    def has_refused(self) -> bool:
        return self._refused_seconds < math.inf

    def accepts(self, report: Report) -> bool:
        if report.verdict == "doubtful" and not self.allows_doubtful:
            self.refuse(report.step_seconds)
            return False
        return report.fits

    def refuse(self, step_seconds: float) -> None:
        """Remember a plan that only its doubt rules out."""
        self._refused_seconds = min(self._refused_seconds, step_seconds)

    def excuses(self, best: Report) -> Iterator[str]:
        """A note for a winner that is doubtful after all."""
        if best.verdict == "doubtful" and not self.allows_doubtful:
            yield "Nothing was found that fits beyond doubt, so this may run out of memory on real IPUs."

    def regrets(self, best: Report, batch_size: int) -> Iterator[str]:
        """A note if a much faster plan was refused."""
        if best.step_seconds > _WORTH_A_NOTE * self._refused_seconds:
            rate = throughput(batch_size / self._refused_seconds)
            (remedy,) = worded([Remedy("lets such plans win", {"allow_doubtful": True})])
            yield f"A doubtful plan, which may not fit real IPUs, would reach about {rate}. {remedy}."
