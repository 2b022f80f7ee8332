"""Early stopping: a run with `patience` keeps the model that had the lowest validation loss."""

import math
from typing import NamedTuple

from ipujax.train.config import RunConfig


class Best(NamedTuple):
    """The best evaluation so far. Its step is 0 until there has been one with a finite loss."""

    step: int = 0
    loss: float = math.inf
    waited: int = 0  #: evaluations since then

    def stops(self, config: RunConfig) -> bool:
        """Return whether the configured patience has run out."""
        return config.patience is not None and self.waited >= config.patience

    def notes(self, config: RunConfig, steps: int) -> list[str]:
        """Say why a run of so many steps ended early, and which model it gives if not the last."""
        notes = []
        if self.stops(config):
            notes.append(f"The run stopped at step {steps:,}, since patience {config.patience} ran out.")
        if 0 < self.step < steps:
            notes.append(
                f"The export and the scores are of step {self.step:,}, which had the lowest val_loss."
            )
        return notes
