"""Fit the timing model's constants to measurements, by gradient descent through the plans' times.

New constants change which splits are fastest, so fitting alternates with planning until they settle.
"""

import collections
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from ipujax.analysis.validation import a100
from ipujax.analysis.validation.errors import Errors
from ipujax.analysis.validation.measurements import TABLES, Case, read_cases
from ipujax.analysis.validation.spreads import fit_spreads
from ipujax.hardware import FITTED, PRESETS, RATES, System
from ipujax.report import trust
from ipujax.timing import timeline_seconds


class Constant(NamedTuple):
    start: float  # from PopLibs where it has an estimate, and otherwise a round guess
    trust: float  # how strongly the fit is drawn back to it
    meaning: str


CONSTANTS = {
    "product_cycles": Constant(340, 1, "fixed cycles of a product, beyond launching its kernel"),
    "convolution_cycles": Constant(600, 1, "further cycles of a convolution"),
    "float32_block_cycles": Constant(18, 0.3, "further cycles for each block of float32 weights"),
    "sparse_block_cycles": Constant(
        60, 0.1, "cycles to start the matrix unit on a block of a sparse product"
    ),
    "sparse_slot_cycles": Constant(1, 0.1, "cycles to multiply a vector by an element of a sparse product"),
    "rearrange_element_cycles": Constant(1.25, 10, "cycles to copy an element into another order"),
    "send_byte_cycles": Constant(0.1, 0.1, "cycles that an exchange lasts longer for each byte a tile sends"),
    "index_scan_cycles": Constant(1, 0.1, "cycles for each slot counted in looking at an index"),
    "index_word_cycles": Constant(1, 0.1, "cycles for each slot counted in serving an index"),
    "gather_cycles": Constant(600, 0.1, "fixed cycles of a gather"),
    "split_gather_cycles": Constant(2000, 0.1, "further cycles of a gather whose rows lie on several tiles"),
    "scatter_cycles": Constant(2000, 0.1, "fixed cycles of a scatter"),
    "scatter_word_cycles": Constant(3, 0.1, "cycles to prepare and store each 4 bytes of a scatter's result"),
    "ipu_streaming_bytes_per_second": Constant(
        7e9, 1, "the rate at which an IPU's kernels use Streaming Memory"
    ),
    "ipu_copy_bytes_per_second": Constant(7e9, 1, "the rate at which an IPU loads or stores whole tensors"),
    "host_call_seconds": Constant(6e-4, 30, "seconds for each call of a pipeline or training step"),
    "update_byte_seconds": Constant(1e-11, 1, "seconds for each byte that waits its turn in an update"),
    "streaming_copy_seconds": Constant(1e-5, 1, "seconds to start a copy to or from Streaming Memory"),
}
_MOST_ROUNDS, _STEPS = 4, 300
_SETTLED = 0.02  # if new constants move the rows' times by less, on average, the plans are kept
# Tables count equally, but for the one that shows the kernels alone, with known layouts and mature software.
_TABLE_WEIGHTS = {"matmul": 4}
# Sparse rows are mostly ratios to a modeled dense time, so they bear on no constant that dense products have.
_SPARSE_TABLE = "sparse_matmul"
_SPARSE_CONSTANTS = "sparse_block_cycles", "sparse_slot_cycles"
_PULL = 0.003  # of the start, against a mean absolute error in log time


class Calibration(NamedTuple):
    constants: dict[str, float]
    errors: dict[str, Errors]  # by table
    family_errors: dict[str, Errors]  # of whole models
    spreads: dict[str, float]  # of `report.step_seconds_range`
    a100_constants: dict[str, float]
    a100_errors: dict[str, Errors]  # by operation

    def to_yaml(self) -> str:
        """A system file: it can be given wherever a system is named."""
        numbers = {name: np.format_float_positional(x, trim="-") for name, x in self.constants.items()}
        lines = (f"{name}: {text}  # [fitted] {CONSTANTS[name].meaning}" for name, text in numbers.items())
        return "\n".join(["# Written by `ipujax calibrate`.", "version: 1", "base: bow", *lines, ""])


class Planned(NamedTuple):
    """What fitting needs of one row's plan."""

    system: System
    counts: np.ndarray
    repeats: np.ndarray
    fits: bool
    shares: dict[str, float]

    @classmethod
    def of(cls, case: Case, constants: Mapping[str, float]) -> "Planned":
        plan = case.plan(**constants)
        return cls(plan.system, plan.counts, plan.repeats, plan.fits, trust.time_shares(plan))


def calibrate(folder: str | os.PathLike[str], progress: bool = False) -> Calibration:
    """The first plans use the shipped constants. One that no row bears on ends at its starting value."""
    cases, on_a100 = read_cases(folder), a100.calibrate(folder)
    if not cases and not on_a100[0]:
        names = ", ".join(f"{name}.csv" for name in (*TABLES, a100.TABLE))
        raise ValueError(f"{folder} holds none of {names}, or no row of theirs that can be rebuilt")
    if not cases:
        return Calibration({}, {}, {}, {}, *on_a100)
    constants, rounds = dict(FITTED), 0
    while True:
        shown = tqdm(cases, "planning", leave=False, disable=None if progress else True)
        batch = Batch(cases, [Planned.of(case, constants) for case in shown])
        before, constants, rounds = constants, batch.fit(np.ones(len(cases))), rounds + 1
        moved = abs(np.log(batch.ratios(constants) / batch.ratios(before)))
        if rounds == _MOST_ROUNDS or np.average(moved, weights=batch.weights) < _SETTLED:
            return Calibration(constants, *batch.judged(constants), *on_a100)


