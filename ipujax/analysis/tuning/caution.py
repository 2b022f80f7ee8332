"""Whether a doubtful plan may win, and what it costs that it may not."""

import math
from collections.abc import Iterable, Iterator

from ipujax.report import Report, trust
from ipujax.report.advice import Remedy, worded
from ipujax.report.units import throughput

# A short ladder, so that trials share their searches for each operation's split.
PROPORTIONS = 1.0, 0.6, 0.45, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.07, 0.05, 0.03
_WORTH_A_NOTE = 1.05  # times as fast


class Caution:
    def __init__(self, allows_doubtful: bool) -> None:
        self.allows_doubtful = allows_doubtful
        self.margin = trust.Margin() if allows_doubtful else trust.UNSEEN
        self._refused_seconds = math.inf

    def tighter(self, report: Report) -> float | None:
        """The memory proportion that may lift the doubt on a plan, if that is all that rules it out."""
        if not report.fits or self.accepts(report):
            return None
        shares = trust.tile_shares(report.plan)
        most = self.margin.affordable(*shares)[self.margin.excess(*shares) >= 0].min(initial=1)
        loosest = max(report.plan.proportions)
        return next((each for each in PROPORTIONS if each <= most and each < loosest), None)

    def accepts(self, report: Report) -> bool:
        """Whether it may win. If only doubt is against it, it is remembered for `regrets`."""
        if report.verdict == "doubtful" and not self.allows_doubtful:
            self.refuse(report.step_seconds)
            return False
        return report.fits

    def refuse(self, step_seconds: float) -> None:
        """Remember a plan that only its doubt rules out."""
        self._refused_seconds = min(self._refused_seconds, step_seconds)

    def refused_all(self, reports: Iterable[Report]) -> bool:
        """Whether none may win, though a search that allowed doubt would find a winner."""
        return not any(map(self.accepts, reports)) and self._refused_seconds < math.inf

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
