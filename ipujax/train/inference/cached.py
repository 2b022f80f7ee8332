"""A decoder's calls over one cache: the prompts in chunks, and then a token at a time.

Prompts are padded on the left, so that every row writes its cache at the same slot.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ipujax
from ipujax.train.inference.decoders import Decoding

Choose = Callable[[int, np.ndarray], int]  # from a prompt's index and its logits

_LONGEST_CHUNK = 256


class Steps(NamedTuple):
    """The two programs of a decoder. Both take `(params, state, batch)`."""

    prefill: Any  #: reads `chunk` tokens of each prompt
    decode: Any
    chunk: int


class PlannedCalls(NamedTuple):
    """A decoder's programs, with their modeled times."""

    steps: Steps
    report: "ipujax.Report"  #: of one further token for every sequence
    first_token_seconds: float


def plan_calls(work: Decoding, fn: Callable[..., Any], prompt_length: int) -> PlannedCalls:
    """Plan both programs, with the longest chunks that fit beside the weights and the cache."""
    decode = ipujax.pipeline(fn, has_state=True, **work.options)
    report = decode.report(*work.arguments())
    if not report.fits:
        decode.lower(*work.arguments())  # raises, with what would help
    options = dict(work.options)
    if options["schedule"] == "continuous":  # the first token waits for the pipeline to drain
        options["schedule"] = "grouped"
    prefill = ipujax.pipeline(fn, has_state=True, like=report.plan, **options)
    calls = math.ceil(prompt_length / _LONGEST_CHUNK)
    while (chunk := math.ceil(prompt_length / calls)) > 1:
        if (reading := prefill.report(*work.arguments(chunk))).fits:
            seconds = math.ceil(prompt_length / chunk) * reading.step_seconds
            return PlannedCalls(Steps(prefill, decode, chunk), report, seconds)
        calls *= 2
    return PlannedCalls(Steps(decode, decode, 1), report, prompt_length * report.step_seconds)


class Prompts(NamedTuple):
    """What is asked of a decoder. Prompts beyond one batch take their turn."""

    ids: Sequence[np.ndarray]
    new_tokens: int
    end_ids: Collection[int]

    @property
    def length(self) -> int:
        """The number of tokens in the longest prompt."""
        return max(map(len, self.ids))

    def padded(self, chosen: Sequence[int], rows: int) -> dict[str, np.ndarray]:
        """Return the `tokens` and `positions` of a batch. Rows beyond the chosen prompts are all padding."""
        batch = {name: np.zeros((rows, self.length), np.int32) for name in ("tokens", "positions")}
        for row, ids in enumerate(self.ids[index] for index in chosen):
            batch["tokens"][row, -len(ids) :] = ids
            batch["positions"][row, -len(ids) :] = np.arange(len(ids))
        return batch

    def continued(
        self, work: Decoding, steps: Steps, params: Any, choose: Choose
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield a prompt's index, its next token and the float32 logits that it was chosen from."""
        rows = work.batch_size
        for start in range(0, len(self.ids), rows):
            live = list(range(start, min(start + rows, len(self.ids))))
            batch = self.padded(live, rows)
            logits, state = _read(steps, params, work.state(rows), batch)
            tokens = np.zeros((rows, 1), np.int32)
            for count in range(1, self.new_tokens + 1):
                logits = np.asarray(logits).astype(np.float32)
                for index in live:
                    tokens[index - start] = token = choose(index, logits[index - start])
                    yield index, token, logits[index - start]
                live = [index for index in live if tokens[index - start, 0] not in self.end_ids]
                if not live or count == self.new_tokens:
                    break
                latest = {
                    "tokens": tokens.copy(),
                    "positions": batch["positions"][:, -1:] + count,
                    "slot": np.full(rows, self.length + count - 1, np.int32),
                }
                logits, state = steps.decode(params, state, latest)


def _read(steps: Steps, params: Any, state_shapes: Any, prompts: dict[str, np.ndarray]) -> tuple[Any, Any]:
    """Return the first logits and the cache. The last chunk overlaps the one before, to keep one shape."""
    rows, length = prompts["tokens"].shape
    logits = None
    state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), state_shapes)
    for slot in [*range(0, length - steps.chunk, steps.chunk), length - steps.chunk]:
        chunk = {name: x[:, slot : slot + steps.chunk] for name, x in prompts.items()}
        logits, state = steps.prefill(params, state, chunk | {"slot": np.full(rows, slot, np.int32)})
    return logits, state
