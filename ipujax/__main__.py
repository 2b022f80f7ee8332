"""The `ipujax` command as a process of its own, which is also `python -m ipujax`."""

import gc
import sys

from ipujax.cli import main

_BRIEF_COMMANDS = {"estimate", "compare", "systems"}  # they end before any garbage matters


def run() -> int:
    """Run the command line, with few collections, since each walks all of JAX and every plan in vain."""
    gc.set_threshold(10_000, 10, 100)
    if _BRIEF_COMMANDS.intersection(sys.argv[1:2]):
        gc.disable()
    status = main()
    gc.freeze()  # or the interpreter walks everything once more as it exits
    return status


if __name__ == "__main__":
    raise SystemExit(run())
