import os
import stat
import subprocess
import sys

import pytest

from ipujax.cli.cache import make_private

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")


def test_a_command_makes_a_private_cache_under_any_umask(tmp_path):
    env = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    code = (
        "import os, ipujax.cli as cli; cli.main(['systems']); print(os.environ['JAX_COMPILATION_CACHE_DIR'])"
    )
    env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, umask=0, text=True)
    assert printed.splitlines()[-1] == str(tmp_path / "cache/ipujax")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700}


@pytest.mark.parametrize(("mode", "is_kept"), [(0o755, True), (0o775, False), (0o757, False)])
def test_programs_that_others_could_have_written_are_discarded(tmp_path, mode, is_kept):
    (tmp_path / "jit_step-0a1b-cache").touch()
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(mode)
    assert make_private(tmp_path) and stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert (tmp_path / "jit_step-0a1b-cache").exists() == is_kept and (tmp_path / "notes.txt").exists()


def test_a_folder_that_is_anothers_or_cannot_be_made_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert not make_private(tmp_path / "file/ipujax")
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert not make_private(tmp_path)