class Batch:
    """The counts of many plans, stacked so that one gradient covers them all."""

    def __init__(self, cases: Sequence[Case], plans: Sequence[Planned]) -> None:
        self.cases, self.plans = cases, plans
        self.tables = np.array([case.table for case in cases])
        self.families = np.array([case.family for case in cases])
        # Within a table each family counts equally, however many rows it has.
        groups = collections.Counter((case.table, case.family) for case in cases)
        families = collections.Counter(table for table, _ in groups)
        self.weights = np.array(
            [1 / groups[case.table, case.family] / families[case.table] for case in cases]
        )
        self.weights *= [_TABLE_WEIGHTS.get(case.table, 1) for case in cases]
        is_small = np.array([plan.counts.shape[:2] == (1, 1) for plan in plans])
        rows = [rows for rows in (np.flatnonzero(is_small), np.flatnonzero(~is_small)) if len(rows)]
        is_sparse = self.tables == _SPARSE_TABLE
        self._stacks = [(*_stacked([plans[row] for row in own.tolist()]), is_sparse[own]) for own in rows]
        self._order = np.argsort(np.concatenate(rows))
        self._descend, self._compiled_ratios = jax.jit(self._descent), jax.jit(self._ratios)

    def ratios(self, constants: Mapping[str, float]) -> np.ndarray:
        """Modeled over measured time, for each case."""
        return np.asarray(self._compiled_ratios(constants), float)

    def fit(self, included: np.ndarray) -> dict[str, float]:
        logs = self._descend(self.weights * included)
        return {name: float(f"{value:.3g}") for name, value in zip(CONSTANTS, np.exp(logs))}

    def held_out_ratios(self) -> np.ndarray:
        """Each case's, under constants that were fitted without any row of its family."""
        ratios = np.zeros(len(self.cases))
        for family in np.unique(self.families):
            own = self.families == family
            ratios[own] = self.ratios(self.fit(~own))[own]
        return ratios

    def judged(self, constants: Mapping[str, float]) -> tuple[dict[str, Errors], dict[str, Errors], dict]:
        """The errors by table and by family of model, and the spreads that cover them."""
        fitted, held_out = self.ratios(constants), self.held_out_ratios()
        refused = np.array([not plan.fits for plan in self.plans])
        is_model = np.array([case.is_model for case in self.cases])
        has_others = len(set(self.families)) > 1

        def by(names: np.ndarray, among: Any) -> dict[str, Errors]:
            groups = {str(name): (names == name) & among for name in dict.fromkeys(names[among])}
            return {
                name: Errors.of(
                    fitted[rows], held_out[rows] if has_others else None, int(refused[rows].sum())
                )
                for name, rows in groups.items()
            }

        shares = [plan.shares for plan, counted in zip(self.plans, is_model) if counted]
        spreads = fit_spreads(shares, held_out[is_model], self.weights[is_model]) if has_others else {}
        return by(self.tables, np.ones_like(is_model)), by(self.families, is_model), spreads

    def _ratios(self, constants: Mapping[str, Any]) -> jax.Array:
        def seconds(counts: Any, repeats: Any, rates: dict[str, Any], is_sparse: Any) -> jax.Array:
            own = {
                name: jnp.where(is_sparse & (name not in _SPARSE_CONSTANTS), jax.lax.stop_gradient(x), x)
                for name, x in constants.items()
            }
            return timeline_seconds(counts, repeats, PRESETS["bow"].replace(**{**rates, **own}), jnp)

        modeled = jnp.concatenate([jax.vmap(seconds)(*stack) for stack in self._stacks])
        return modeled[self._order] / np.array([case.seconds for case in self.cases])

    def _descent(self, weights: jax.Array) -> jax.Array:
        starts = np.log([constant.start for constant in CONSTANTS.values()])
        trusts = np.array([constant.trust for constant in CONSTANTS.values()])

        def loss(logs: jax.Array) -> jax.Array:
            errors = jnp.log(self._ratios(dict(zip(CONSTANTS, jnp.exp(logs)))))
            return weights @ jnp.hypot(errors, 0.02) + _PULL * jnp.square(logs - starts) @ trusts

        optimizer = optax.adam(optax.cosine_decay_schedule(0.1, _STEPS))

        def step(_: Any, state: Any) -> Any:
            updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
            return optax.apply_updates(state[0], updates), moments

        logs = jnp.asarray(starts, jnp.float32)
        return jax.lax.fori_loop(0, _STEPS, step, (logs, optimizer.init(logs)))[0]


def _stacked(plans: Sequence[Planned]) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Counts and repeats padded to one shape, and each plan's rates as those of a system with one host."""
    counts = np.zeros((len(plans), *np.max([plan.counts.shape for plan in plans], 0)), np.float32)
    repeats = np.zeros(counts.shape[:2], np.float32)
    for row, plan in enumerate(plans):
        phases, ipus, _ = plan.counts.shape
        counts[row, :phases, :ipus] = plan.counts
        repeats[row, :phases] = plan.repeats
    rates = {name: np.array([getattr(plan.system, name) for plan in plans], np.float32) for name in RATES}
    rates["host_server_bytes_per_second"] *= [plan.system.hosts for plan in plans]
    return counts, repeats, rates
