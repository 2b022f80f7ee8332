"""The cache of compiled programs. JAX runs what it finds there, so nobody else may write to it."""

import os
import stat
import sys
from pathlib import Path

_PRIVATE = 0o700


def use_compilation_cache() -> None:
    """Turn the cache on through the environment, which JAX reads when it is imported. A user's own wins."""
    if "jax" in sys.modules:
        return
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ipujax")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and make_private(folder):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)


def make_private(folder: Path) -> bool:
    """Create the folder, or close it to other users, and return whether it is now this user's alone."""
    try:
        folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
        folder.mkdir(_PRIVATE, exist_ok=True)
        if sys.platform == "win32":  # it has no such modes, and a user's profile is private already
            return True
        before = folder.stat()
        if before.st_uid != os.geteuid():
            return False
        folder.chmod(_PRIVATE)
        if before.st_mode & (stat.S_IWGRP | stat.S_IWOTH):  # anyone may have put these there
            for program in folder.glob("*-cache"):
                program.unlink(missing_ok=True)
        return stat.S_IMODE(folder.stat().st_mode) & 0o077 == 0  # some file systems ignore `chmod`
    except OSError:  # a command also works without a cache, as in a read-only home
        return False
