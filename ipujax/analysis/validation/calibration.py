"""Fit the timing model's constants to measurements, and judge it on families that a fit has not seen.

Each run is planned once, with the shipped constants. Every fit then prices the counts of those plans.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ipujax.analysis.validation import a100
from ipujax.analysis.validation.constants import CONSTANTS, SPARSE_TABLE
from ipujax.analysis.validation.errors import Errors
from ipujax.analysis.validation.fitting import CountedPlan, Fitter
from ipujax.analysis.validation.measurements import TABLES, Case, read_cases
from ipujax.analysis.validation.spreads import COVERAGE, fit_spreads
from ipujax.hardware import FITTED
from ipujax.reading import PathLike
from ipujax.report import trust
from ipujax.transforms.trace_cache import shared_traces

# In a fit a table of operations weighs 1, but for the one with known layouts and mature software.
_TABLE_WEIGHTS = {"matmul": 4}
_FAMILY_WEIGHT = 0.5  # of each family of whole models, however many rows it has


class Prediction(NamedTuple):
    """Modeled over measured time, for one case."""

    case: Case
    fitted: float
    left_out: float  # under constants that were fitted without any row of its family


class Headline(NamedTuple):
    """How well whole models are predicted when their family is left out. Each family counts once."""

    families: int
    rows: int
    mean_error: float
    in_range: float  # the share of runs whose measured time lies in their range

    def __str__(self) -> str:
        return (
            f"On {self.rows} runs of {self.families} families of models, each left out of the fit in turn "
            f"and counting once, the mean error of modeled time is {self.mean_error:.0%}. The range that "
            f"those errors set holds {self.in_range:.0%} of the runs, weighted likewise."
        )


class Calibration(NamedTuple):
    constants: Mapping[str, float] = {}
    errors: Mapping[str, Errors] = {}  # by table
    family_errors: Mapping[str, Errors] = {}  # of whole models
    spreads: Mapping[str, float] = {}  # of `report.step_seconds_range`
    headline: Headline | None = None
    moved: float = 0  # the mean share by which the new constants change the times that were planned
    predictions: Sequence[Prediction] = ()
    a100_constants: Mapping[str, float] = {}
    a100_errors: Mapping[str, Errors] = {}  # by operation

    def to_yaml(self) -> str:
        """Return a system file, which can be given wherever a system is named."""
        numbers = {name: np.format_float_positional(x, trim="-") for name, x in self.constants.items()}
        lines = (f"{name}: {text}  # [fitted] {CONSTANTS[name].meaning}" for name, text in numbers.items())
        return "\n".join(["# Written by `ipujax calibrate`.", "version: 1", "base: bow", *lines, ""])


def calibrate(*folders: PathLike, progress: bool = False) -> Calibration:
    """Fit and judge the model on these folders. A constant that no row bears on ends where it starts."""
    cases, (a100_constants, a100_errors) = read_cases(folders), a100.calibrate(folders)
    if not cases and not a100_constants:
        names = ", ".join(f"{name}.csv" for name in (*TABLES, a100.TABLE))
        raise ValueError(
            f"{' and '.join(map(str, folders))} holds none of {names}, or no row that can be rebuilt"
        )
    found = _calibrated(cases, progress) if cases else Calibration()
    return found._replace(a100_constants=a100_constants, a100_errors=a100_errors)


def _calibrated(cases: Sequence[Case], progress: bool) -> Calibration:
    runs = dict.fromkeys(case.run for case in cases)
    shown = tqdm(runs, "planning", leave=False, disable=None if progress else True)
    with shared_traces():
        by_run = {run: CountedPlan.of(run.plan()) for run in shown}
    plans = [by_run[case.run] for case in cases]

    fitter, weights = Fitter(cases, plans), _weights(cases)
    constants = fitter.fit(weights)
    fitted = fitter.ratios(constants)
    tables, families = np.array([(case.table, case.family) for case in cases]).T
    has_others = len(set(families)) > 1
    left_out = fitted.copy()
    for family in set(families) if has_others else ():
        own = families == family
        left_out[own] = fitter.ratios(fitter.fit(np.where(own, 0, weights)))[own]

    refused = np.array([not plan.fits for plan in plans])
    is_model = np.array([case.is_model for case in cases])

    def errors_of(rows: np.ndarray) -> Errors:
        return Errors.of(fitted[rows], left_out[rows] if has_others else None, int(refused[rows].sum()))

    found = Calibration(
        constants=constants,
        errors={str(table): errors_of(tables == table) for table in dict.fromkeys(tables)},
        family_errors={str(name): errors_of(families == name) for name in dict.fromkeys(families[is_model])},
        moved=float(np.average(abs(fitted / fitter.ratios(FITTED) - 1), weights=weights)),
        predictions=list(map(Prediction, cases, fitted.tolist(), left_out.tolist())),
    )
    if not has_others:
        return found
    misses = abs(np.log(left_out))
    spreads = {}
    if is_model.any():
        shares = [plan.shares for plan, case in zip(plans, cases) if case.is_model]
        spreads = fit_spreads(shares, left_out[is_model], weights[is_model])
        in_range = misses[is_model] <= [trust.spread(own, spreads) for own in shares]
        means = np.average([abs(left_out - 1)[is_model], in_range], 1, weights[is_model])
        headline = Headline(len(found.family_errors), len(shares), *means.tolist())
        found = found._replace(headline=headline)
    if SPARSE_TABLE in tables:
        spreads[trust.SPARSE] = round(float(np.quantile(misses[tables == SPARSE_TABLE], COVERAGE)), 2)
    return found._replace(spreads=spreads)


def _weights(cases: Sequence[Case]) -> np.ndarray:
    """Return each case's weight in a fit. The families of a table of operations share its weight equally."""
    rows = collections.Counter(case.family for case in cases if case.is_model)
    grids = collections.Counter((case.table, case.family) for case in cases if not case.is_model)
    families = collections.Counter(table for table, _ in grids)

    def weight(case: Case) -> float:
        if case.is_model:
            return _FAMILY_WEIGHT / rows[case.family]
        return _TABLE_WEIGHTS.get(case.table, 1) / families[case.table] / grids[case.table, case.family]

    return np.array(list(map(weight, cases)))
