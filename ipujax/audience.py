"""Who reads the advice: someone who writes Python, or someone who typed a command."""

import contextvars
from collections.abc import Collection
from typing import NamedTuple


class Audience(NamedTuple):
    flags: frozenset[str] | None = None  # the keys that a command takes as flags; None in Python
    writes_code: bool = True  # false for a built-in model


AUDIENCE = contextvars.ContextVar("AUDIENCE", default=Audience())  # noqa: B039


def rule_out(keys: Collection[str]) -> None:
    """These flags mean nothing for the model at hand."""
    audience = AUDIENCE.get()
    if audience.flags is not None:
        AUDIENCE.set(audience._replace(flags=audience.flags.difference(keys)))
