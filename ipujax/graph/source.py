"""Find the user's line behind an equation."""

import functools
import os
import sysconfig
from pathlib import Path
from typing import Any

import jax

_PACKAGE = Path(__file__).parent.parent
_JAX = str(Path(jax.__file__).parent) + os.sep
_MODELS = tuple(str(_PACKAGE / name) + os.sep for name in ("models", "train", "analysis"))
_INSTALLED = (str(Path(_JAX).parent) + os.sep, sysconfig.get_path("stdlib") + os.sep)


@functools.cache
def _kind(filename: str) -> str:
    if filename.startswith(_MODELS):
        return "user"
    if filename.startswith(str(_PACKAGE) + os.sep):
        return "ours"
    if filename.startswith(_JAX):
        return "jax"
    return "library" if filename.startswith(_INSTALLED) else "user"


@functools.lru_cache(2**12)  # layers that share a trace share its tracebacks
def source_line(traceback: Any) -> str:
    """Return `file.py:line` of the user's innermost frame, or else of a library such as Optax.

    Tracebacks are private to JAX. If they change, reports lose their source lines and nothing else.
    """
    if not (hasattr(traceback, "raw_frames") and hasattr(traceback, "code_addr2line")):
        return ""
    found = None
    for code, instruction in zip(*traceback.raw_frames()):
        kind = _kind(code.co_filename)
        if kind == "ours":  # anything further out only called the transform
            break
        if kind == "user" or (kind == "library" and found is None):
            found = code, instruction
        if kind == "user":
            break
    if found is None:
        return ""
    return f"{os.path.basename(found[0].co_filename)}:{traceback.code_addr2line(*found)}"


def is_users(jaxpr: Any) -> bool:
    """Return whether a jaxpr was traced from the user's function.

    JAX caches the jaxprs of its own functions, so their tracebacks are those of the first caller.
    """
    return _is_users_function(getattr(jaxpr.debug_info, "func_src_info", None) or "")


@functools.lru_cache(2**12)
def _is_users_function(where: str) -> bool:
    return _kind(where.partition(" at ")[2].rpartition(":")[0]) != "jax"
