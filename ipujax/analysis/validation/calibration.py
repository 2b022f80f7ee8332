"""Fit the timing model's constants to measurements, by gradient descent through the plans' times.

New constants change which splits are fastest, so fitting alternates with planning.
"""

import collections
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from ipujax.analysis.validation.measurements import Case, read_cases
from ipujax.hardware import System
from ipujax.plan import Plan
from ipujax.timing import timeline_seconds


class Constant(NamedTuple):
    start: float  # PopLibs' own estimate, where it has one
    trust: float  # how strongly the fit is drawn back to it
    meaning: str


CONSTANTS = {
    "launch_cycles": Constant(170, 1, "cycles to start a kernel's workers"),
    "amp_block_cycles": Constant(
        145, 1, "cycles for each block of weights in the matrix unit, beyond loading it"
    ),
    "vector_slot_cycles": Constant(1, 3, "cycles for each slot counted in an elementwise kernel"),
    "reduce_slot_cycles": Constant(1, 1, "cycles for each slot counted in a reduction"),
    "send_byte_cycles": Constant(0.1, 0.1, "cycles that an exchange lasts longer for each byte a tile sends"),
    "index_scan_cycles": Constant(1, 0.1, "cycles for each slot counted in looking at an index"),
    "index_word_cycles": Constant(1, 0.1, "cycles for each slot counted in serving an index"),
    "gather_cycles": Constant(600, 0.1, "fixed cycles of a gather"),
    "split_gather_cycles": Constant(2000, 0.1, "further cycles of a gather whose rows lie on several tiles"),
    "scatter_cycles": Constant(2000, 0.1, "fixed cycles of a scatter"),
    "scatter_word_cycles": Constant(3, 0.1, "cycles to prepare and store each 4 bytes of a scatter's result"),
    "streaming_copy_seconds": Constant(2e-5, 0.1, "seconds to start a copy to or from Streaming Memory"),
}
_ROUNDS, _STEPS = 4, 400
_PULL = 0.003  # of the start, against a mean absolute error in log time
_MOST_FOLDS = 4


class Errors(NamedTuple):
    """Mean absolute errors in time, as shares of the measured time."""

    rows: int
    fitted: float
    worst: float
    cross_validated: float | None  # each family of rows predicted by a fit without it
    refused: int  # rows that ran on hardware but are said not to fit


class Calibration(NamedTuple):
    constants: dict[str, float]
    errors: dict[str, Errors]

    def to_yaml(self) -> str:
        """A system file: it can be given wherever a system is named."""
        numbers = {name: np.format_float_positional(x, trim="-") for name, x in self.constants.items()}
        lines = (f"{name}: {text}  # [fitted] {CONSTANTS[name].meaning}" for name, text in numbers.items())
        return "\n".join(["# Written by `ipujax calibrate`.", "version: 1", "base: bow", *lines, ""])


def calibrate(folder: str | os.PathLike[str], progress: bool = False) -> Calibration:
    """A constant that no row bears on keeps its starting value."""
    cases = read_cases(folder)
    constants = {name: constant.start for name, constant in CONSTANTS.items()}
    with tqdm(
        total=(_ROUNDS + 1) * len(cases), desc="planning", disable=None if progress else True, leave=False
    ) as bar:

        def planned() -> _Batch:
            plans = []
            for case in cases:
                plans.append(case.plan(**constants))
                bar.update()
            return _Batch(cases, plans)

        for _ in range(_ROUNDS):
            constants = planned().fit(np.ones(len(cases)), constants)
        return Calibration(constants, planned().errors(constants))


class _Batch:
    """The counts of many plans, stacked so that one gradient covers them all."""

    def __init__(self, cases: Sequence[Case], plans: Sequence[Plan]) -> None:
        self.cases, self.fits = cases, np.array([plan.fits for plan in plans])
        self.tables = np.array([case.table for case in cases])
        alike: dict[tuple[System, tuple[int, ...]], list[int]] = collections.defaultdict(list)
        for index, plan in enumerate(plans):
            alike[plan.system, plan.counts.shape].append(index)
        self._stacks = [
            (system, np.stack([plans[i].counts for i in rows]), np.stack([plans[i].repeats for i in rows]))
            for (system, _), rows in alike.items()
        ]
        self._order = np.argsort(list(itertools.chain(*alike.values())))
        self._descend: Callable[..., Any] = jax.jit(self._descent)

    def ratios(self, constants: Mapping[str, Any], xp: Any = np) -> Any:
        """Modeled over measured time, for each case."""
        seconds = [
            timeline_seconds(counts, repeats, system.replace(**constants), xp)
            for system, counts, repeats in self._stacks
        ]
        return xp.concatenate(seconds)[self._order] / np.array([case.seconds for case in self.cases])

    def fit(self, included: np.ndarray, start: Mapping[str, float]) -> dict[str, float]:
        """Each table counts equally, however many rows it has."""
        weights = included / np.array([max(1, included[self.tables == table].sum()) for table in self.tables])
        logs = self._descend(jnp.log(jnp.array([start[name] for name in CONSTANTS])), weights)
        return {name: float(f"{value:.3g}") for name, value in zip(CONSTANTS, np.exp(logs))}

    def _descent(self, logs: jax.Array, weights: jax.Array) -> jax.Array:
        starts, trusts = (jnp.array(column) for column in list(zip(*CONSTANTS.values()))[:2])

        def loss(logs: jax.Array) -> jax.Array:
            errors = jnp.log(self.ratios(dict(zip(CONSTANTS, jnp.exp(logs))), jnp))
            return weights @ jnp.hypot(errors, 0.02) + _PULL * trusts @ jnp.square(logs - jnp.log(starts))

        optimizer = optax.adam(optax.cosine_decay_schedule(0.05, _STEPS))

        def step(_: Any, state: Any) -> Any:
            updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
            return optax.apply_updates(state[0], updates), moments

        return jax.lax.fori_loop(0, _STEPS, step, (logs, optimizer.init(logs)))[0]

    def errors(self, constants: Mapping[str, float]) -> dict[str, Errors]:
        families = {
            str(t): list(dict.fromkeys(c.family for c in self.cases if c.table == t)) for t in self.tables
        }
        folds = np.array([families[case.table].index(case.family) % _MOST_FOLDS for case in self.cases])
        starts = {name: constant.start for name, constant in CONSTANTS.items()}
        fitted, held_out = abs(self.ratios(constants) - 1), np.zeros(len(folds))
        for fold in np.unique(folds):
            held_out[folds == fold] = abs(self.ratios(self.fit(1.0 * (folds != fold), starts)) - 1)[
                folds == fold
            ]
        return {
            table: Errors(
                int(rows.sum()),
                float(fitted[rows].mean()),
                float(fitted[rows].max()),
                float(held_out[rows].mean()) if len(families[table]) > 1 else None,
                int((~self.fits[rows]).sum()),
            )
            for table in families
            for rows in [self.tables == table]
        }
