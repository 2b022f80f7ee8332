"""Say how far a plan's answers can be trusted, with a range for its time and a verdict on its fit."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from ipujax.ops import Rule
from ipujax.ops.fourier import Fourier
from ipujax.ops.generic import Generic
from ipujax.ops.solvers import Solver
from ipujax.ops.sparse import SparseMatmul
from ipujax.plan import Plan
from ipujax.reading import read_yaml
from ipujax.report.schema import Verdict
from ipujax.timing import KINDS, Work, seconds_by_kind

# A range runs from `seconds / exp(spread)` to `seconds * exp(spread)`, where the spread is the mean of these
# over the plan's time.
SPREADS_FILE = Path(__file__).with_name("spreads.yaml")
SPREADS = {name: float(value) for name, value in read_yaml(SPREADS_FILE).items()}
WAITS = "products", "gathers and scatters", "other kernels", "exchange", "off chip"  # the parts of a step
SPARSE = "sparse products"
_ROUGH_SPREAD = 1.1  # [assumed] a factor of three, for work that was never compared with hardware
# [assumed] What a real tile may hold beyond the estimate: gaps between banks, uneven layouts and more code.
DOUBTFUL_MARGIN = 0.1
_PRODUCT_WORK = np.array([name.endswith(("_macs", "_blocks", "load_slots")) for name in Work._fields])
_INDEXING_WORK = np.isin(
    Work._fields, ("scan_slots", "indexed_slots", "gathers", "split_gathers", "scatters", "scattered_words")
)
_ON_CHIP_WORK = np.arange(len(Work._fields)) < Work._fields.index("link_bytes")


def time_shares(plan: Plan) -> dict[str, float]:
    """Return the share of the step in each of `WAITS`. In each interval only the slowest IPU counts."""
    slowest = seconds_by_kind(plan.counts, plan.system).sum(-1).argmax(-1)
    counts = plan.repeats @ plan.counts[np.arange(len(slowest)), slowest]
    seconds = dict(zip(KINDS, seconds_by_kind(counts * _ON_CHIP_WORK, plan.system).tolist()))
    products, indexing = (
        float(seconds_by_kind(counts * fields, plan.system).sum())
        for fields in (_PRODUCT_WORK, _INDEXING_WORK)
    )
    others = seconds["compute"] - products - indexing
    on_chip = products, indexing, others, seconds["exchange"] + seconds["sync"]
    total = plan.step_seconds()
    parts = *on_chip, max(total - sum(on_chip), 0)
    return {name: part / total if total else 0.0 for name, part in zip(WAITS, parts)}


def spread(shares: Mapping[str, float], spreads: Mapping[str, float] = SPREADS) -> float:
    """Average the spreads of the parts of a step, by their shares of its time."""
    return sum(share * spreads[name] for name, share in shares.items())


def seconds_range(plan: Plan) -> tuple[float, float]:
    """Return the range that should hold the time on real IPUs in four cases of five."""
    rough = _busy_share(plan, _is_unmeasured)
    sparse = _busy_share(plan, lambda rule: isinstance(rule, SparseMatmul))
    usual = (1 - rough - sparse) * spread(time_shares(plan))
    factor = float(np.exp(usual + rough * _ROUGH_SPREAD + sparse * SPREADS[SPARSE]))
    return plan.step_seconds() / factor, plan.step_seconds() * factor


def verdict(plan: Plan) -> Verdict:
    """Judge a plan's fit, which is doubtful if it keeps less than `DOUBTFUL_MARGIN` free."""
    if not plan.fits:
        return "does not fit"
    return "doubtful" if (plan.shortfall_bytes(DOUBTFUL_MARGIN) > 0).any() else "fits"


def doubt_bytes(plan: Plan) -> list[int]:
    """Return what the fullest tile of each IPU must keep free, for the fit not to be doubtful."""
    return np.ceil(plan.shortfall_bytes(DOUBTFUL_MARGIN) - plan.excess_bytes).astype(int).tolist()


def _is_unmeasured(rule: Rule | None) -> bool:
    return isinstance(rule, Fourier | Solver) or (isinstance(rule, Generic) and rule.rough)


def _busy_share(plan: Plan, is_counted: Callable[[Rule | None], bool]) -> float:
    """Return the share of the IPUs' busy time that operations with such rules take."""
    works = [step.work.times(runs) for step, runs in plan.walk() if is_counted(step.rule)]
    if not works:
        return 0.0
    busy_seconds = plan.repeats @ seconds_by_kind(plan.counts, plan.system).sum((1, 2))
    return min(1.0, float(seconds_by_kind(np.array(works, float), plan.system).sum() / busy_seconds))
