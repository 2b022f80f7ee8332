"""Questions to rows for span prediction, and logits back to answers.

A row is the pair of a question and a window. A long context is covered by overlapping windows, and a window
without the answer points at [CLS], as in Devlin et al., 2019.
"""

import collections
import functools
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.data.text.squad import Question
from ipujax.data.tokenizers.tokenizer import Tokenizer


class SpanFeatures(NamedTuple):
    """Rows for `BertSpanPredictor`, with what is needed to read answers from its logits."""

    #: `tokens`, `segments` and `types` `[rows, length]`; and `[rows]` the answer's `start` and `end` token
    batch: dict[str, np.ndarray]
    #: `[rows]`, the index of each row's question
    questions: np.ndarray
    #: `[rows, length, 2]`, each token's characters in the context; -1 outside the window
    offsets: np.ndarray


def span_features(
    tokenizer: Tokenizer, questions: Sequence[Question], length: int, stride: int = 128
) -> SpanFeatures:
    """At least one row for each question. A question keeps at most half a row.

    Windows start `stride` tokens apart, or half a window if that is less.
    """
    if length < 8 or stride < 1:
        raise ValueError(f"length must be at least 8 and stride at least 1, not {length} and {stride}")
    encode_context = functools.lru_cache(maxsize=1)(tokenizer.encode_with_offsets)
    frame = tokenizer.frame(texts=2)
    windows = []
    for index, (question, asked) in enumerate(
        zip(questions, tokenizer.encode(q.question for q in questions))
    ):
        ids, offsets = encode_context(question.context)
        asked = asked[: length // 2 - 2]
        room = length - len(asked) - frame.size
        lead = length - room - len(frame.specials[-1])
        step = min(stride, room // 2)
        for first in range(0, max(len(ids) - room, 0) + step, step):
            answer = _answer_tokens(question, offsets) - first
            inside = len(answer) and answer[0] >= 0 and answer[-1] < room
            span = answer[[0, -1]] + lead if inside else (0, 0)
            framed = frame.around(asked, ids[first : first + room])
            windows.append((index, lead, framed, offsets[first : first + room], span))

    batch = {name: np.zeros((len(windows), length), np.int32) for name in ("tokens", "segments", "types")}
    batch |= {name: np.zeros(len(windows), np.int32) for name in ("start", "end")}
    places = np.full((len(windows), length, 2), -1, np.int32)
    for row, (_, lead, (tokens, types), offsets, span) in enumerate(windows):
        batch["tokens"][row, : len(tokens)] = tokens
        batch["types"][row, : len(tokens)] = types
        batch["segments"][row, : len(tokens)] = 1
        batch["start"][row], batch["end"][row] = span
        places[row, lead : lead + len(offsets)] = offsets
    return SpanFeatures(batch, np.array([window[0] for window in windows], np.int32), places)


def _answer_tokens(question: Question, offsets: np.ndarray) -> np.ndarray:
    """The tokens that overlap the first answer."""
    if not question.answers:
        return np.zeros(0, int)
    start, text = question.answers[0]
    return np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))


def best_answers(
    questions: Sequence[Question],
    features: SpanFeatures,
    start_logits: np.ndarray,
    end_logits: np.ndarray,
    *,
    max_tokens: int = 30,
    allow_empty: bool = False,
) -> list[str]:
    """For each question, the text of the best span in any of its rows.

    With `allow_empty`, for SQuAD 2.0, the answer is "" where every row scores [CLS] higher than that span.
    """
    rows, length = features.offsets.shape[:2]
    if not np.shape(start_logits) == np.shape(end_logits) == (rows, length):
        shapes = f"{np.shape(start_logits)} and {np.shape(end_logits)}"
        raise ValueError(f"start_logits and end_logits must have shape {(rows, length)}, not {shapes}")
    extent = np.arange(length) - np.arange(length)[:, None]
    allowed = (extent >= 0) & (extent < max_tokens)
    answers = [""] * len(questions)
    best, empty = np.full(len(questions), -np.inf), np.full(len(questions), np.inf)
    starts, ends = np.asarray(start_logits, np.float32), np.asarray(end_logits, np.float32)
    for index, offsets, start, end in zip(features.questions, features.offsets, starts, ends):
        inside = offsets[:, 0] >= 0
        scores = np.where(allowed & inside & inside[:, None], start[:, None] + end, -np.inf)
        first, last = divmod(int(scores.argmax()), length)
        empty[index] = min(empty[index], start[0] + end[0])
        if scores[first, last] > best[index]:
            best[index] = scores[first, last]
            answers[index] = questions[index].context[offsets[first, 0] : offsets[last, 1]]
    return ["" if allow_empty and none > score else text for text, score, none in zip(answers, best, empty)]


def answer_scores(questions: Sequence[Question], answers: Sequence[str]) -> dict[str, float]:
    """SQuAD's `exact_match` and `f1`, from 0 to 1 (Rajpurkar et al., 2016)."""

    def words(text: str) -> list[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(a|an|the)\b", " ", bare).split()

    def f1(given: list[str], right: list[str]) -> float:
        shared = (collections.Counter(given) & collections.Counter(right)).total()
        return 2 * shared / (len(given) + len(right)) if given or right else 1.0

    exact, overlap = [], []
    for question, answer in zip(questions, answers, strict=True):
        given = words(answer)
        # As in the official script, an answer of only punctuation or articles does not count as one.
        accepted = [right for _, text in question.answers if (right := words(text))] or [[]]
        exact.append(given in accepted)
        overlap.append(max(f1(given, right) for right in accepted))
    return {"exact_match": float(np.mean(exact)), "f1": float(np.mean(overlap))}
