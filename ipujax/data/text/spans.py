"""Questions to rows for span prediction, and logits back to answers.

A row is the pair of a question and a window. A long context is covered by overlapping windows, and a window
without the answer points at [CLS], as in Devlin et al., 2019. If no window holds an answer whole, each points
at the part that it holds.
"""

import collections
import functools
import itertools
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.data.text.rows import one_to_a_row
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
    """Return at least one row for each question.

    Windows start `stride` tokens apart, or half a window if that is less. Beside a context that needs
    several, a question keeps at most half a row.
    """
    if length < 8 or stride < 1:
        raise ValueError(f"length must be at least 8 and stride at least 1, not {length} and {stride}")
    encode_context = functools.lru_cache(maxsize=1)(tokenizer.encode_with_offsets)
    frame = tokenizer.frame(texts=2)
    sequences: dict[str, list[np.ndarray]] = {"tokens": [], "types": []}
    owners, targets, windows = [], [], []
    for index, asked in enumerate(tokenizer.encode(question.question for question in questions)):
        ids, offsets = encode_context(questions[index].context)
        asked = asked[: max(length // 2 - 2, length - frame.size - max(len(ids), 2))]
        room = length - len(asked) - frame.size
        lead = length - room - len(frame.specials[-1])
        step = min(stride, room // 2)
        firsts = range(0, max(len(ids) - room, 0) + step, step)
        answer = _answer_tokens(questions[index], offsets)
        for first, held in zip(firsts, _held_parts(answer, firsts, room)):
            for column, values in zip(sequences.values(), frame.around(asked, ids[first : first + room])):
                column.append(values)
            owners.append(index)
            targets.append(held[[0, -1]] - first + lead if len(held) else (0, 0))
            windows.append((lead, offsets[first : first + room]))

    starts, ends = np.array(targets, np.int32).reshape(-1, 2).T
    batch = one_to_a_row(sequences, length) | {"start": starts, "end": ends}
    places = np.full((len(windows), length, 2), -1, np.int32)
    for row, (lead, offsets) in enumerate(windows):
        places[row, lead : lead + len(offsets)] = offsets
    return SpanFeatures(batch, np.array(owners, np.int32), places)


def _held_parts(answer: np.ndarray, firsts: Sequence[int], room: int) -> list[np.ndarray]:
    """Return the tokens that each window points at: the whole answer, or its part if none holds it whole."""
    parts = [answer[(first <= answer) & (answer < first + room)] for first in firsts]
    if any(len(part) == len(answer) for part in parts):
        return [part if len(part) == len(answer) else part[:0] for part in parts]
    return parts


def _answer_tokens(question: Question, offsets: np.ndarray) -> np.ndarray:
    """Return the tokens that overlap the first answer."""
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
    max_tokens: int | None = None,
    allow_empty: bool = False,
) -> list[str]:
    """Return the text of the best span in any row of each question.

    A span that reaches the edge of its window goes on in the next one, if that window's own span overlaps it.

    Args:
        max_tokens: a limit on the span in one window. By default there is none.
        allow_empty: for SQuAD 2.0, answer "" where every row scores [CLS] higher than the best span.
    """
    rows, length = features.offsets.shape[:2]
    if not np.shape(start_logits) == np.shape(end_logits) == (rows, length):
        shapes = f"{np.shape(start_logits)} and {np.shape(end_logits)}"
        raise ValueError(f"start_logits and end_logits must have shape {(rows, length)}, not {shapes}")
    extent = np.arange(length) - np.arange(length)[:, None]
    allowed = (extent >= 0) & (extent < (max_tokens or length))
    found: dict[int, list[_Candidate]] = collections.defaultdict(list)
    starts, ends = np.asarray(start_logits, np.float32), np.asarray(end_logits, np.float32)
    for index, offsets, start, end in zip(features.questions, features.offsets, starts, ends):
        inside = offsets[:, 0] >= 0
        if inside.any():
            scores = np.where(allowed & inside & inside[:, None], start[:, None] + end, -np.inf)
            first, last = divmod(int(scores.argmax()), length)
            span = offsets[first, 0], offsets[last, 1]
            window = offsets[inside][0, 0], offsets[inside][-1, 1]
            found[index].append(_Candidate(span, window, scores[first, last], start[0] + end[0]))

    answers = [""] * len(questions)
    for index, candidates in found.items():
        best = int(np.argmax([candidate.score for candidate in candidates]))
        if not allow_empty or candidates[best].score >= min(other.empty_score for other in candidates):
            answers[index] = questions[index].context[_continued(candidates, best)]
    return answers


class _Candidate(NamedTuple):
    """The best span of one window. Both are a start and a stop in the characters of the context."""

    span: tuple[int, int]
    window: tuple[int, int]
    score: float
    empty_score: float


def _continued(candidates: Sequence[_Candidate], best: int) -> slice:
    """Return the characters of the best span, joined to those that continue it past its window's edges."""
    start, stop = candidates[best].span
    for before, after in itertools.pairwise(candidates[best:]):
        if not (stop == before.window[1] and after.span[0] < stop < after.span[1]):
            break
        stop = after.span[1]
    for after, before in itertools.pairwise(candidates[best::-1]):
        if not (start == after.window[0] and before.span[0] < start < before.span[1]):
            break
        start = before.span[0]
    return slice(start, stop)


def answer_scores(questions: Sequence[Question], answers: Sequence[str]) -> dict[str, float]:
    """Return SQuAD's `exact_match` and `f1`, from 0 to 1 (Rajpurkar et al., 2016)."""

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
