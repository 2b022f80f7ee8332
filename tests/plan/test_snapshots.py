"""Plans change only on purpose. `python tests/plan/test_snapshots.py` writes the snapshots again."""

import re
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent))

from plans import PLANS

from ipujax.timing import Work

FOLDER = Path(__file__).with_name("snapshots")


def snapshot(name):
    plan = PLANS[name]()
    totals = plan.repeats @ plan.counts.sum(1)
    lines = [
        re.sub(r"  \w+\.py:\d+", "", str(plan)),
        f"peak bytes: {plan.memory.peak_bytes.max(1).tolist()}",
        *(f"{field}: {count:.6g}" for field, count in zip(Work._fields, totals) if count),
    ]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_is_as_recorded(name):
    assert snapshot(name) == (FOLDER / f"{name}.txt").read_text()


if __name__ == "__main__":
    for name in PLANS:
        (FOLDER / f"{name}.txt").write_text(snapshot(name))
