"""`Remedy`: one change of options or of code, and how it reads in Python and on the command line."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ipujax.audience import AUDIENCE
from ipujax.hardware import System
from ipujax.plan import Plan
from ipujax.report.settings import flags, plain_system


class Remedy(NamedTuple):
    reason: str
    options: Mapping[str, Any] = {}  # of the transform
    code: str = ""  # what to change in the function, if no option does it
    run: Mapping[str, Any] = {}  # the same change to a built-in model, as keys of a run configuration

    def wording(self) -> str | None:
        """None if whoever asks cannot follow it."""
        usable, writes_code = AUDIENCE.get()
        if usable is None and self.options:
            arguments = (f"{name}={_in_python(value)}" for name, value in self.options.items())
            return f"{', '.join(arguments)}: {self.reason}"
        for changes in (self.run, self.options) if usable is not None else ():
            if changes and usable is not None and usable.issuperset(changes):
                return f"{shlex.join(flags(changes))}: {self.reason}"
        if self.code and writes_code:
            return f"{self.code}: {self.reason}"
        return None if self.code or self.options else self.reason


def own_split(plan: Plan) -> dict[str, Any]:
    """The options that leave the split to the planner. It may use other IPUs than have their proportions."""
    options: dict[str, Any] = {} if plan.options.stages == "auto" else {"stages": "auto"}
    if isinstance(plan.options.memory_proportion, tuple):
        options["memory_proportion"] = None
    return options


def worded(remedies: Iterable[Remedy]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(Remedy.wording, remedies))))


def _in_python(value: Any) -> str:
    if not isinstance(value, System):
        return repr(value)
    if isinstance(fields := plain_system(value), str):
        return repr(fields)
    arguments = [repr(fields.pop("base")), *(f"{name}={field!r}" for name, field in fields.items())]
    return f"ipujax.system({', '.join(arguments)})"
