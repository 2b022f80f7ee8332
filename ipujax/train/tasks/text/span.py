"""Question answering: the model points at the span of a passage that answers a question."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import data
from ipujax.data import Question, SpanFeatures
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Dataset, Fitted, Names, Outputs, Source
from ipujax.train.tasks.duplicates import same_texts
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, batch_arrays
from ipujax.train.tasks.text.base import (
    TextData,
    TextTask,
    cut_notes,
    joined,
    numbered,
    pretrained_tokenizer,
    source_of,
    text_sizes,
    with_length,
)
from ipujax.train.tasks.text.inputs import is_pair, with_prediction_batch

_LEAST_LENGTH = 128


@register
class SpanPrediction(TextTask):
    """The task `span`. Its items are `Question`s."""

    name = "span"
    epochs = 2
    batch_size = 16

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        tokens = ints(config.need("sequence_length"))
        return {"tokens": tokens, "segments": tokens, "types": tokens, "labels": ints(2), "weights": floats()}

    def logits(self, config: RunConfig, model: Callable[..., Any], batch: Any) -> jax.Array:
        return jnp.stack(model(batch), 1)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return super().losses(logits, labels).mean(-1)

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        return {"values": logits}

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        return source_of(config, data.read_questions(self.data_path(config), encoding=config.encoding))

    def groups(self, source: Source) -> np.ndarray:
        return same_texts(question.context for question in source.items)

    def texts_of(self, source: Source, items: np.ndarray) -> set[str]:
        questions = (source.items[item] for item in items)
        return {text for asked in questions for text in (asked.question, asked.context)}

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        names = {"unanswerable": any(not source.items[item].answers for item in items)}
        return super().fit(source, items)._replace(names=names)

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        questions = source.items
        asked = text_sizes(fitted.tokenizer, [question.question for question in questions])
        answers = text_sizes(fitted.tokenizer, [q.answers[0][1] if q.answers else "" for q in questions])
        # A question may take half a row. Windows overlap by half, so one holds an answer of half its length.
        needed = np.maximum(2 * asked, asked + 2 * answers).max()
        config = self.resolve(with_length(source.config, max(needed, _LEAST_LENGTH)))
        return _encoded(config, questions, splits, fitted)

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        return super().for_prediction(config, names | {"window": config.sequence_length})

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        tokenizer = pretrained_tokenizer(config)
        if isinstance(source, Path):
            questions = joined(data.read_questions(source, labelled=False, encoding=config.encoding))
        elif not all(map(is_pair, source)):
            raise ValueError("this model answers questions, and each needs a context")
        else:
            questions = [Question(str(i), *pair) for i, pair in enumerate(source)]
        whole = text_sizes(tokenizer, [(q.question, q.context) for q in questions])
        asked = text_sizes(tokenizer, [q.question for q in questions])
        # Windows lose no text, so a run keeps those that it learnt from, unless a question needs longer.
        window = max(names.get("window") or whole.max(), 2 * asked.max())
        config = with_length(config, min(whole.max(), window))
        rows = np.ceil(whole / config.need("sequence_length")).sum()
        config = with_prediction_batch(config, int(rows))
        return _encoded(config, questions, numbered({"new": questions}), Fitted(names, tokenizer))


def _encoded(config: RunConfig, questions: list[Question], splits: Splits, fitted: Fitted) -> Answerable:
    """Encode questions with the windows of their contexts."""
    tokenizer, length = fitted.tokenizer, config.need("sequence_length")
    asked = text_sizes(tokenizer, [question.question for question in questions])
    long = [(q.question, q.context) for q, size in zip(questions, asked) if 2 * size > length]
    shortened = int((text_sizes(tokenizer, long) > length).sum())
    return Questions(
        config=config,
        splits=splits,
        names=fitted.names,
        notes=cut_notes(config, shortened, len(questions), "questions"),
        tokenizer=tokenizer,
        questions=questions,
        features=data.span_features(tokenizer, questions, length),
    )


@dataclasses.dataclass(kw_only=True, eq=False)
class Questions(TextData, Answerable):
    """Questions on passages. A long passage takes several rows."""

    questions: list[Question]
    features: SpanFeatures

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        chosen = np.isin(self.features.questions, items)
        rows = {name: column[chosen] for name, column in self.features.batch.items()}
        labels = np.stack([rows.pop("start"), rows.pop("end")], 1)
        return rows | {"labels": labels, "weights": np.ones(len(labels), np.float32)}

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        chosen = np.isin(self.features.questions, items)
        features = SpanFeatures(rows, self.features.questions[chosen], self.features.offsets[chosen])
        starts, ends = outputs["values"].swapaxes(0, 1)
        texts = data.best_answers(
            self.questions, features, starts, ends, allow_empty=self.names["unanswerable"]
        )
        asked = ((self.questions[item], texts[item]) for item in items)
        return [
            {"id": question.id, "question": question.question, "answer": text} for question, text in asked
        ]

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        answers = [found["answer"] for found in self.answers(items, rows, outputs)]
        scores = data.answer_scores([self.questions[item] for item in items], answers)
        return super().metrics(items, rows, outputs) | scores
