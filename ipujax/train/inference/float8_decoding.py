"""Generation in float8, with what it gains in modeled time and what it changes in the tokens."""

import collections
from typing import Any

import jax
import numpy as np

import ipujax
from ipujax.train.config import RunConfig
from ipujax.train.inference.cached import Prompts, Steps, plan_calls
from ipujax.train.inference.decoders import Decoding, decoding, load_params
from ipujax.train.inference.float8 import Answers, CallCost, Change, Comparison


class Float8Decoder:
    """Quantizes a float16 decoder, with scales from its weights and from a batch of the prompts."""

    def __init__(self, work: Decoding, params: Any, prompts: Prompts) -> None:
        self._work = work
        self._prompts = prompts
        self._in_halves = CallCost.of(work.report(), params)
        self._tokens: dict[int, list[int]] = collections.defaultdict(list)
        self._answers: Answers = []
        count = len(prompts.ids)
        spread = np.linspace(0, count - 1, min(work.batch_size, count)).astype(int).tolist()
        sample = prompts.padded(spread, len(spread))
        self.quantized = ipujax.quantize(lambda p, x: work.module.apply({"params": p}, x), params, sample)
        narrow = work._replace(params=self.quantized.params)
        self.plan = plan_calls(narrow, self.quantized.wrap(work.fn), prompts.length)

    def note(self, index: int, token: int, logits: np.ndarray) -> None:
        """Record the token that was chosen for a prompt, and the logits that it came from."""
        self._tokens[index].append(token)
        self._answers.append(_answer(token, logits))

    def compared(self, reference: RunConfig) -> Comparison:
        """Compare with the wider model. It is fed the noted tokens, so that one change causes no others."""
        wide = decoding(reference)._replace(
            cache_length=self._work.cache_length, batch_size=self._work.batch_size
        )
        step = jax.jit(wide.fn)
        noted = {index: iter(tokens) for index, tokens in self._tokens.items()}
        replay = self._prompts.continued(
            wide,
            Steps(step, step, self.plan.steps.chunk),
            load_params(reference, wide),
            lambda index, _: next(noted[index]),
        )
        before = [_answer(token, logits) for _, token, logits in replay]
        return Comparison(
            system=self.plan.report.plan.system,
            rows=self._work.batch_size,
            float16=self._in_halves,
            float8=CallCost.of(self.plan.report, self.quantized.params),
            reference=reference.precision,
            change=Change.between(before, self._answers, reference),
            scales=self.quantized.scales,
        )


def _answer(token: int, logits: np.ndarray) -> dict[str, Any]:
    from scipy.special import softmax  # slow to import

    return {"likeliest": int(logits.argmax()), "probability": float(softmax(logits)[token])}
