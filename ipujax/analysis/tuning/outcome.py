"""What the results of both tuners share."""

from typing import Any, Generic, Protocol, TypeVar

from ipujax.hardware import System
from ipujax.report import Report, settings


class _Found(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


Found = TypeVar("Found", bound=_Found)


class Outcome(Generic[Found]):
    """The best configurations found, the best first. If there is none, `obstacle` says why."""

    system: System
    configurations: tuple[Found, ...]
    obstacle: str | None
    notes: tuple[str, ...]
    search_seconds: float  # measured, by the wall clock

    @property
    def best(self) -> Found:
        if not self.configurations:
            raise ValueError(self.obstacle)
        return self.configurations[0]

    def __repr__(self) -> str:
        lines = [self.obstacle] if self.obstacle else self._ranking()
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _ranking(self) -> list[str]:
        raise NotImplementedError

    def _data(self, format_name: str, version: int, **own: Any) -> dict[str, Any]:
        return {
            "format": format_name,
            "version": version,
            "times": "modeled",
            "system": settings.plain_system(self.system),
            **own,
            "configurations": [found.to_dict() for found in self.configurations],
            "obstacle": self.obstacle,
            "notes": list(self.notes),
            "search_seconds": self.search_seconds,
        }


def fit_in_words(report: Report) -> str:
    """Of a configuration that was returned, and so at least fits by the estimate."""
    return "fits" if report.verdict == "fits" else "DOUBTFUL: it may not fit"
