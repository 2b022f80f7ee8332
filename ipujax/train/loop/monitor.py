"""What a run in float16 says of itself: its loss scale, its skipped updates, and why it diverged."""

import shlex
from typing import Any, NamedTuple

import ipujax
from ipujax.train.config import RunConfig

_MANY_SKIPS = 10  # an automatic scale skips a few updates while it settles
_MANY_SKIPS_SHARE = 0.05


class StepCall(NamedTuple):
    """A training step's number, and its arguments."""

    number: int
    params: Any
    opt_state: Any
    batch: Any
    key: Any
    rounding_key: Any

    def to(self, fn: Any) -> Any:
        """Call the step, or one of its methods."""
        return fn(self.params, self.opt_state, self.batch, self.key, rounding_key=self.rounding_key)


class Monitor:
    """It follows one model's steps, and watches one again only when that may explain something."""

    def __init__(self, step: Any, config: RunConfig, skipped_updates: int) -> None:
        self._step = step
        self._config = config
        self._is_narrow = config.precision != "float32"
        self._recent: list[StepCall] = []  # the last step and the one before
        self._saturation: str | None = None
        self.skipped_updates = skipped_updates

    def follow(self, call: StepCall, new_opt_state: Any) -> dict[str, float]:
        """Take note of a step, and return what to log for it."""
        if self._is_narrow:
            # The earlier step gives up its optimizer's state, which is large and changes no gradient.
            earlier = [old._replace(opt_state=call.opt_state) for old in self._recent[-1:]]
            self._recent = [*earlier, call]
        scale = self._config.loss_scale
        if scale != "auto":
            return {"loss_scale": scale or 1.0} if scale or self._is_narrow else {}
        self.skipped_updates += int(new_opt_state.skipped)
        return {"loss_scale": float(call.opt_state.scale), "skipped_updates": self.skipped_updates}

    def look_for_saturation(self) -> None:
        """Watch the last step if an overflow would have left no other sign."""
        if self._config.overflow == "saturate" and self._recent and not self._saturation:
            call = self._recent[-1]
            found = call.to(self._step.numerics)
            if found.first_overflow:
                self._saturation = f"Saturation changed values in step {call.number:,}. {_finding(found)}"

    def divergence(self) -> str:
        """Say what first went wrong in the last step, or in the one that gave it its weights."""
        for call in reversed(self._recent):
            found = call.to(self._step.numerics)
            if found.first_failure:
                finding = f"Step {call.number:,} was run again, and watched. {_finding(found)}"
                return f"\n{finding}\nA new run needs another --out, or --overwrite."
        return "\nNothing overflowed in float16 in the last steps." if self._recent else ""

    def notes(self, steps: int) -> list[str]:
        """Return what a user should know of a model that was trained for so many steps."""
        notes = [self._saturation] if self._saturation else []
        skipped = self.skipped_updates
        if skipped > min(steps / 2, max(_MANY_SKIPS, _MANY_SKIPS_SHARE * steps)):
            notes.append(
                f"{skipped:,} of {steps:,} updates were skipped, since their gradients overflowed. "
                "--check-numerics says where, and --precision float32 skips none."
            )
        return notes


def _finding(found: "ipujax.Numerics") -> str:
    """Give the first failure, and the flags that mend it."""
    changes = [remedy.run or remedy.options for remedy in found.remedies]
    flags = [
        shlex.join([f"--{key.replace('_', '-')}", str(value)])
        for each in changes
        for key, value in each.items()
    ]
    return f"{found.headline} Try a new run with {', or with '.join(flags)}."
