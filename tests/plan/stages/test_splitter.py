"""The search over a table of costs, against estimating every split of it."""

import itertools

import numpy as np
import pytest

import ipujax
from ipujax.options import Options
from ipujax.plan.pipeline.update import UpdateRates
from ipujax.plan.stages.costs import StageCosts
from ipujax.plan.stages.splitter import ROLES, Setting, best_cuts, estimate

SYSTEM = ipujax.system("bow", tiles=1, tile_bytes=1000, ipus=4)


def table(seed, segments=9):
    draw = np.random.default_rng(seed)
    weights = draw.uniform(10, 200, segments)
    return StageCosts(
        cut_points=tuple((uid, 0) for uid in range(segments)),
        seconds=draw.uniform(0.1, 1, segments) * np.array([[1, 2], [1.5, 3]])[:, :, None],
        working_bytes=np.stack([draw.uniform(100, 400, segments), np.full(segments, 20)]),
        weight_bytes=weights,
        trained_bytes=weights,
        trained_leaves=np.ones(segments),
        stashed_bytes=draw.uniform(0, 10, segments),
        crossing_bytes=np.pad(draw.uniform(1, 10, segments - 1), 1),
    )


def training(micro_batches, schedule="grouped", margin_bytes=0):
    options = Options(SYSTEM.replace(host_call_seconds=0), micro_batches=micro_batches, schedule=schedule)
    return Setting(options, dict.fromkeys(ROLES, margin_bytes), UpdateRates(0, 0, 0, 0, 0))


@pytest.mark.parametrize("seed", range(12))
def test_each_number_of_ipus_gets_nearly_its_best_cuts(seed):
    costs = table(seed)
    setting = training((1, 4, 64, 9)[seed % 4], ("grouped", "interleaved", "sequential")[seed % 3])
    found = best_cuts(costs, setting, 4)
    assert [each.ipus for each in found] == [1, 2, 3, 4]
    for best in found:
        every = itertools.combinations(range(1, len(costs)), best.ipus - 1)
        estimates = [estimate(costs, setting, cuts, range(best.ipus)) for cuts in every]
        if fitting := [each.seconds for each in estimates if each.fits]:
            assert best.fits and best.seconds <= 1.1 * min(fitting)
        else:
            assert max(best.excess_bytes) == pytest.approx(min(max(each.excess_bytes) for each in estimates))


def test_a_full_ipu_is_slower():
    costs = table(0, 2)
    held_bytes = 2 * costs.weight_bytes.sum() + costs.stashed_bytes.sum()
    margins = 0, SYSTEM.tile_bytes - held_bytes - 50
    loose, tight = (estimate(costs, training(1, margin_bytes=margin), (), (0,)) for margin in margins)
    assert tight.fits and tight.seconds == pytest.approx(1.5 * loose.seconds)


def test_merging_segments_changes_no_estimate():
    costs = table(1)
    merged = costs.with_boundaries([2, 5, 7], most=9)
    setting = training(8)
    before, after = estimate(costs, setting, (2, 7), (0, 1, 2)), estimate(merged, setting, (1, 3), (0, 1, 2))
    assert merged.cut_points == ((0, 0), (2, 0), (5, 0), (7, 0))
    assert (after.seconds, *after.excess_bytes) == pytest.approx((before.seconds, *before.excess_bytes))
