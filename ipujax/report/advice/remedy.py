"""A `Remedy` is one change of options or of code, worded for Python or for the command line."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ipujax.advice_style import ADVICE_STYLE
from ipujax.hardware import System
from ipujax.plan import Plan
from ipujax.report.settings import flags, plain_system


class Remedy(NamedTuple):
    """A remedy is a change that would make a plan fit, or make it faster."""

    reason: str
    options: Mapping[str, Any] = {}  # of the transform
    code: str = ""  # what to change in the function, if no option does it
    run: Mapping[str, Any] = {}  # the same change to a built-in model, as keys of a run configuration

    def wording(self) -> str | None:
        """Return the advice in the current style, or None if its reader cannot follow it."""
        style = ADVICE_STYLE.get()
        if style.flags is None and self.options:
            arguments = (f"{name}={_in_python(value)}" for name, value in self.options.items())
            return f"{', '.join(arguments)}: {self.reason}"
        for changes in self.run, self.options:
            if changes and style.flags is not None and style.flags.issuperset(changes):
                return f"{shlex.join(flags(changes))}: {self.reason}"
        if self.code and style.writes_code:
            return f"{self.code}: {self.reason}"
        return None if self.code or self.options else self.reason


def own_split(plan: Plan) -> dict[str, Any]:
    """Return the options that leave the split, and so each IPU's memory proportion, to the planner."""
    options: dict[str, Any] = {} if plan.options.stages == "auto" else {"stages": "auto"}
    if isinstance(plan.options.memory_proportion, tuple):
        options["memory_proportion"] = None
    return options


def worded(remedies: Iterable[Remedy]) -> list[str]:
    """Word each remedy that its reader can follow, once."""
    return list(dict.fromkeys(filter(None, map(Remedy.wording, remedies))))


def _in_python(value: Any) -> str:
    if not isinstance(value, System):
        return repr(value)
    if isinstance(fields := plain_system(value), str):
        return repr(fields)
    arguments = [repr(fields.pop("base")), *(f"{name}={field!r}" for name, field in fields.items())]
    return f"ipujax.system({', '.join(arguments)})"
