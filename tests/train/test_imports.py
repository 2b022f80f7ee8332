"""Every command waits for what it imports."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_libraries_that_few_commands_need_are_imported_on_use():
    code = "from ipujax.train import generate, predict, train; import sys; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    slow = {"orbax.checkpoint", "pyarrow", "rdkit", "scipy.sparse.csgraph", "scipy.special", "torch"}
    assert "ipujax.train.loop.trainer" in imported and not slow & set(imported.split())
