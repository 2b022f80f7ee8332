"""Prediction in float8, with what it gains in modeled time and what it changes in the answers."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipujax
from ipujax.train.config import RunConfig
from ipujax.train.inference.forward import call_rows, pipelined
from ipujax.train.objective import Objective
from ipujax.train.tasks.datasets import Batches, row_groups
from ipujax.train.tasks.registry import task_of

Answers = list[dict[str, Any]]


class CallCost(NamedTuple):
    """The modeled cost of one call."""

    seconds: float
    ipu_seconds: float  #: without the host's share, which no precision changes
    weight_bytes: int
    fits: bool

    @staticmethod
    def of(report: "ipujax.Report", params: Any) -> "CallCost":
        """Return the cost of the reported call with these weights."""
        return CallCost(
            seconds=report.step_seconds,
            ipu_seconds=report.step_seconds - report.seconds["host"],
            weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(params)),
            fits=report.fits,
        )


class Change(NamedTuple):
    """How two lists of answers to the same inputs differ."""

    answers: int
    changed_answers: int | None  #: in anything but their real numbers; None if those are all that they give
    mean_change: float | None  #: of those numbers, such as probabilities and scores, if there are any

    @staticmethod
    def between(before: Answers, after: Answers, config: RunConfig) -> "Change":
        """Compare the answers, one input at a time."""
        changed = 0
        gaps = []
        for old, new in zip(before, after, strict=True):
            (old_words, old_numbers), (new_words, new_numbers) = _parts(old), _parts(new)
            if old_words != new_words:
                changed += 1
            gaps += (abs(x - y) for x, y in zip(old_numbers, new_numbers, strict=True))
        return Change(
            answers=len(before),
            changed_answers=None if task_of(config).answers_are_numbers else changed,
            mean_change=statistics.fmean(gaps) if gaps else None,
        )


def _parts(answer: dict[str, Any]) -> tuple[list[Any], list[float]]:
    """Return the discrete values of an answer, of which there may be any number, and its real numbers."""
    leaves = jax.tree.leaves(answer)
    return [x for x in leaves if not isinstance(x, float)], [x for x in leaves if isinstance(x, float)]


class Comparison(NamedTuple):
    """What float8 gains on a system, and what it changes."""

    system: "ipujax.System"
    rows: int  #: in a call
    float16: CallCost
    float8: CallCost
    reference: str  #: the model's own precision, from which the answers changed
    change: Change
    scales: Mapping[str, Any]  #: of each quantized weight, by its path


class Float8Model:
    """A model whose products with weights are float8. All else is float16, partial sums included."""

    def __init__(self, config: RunConfig, params: Any, rows: Any) -> None:
        self.config = config.replace(precision="float16", partials="float16")
        objective = Objective(self.config)
        if objective.state_shapes is not None:
            raise ValueError(f"float8 does not apply to model {config.model}, since it carries state")
        self._infer = objective.infer
        self._halves = optax.tree.cast(params, jnp.float16)
        self._sample = _evenly_spaced(rows, call_rows(config))
        self.quantized = ipujax.quantize(self._infer, self._halves, self._sample)
        self.step = pipelined(self.quantized.wrap(self._infer), self.config)

    def compared(self, reference: str, change: Change) -> Comparison:
        """Price a call in float16 and in float8. `change` is from the answers in `reference`."""
        params = self.quantized.params
        report = self.step.report(params, self._sample)
        in_halves = pipelined(self._infer, self.config).report(self._halves, self._sample)
        return Comparison(
            system=report.plan.system,
            rows=call_rows(self.config),
            float16=CallCost.of(in_halves, self._halves),
            float8=CallCost.of(report, params),
            reference=reference,
            change=change,
            scales=self.quantized.scales,
        )


def _evenly_spaced(rows: Any, size: int) -> Any:
    """Return a batch from all over the input, which may be sorted."""
    groups = row_groups(rows)
    count = min(math.ceil(size / groups.shape[1]), len(groups))
    return Batches(rows, size, groups[np.linspace(0, len(groups) - 1, count).astype(int)].ravel()).share(0)
