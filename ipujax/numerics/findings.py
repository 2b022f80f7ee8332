"""`step.numerics(...)` returns a record of each narrow result, and what to make of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ipujax.columns import table
from ipujax.numerics import advice, page
from ipujax.numerics.tensors import NarrowTensor
from ipujax.report import Remedy
from ipujax.report.advice.remedy import worded
from ipujax.report.text import printable
from ipujax.report.units import counted
from ipujax.writing import write_users_file

_WORST_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Numerics:
    """These are the float16 and float8 results of one call. `print` it, or `save` it as a page."""

    tensors: tuple[NarrowTensor, ...]  #: in program order
    scaling: advice.LossScaling | None = None  #: of a training step

    @property
    def first_overflow(self) -> NarrowTensor | None:
        """The first result that overflowed from finite operands."""
        return next((tensor for tensor in self.tensors if tensor.overflows), None)

    @property
    def first_failure(self) -> NarrowTensor | None:
        """The first result that overflowed, or that became NaN, from finite operands."""
        return next((tensor for tensor in self.tensors if tensor.has_failed), None)

    @property
    def loss_scale(self) -> float | None:
        """The power of two that loses fewest gradients with room to spare. Only `train_step` has one."""
        return self.scaling.best if self.scaling else None

    @property
    def keep(self) -> list[str]:
        """The modules to add to `autocast`'s `keep`, so that the forward pass stays within range."""
        return advice.modules_to_keep(self.tensors)

    @property
    def remedies(self) -> list[Remedy]:
        """What to try, the surest first."""
        return list(advice.remedies(self.tensors, self.first_failure, self.scaling))

    @property
    def headline(self) -> str:
        """The first failure in a sentence, or else how much was lost."""
        if not self.tensors:
            return "Nothing is computed in float16 or float8."
        if first := self.first_failure:
            return first.failure()
        lost, size = advice.lost_gradients(self.tensors)
        losses = (
            f" In the backward pass, {lost / size:.2%} of the values were rounded to zero." if lost else ""
        )
        return f"Nothing overflowed in {counted(len(self.tensors), 'narrow result')}.{losses}"

    def to_dict(self) -> dict[str, Any]:
        """Return the findings as JSON data, without the histograms."""
        shown = [field.name for field in fields(NarrowTensor) if field.repr]
        return {
            "headline": self.headline,
            "advice": worded(self.remedies),
            "loss_scale": self.loss_scale,
            "tensors": [{name: getattr(tensor, name) for name in shown} for tensor in self.tensors],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page with each tensor's exponents against its type's range. It needs no network."""
        if Path(path).suffix.lower() != ".html":
            raise ValueError(f"path must end in .html, not {os.fspath(path)!r}")
        write_users_file(
            path, page.render(self.headline, worded(self.remedies), self.tensors, self.first_failure)
        )

    def __str__(self) -> str:
        lines = [self.headline]
        if worst := self._worst():
            lines += ["", *_table(worst)]
        if remedies := worded(self.remedies):
            lines += ["", "What to try:", *(f"  - {remedy}" for remedy in remedies)]
        return printable(lines)

    def __repr__(self) -> str:
        return f"<Numerics: {printable([self.headline])}>"

    def _worst(self) -> list[NarrowTensor]:
        """List the failures in program order, and then the tensors that lost the largest share."""
        failed = [tensor for tensor in self.tensors if tensor.has_failed]
        lossy = [tensor for tensor in self.tensors if tensor.underflows and not tensor.has_failed]
        lossy.sort(key=lambda tensor: -tensor.underflows / tensor.size)
        return [*failed, *lossy][:_WORST_SHOWN]


def _table(tensors: Sequence[NarrowTensor]) -> list[str]:
    rows: list[Sequence[str]] = [
        ("module", "line", "pass", "operation", "values", "overflows", "NaNs", "underflows", "largest")
    ]
    for tensor in tensors:
        names = (printable([name or "-"]) for name in (tensor.module, tensor.source))
        rows.append((*names, tensor.phase, tensor.operation, *tensor.figures()))
    return [f"  {line}" for line in table(rows, "<<<<>>>>>").splitlines()]
