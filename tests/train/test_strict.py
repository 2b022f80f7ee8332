"""Training strictly follows the default mode, step by step."""

import numpy as np
import pytest
from train.samples import logged

from ipujax.cli import main


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "gnn"])
def test_twenty_steps_have_the_default_modes_losses(model, tmp_path):
    losses = {}
    for mode in ("strict", "tiles"):
        assert (
            main(["train", model, "--steps", "20", "--execution", mode, "--out", str(tmp_path / mode)]) == 0
        )
        losses[mode] = [loss for _, loss in logged(tmp_path / mode)]
    assert len(losses["strict"]) == 20
    np.testing.assert_allclose(losses["strict"], losses["tiles"], rtol=1e-4)
