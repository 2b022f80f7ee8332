"""How advice is worded: as Python arguments and code, or as the flags of a command."""

import contextvars
from collections.abc import Collection
from typing import NamedTuple


class AdviceStyle(NamedTuple):
    flags: frozenset[str] | None = None  # the keys that a command takes as flags; None in Python
    writes_code: bool = True  # false for a built-in model


ADVICE_STYLE = contextvars.ContextVar("ADVICE_STYLE", default=AdviceStyle())  # noqa: B039


def rule_out(keys: Collection[str]) -> None:
    """Keep advice from naming these flags, which mean nothing for the model at hand."""
    style = ADVICE_STYLE.get()
    if style.flags is not None:
        ADVICE_STYLE.set(style._replace(flags=style.flags.difference(keys)))
