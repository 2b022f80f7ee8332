"""How the host chooses each next token from its logits."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class TokenChoice:
    """Takes the likeliest token, unless a field is given. They apply in this order, as in `transformers`."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be a number from 0, not {self.temperature}")
        if self.top_k is not None and not (isinstance(self.top_k, int) and self.top_k > 0):
            raise ValueError(f"top_k must be a whole number above 0, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError(
                "temperature 0 always takes the likeliest token, so top_k and top_p cannot apply"
            )

    def __call__(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        if not (self.temperature or self.top_k or self.top_p):
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[order].astype(np.float64) - logits.max()) / (self.temperature or 1))
        totals = np.cumsum(weights)
        kept = totals[np.searchsorted(totals, (self.top_p or 1) * totals[-1])]
        return int(order[np.searchsorted(totals, rng.random() * kept)])
