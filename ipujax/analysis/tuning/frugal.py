"""The last resort, when the search finds nothing.

Estimates cannot prove that nothing fits, so the planner's own automatic split is asked for the most frugal
recipe. If that fits, perhaps only with streamed weights, a few more reports speed it up.
"""

from collections.abc import Callable, Sequence

from ipujax.analysis.tuning.caution import PROPORTIONS, Caution
from ipujax.analysis.tuning.results import Configuration
from ipujax.analysis.tuning.space import Recipe

# From a recipe and a memory proportion. None once the budget is spent.
Attempt = Callable[[Recipe, float | None], Configuration | None]
_GROWTH = (
    4  # of the rows. Streamed weights are read once for each micro-batch, so larger micro-batches pay well
)


def last_resort(
    recipes: Sequence[Recipe], attempt: Attempt, caution: Caution, stream_weights: bool
) -> Configuration | None:
    """If nothing fits, the attempt that came closest."""
    frugal = min(reversed(recipes), key=lambda recipe: recipe.family)
    failures = []
    for offload in (frugal.offload, *["auto"] * stream_weights):
        # Left to itself the planner may give up before the tightest proportion.
        for proportion in (None, PROPORTIONS[-1]):
            found = attempt(frugal._replace(offload=offload), proportion)
            if found is None:
                return None
            if caution.accepts(found.report):
                return _speed_up(frugal._replace(offload=offload), recipes, attempt, caution)
            failures.append(found)
    return min(failures, key=lambda found: found.report.peak_bytes.max())


def _speed_up(frugal: Recipe, recipes: Sequence[Recipe], attempt: Attempt, caution: Caution) -> None:
    """Grow the micro-batches under the fastest schedule. If they overflow, try a leaner one."""
    manners: dict[object, dict[int, Recipe]] = {}
    for recipe in recipes:
        if recipe.problem is frugal.problem and recipe.batching.replicas == frugal.batching.replicas:
            sizes = manners.setdefault((recipe.batching.schedule, recipe.batching.recompute), {})
            sizes[recipe.rows] = recipe._replace(offload=frugal.offload)
    rows = frugal.rows
    for sizes in manners.values():
        while rows and (found := attempt(sizes[rows], None)) and caution.accepts(found.report):
            rows = min((size for size in sizes if size >= rows * _GROWTH), default=0)
