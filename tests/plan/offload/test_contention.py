import numpy as np
import pytest

import ipujax
from ipujax.plan.offload.contention import waits
from ipujax.timing import Work


@pytest.mark.parametrize(
    ("own", "replicas", "are_concurrent", "waited"),
    [
        ([100, 100, 100, 100], 1, True, [400, 400, 400, 400]),
        ([100, 1, 0, 2], 1, True, [103, 3, 0, 5]),  # the busiest waits for the machine's sum
        ([100, 1, 0, 2], 1, False, [100, 1, 0, 2]),
        ([10] * 5, 1, True, [40, 40, 40, 40, 10]),  # the fifth is in a machine of its own
        ([100, 1], 4, True, [202, 4]),
        ([100, 1], 4, False, [200, 2]),
    ],
)
def test_an_ipu_waits_for_as_much_as_it_streams_itself(own, replicas, are_concurrent, waited):
    counts = np.array([Work(streaming_bytes=size, launches=7) for size in own], float)
    work = Work._make((counts * waits(counts, ipujax.system("bow-pod16"), replicas, are_concurrent)).T)
    assert work.streaming_bytes.tolist() == pytest.approx(waited) and (work.launches == 7).all()
