"""The data of BERT's three tasks, for training and for prediction."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Question, SpanFeatures, WordPiece
from ipujax.models import export_bert
from ipujax.train.config import RunConfig
from ipujax.train.datasets import Answerable, Dataset, number_splits, with_facts
from ipujax.train.defaults import bert_config, resolve

_BUILT_VOCAB_SIZE = 4096
_MLM_LENGTH = 64
_WHOLE_TEXTS_PERCENT = 95  # the default row is just long enough for this many


@dataclasses.dataclass(kw_only=True, eq=False)
class _Text(Dataset):
    tokenizer: WordPiece

    def export(self, folder: Path, module: Any, params: Any) -> None:
        export_bert(folder, module.config, params, self.names.get("classes", ()))
        self.tokenizer.save(folder)


@dataclasses.dataclass(kw_only=True, eq=False)
class _Documents(_Text):
    """Masked LM. Each epoch packs and masks afresh."""

    sequences: list[np.ndarray]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        c = self.config
        chosen = [self.sequences[item] for item in items]
        rows = data.pack_sequences(chosen, c.need("sequence_length"), None if c.packing else 1)
        if not c.packing:
            del rows["positions"]
        return data.mask_tokens(rows, self.tokenizer, rng, c.mask_rate)


@dataclasses.dataclass(kw_only=True, eq=False)
class _Sentences(_Text, Answerable):
    """One text a row: classification, and filling in the masks of new text."""

    texts: list[str]
    table: dict[str, np.ndarray]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return {name: column[items] for name, column in self.table.items()}

    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        def answer(label: np.ndarray, probability: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
            if self.config.task == "classification":
                return {"label": self.names["classes"][label], "probability": float(probability)}
            tokens = [self.tokenizer.decode([token]) for token in label[weights > 0]]
            return {"tokens": tokens, "probabilities": probability[weights > 0].tolist()}

        found = map(answer, outputs["label"], outputs["probability"], rows["weights"])
        return [{"text": self.texts[item]} | result for item, result in zip(items, found)]


@dataclasses.dataclass(kw_only=True, eq=False)
class _Questions(_Text, Answerable):
    """Span prediction. A long context takes several rows."""

    questions: list[Question]
    features: SpanFeatures

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        chosen = np.isin(self.features.questions, items)
        rows = {name: column[chosen] for name, column in self.features.batch.items()}
        labels = np.stack([rows.pop("start"), rows.pop("end")], 1)
        return rows | {"labels": labels, "weights": np.ones(len(labels), np.float32)}

    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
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

    def metrics(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        answers = [found["answer"] for found in self.answers(items, rows, outputs)]
        scores = data.answer_scores([self.questions[item] for item in items], answers)
        return super().metrics(items, rows, outputs) | scores


def read(config: RunConfig) -> Dataset:
    """The configured data, or the Python language reference."""
    if config.data is None:
        if config.task not in (None, "mlm"):
            raise ValueError(f"task {config.task} needs data: the built-in text has no labels")
        return _documents(config.with_defaults(task="mlm"), {"train": data.python_documents()})
    path = config.data
    config = config.with_defaults(
        task="classification" if config.label_column else config.task or data.text_task(path)
    )
    if config.task == "mlm":
        return _documents(config, data.read_documents(path, config.text_column))
    if config.task == "span":
        splits = data.read_questions(path)
        config, tokenizer = _tokenizer(
            config, {text for q in splits["train"] for text in (q.question, q.context)}
        )
        names = {"unanswerable": any(not question.answers for question in splits["train"])}
        return _questions(resolve(config), tokenizer, splits, names)
    return _examples(config, data.read_examples(path, config.text_column, config.label_column))


def read_new(config: RunConfig, names: dict[str, Any], source: Path | Sequence[Any]) -> Answerable:
    """Unlabelled input for a trained model: a file, texts, or (question, context) pairs."""
    tokenizer = WordPiece.load(config.need("pretrained"))
    if config.task == "span":
        if isinstance(source, Path):
            questions = _joined(data.read_questions(source, labelled=False))
        elif any(isinstance(pair, str) or len(pair) != 2 for pair in source):
            raise ValueError("this model answers questions, and each needs a context")
        else:
            questions = [Question(str(i), *pair) for i, pair in enumerate(source)]
        return _questions(config, tokenizer, {"new": questions}, names)
    if isinstance(source, Path):
        parts = data.read_examples(source, config.text_column, config.label_column, labelled=False)
        source = [text for part in parts.values() for text in part.texts]
    if not all(isinstance(text, str) for text in source):
        raise ValueError(f"this model's task is {config.task}, which takes texts with no context")
    dataset = _sentences(config, tokenizer, {"new": list(source)}, np.zeros(len(source), np.int32), names)
    if config.task == "mlm":
        blank = dataset.table["tokens"] == tokenizer.mask_id
        if not blank.any(1).all():
            text = source[int(blank.any(1).argmin())]
            raise ValueError(
                f"{text[:60]!r} has no [MASK] to fill in its first {config.sequence_length} tokens"
            )
        places = np.argsort(~blank, axis=1, kind="stable")[:, : blank.sum(1).max()].astype(np.int32)
        weights = np.take_along_axis(blank, places, 1).astype(np.float32)
        dataset.table |= {"masked_positions": places, "labels": np.zeros_like(places), "weights": weights}
    return dataset


def _joined(splits: dict[str, list[Any]]) -> list[Any]:
    return list(itertools.chain(*splits.values()))


def _numbered(splits: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    return number_splits({name: len(items) for name, items in splits.items()})


def _tokenizer(config: RunConfig, texts: Iterable[str]) -> tuple[RunConfig, WordPiece]:
    if config.pretrained is not None:
        return config, WordPiece.load(config.pretrained)
    config = config.with_defaults(vocab_size=_BUILT_VOCAB_SIZE)
    vocab = WordPiece.build(texts, config.need("vocab_size")).vocab
    return config, WordPiece(
        [*vocab, *(f"[unused{i}]" for i in range(config.need("vocab_size") - len(vocab)))]
    )


def _documents(config: RunConfig, splits: dict[str, list[str]]) -> Dataset:
    config, tokenizer = _tokenizer(config, splits["train"])
    config = resolve(
        config.with_defaults(sequence_length=min(_MLM_LENGTH, bert_config(config).max_positions))
    )
    length = config.need("sequence_length")
    sequences = {name: data.split_documents(tokenizer, texts, length) for name, texts in splits.items()}
    for name, part in sequences.items():
        if all(np.isin(ids, tokenizer.special_ids).all() for ids in part):
            raise ValueError(f"{config.data}: the {name} text has no word in the vocabulary")
    return _Documents(
        config=config, splits=_numbered(sequences), tokenizer=tokenizer, sequences=_joined(sequences)
    )


def _examples(config: RunConfig, splits: dict[str, data.Examples]) -> Dataset:
    train = splits["train"]
    config, tokenizer = _tokenizer(with_facts(config, outputs=len(train.classes)), train.texts)
    if config.sequence_length is None:
        usual = np.percentile([len(ids) + 2 for ids in tokenizer.encode(train.texts)], _WHOLE_TEXTS_PERCENT)
        config = config.replace(
            sequence_length=min(8 * np.ceil(usual / 8), bert_config(config).max_positions)
        )
    labels = np.concatenate([part.labels for part in splits.values() if part.labels is not None])
    texts = {name: part.texts for name, part in splits.items()}
    return _sentences(resolve(config), tokenizer, texts, labels, {"classes": list(train.classes)})


def _sentences(
    config: RunConfig,
    tokenizer: WordPiece,
    splits: dict[str, list[str]],
    labels: np.ndarray,
    names: dict[str, Any],
) -> _Sentences:
    texts, length = _joined(splits), config.need("sequence_length")
    table, shortened = data.encode_texts(tokenizer, texts, length)
    note = f"{shortened:,} of {len(texts):,} texts lose their end to sequence_length {length}."
    return _Sentences(
        config=config,
        splits=_numbered(splits),
        names=names,
        notes=[note] if shortened else [],
        strata=labels,
        tokenizer=tokenizer,
        texts=texts,
        table=table | {"labels": labels, "weights": np.ones(len(texts), np.float32)},
    )


def _questions(
    config: RunConfig, tokenizer: WordPiece, splits: dict[str, list[Question]], names: dict[str, Any]
) -> _Questions:
    questions = _joined(splits)
    features = data.span_features(tokenizer, questions, config.need("sequence_length"))
    return _Questions(
        config=config,
        splits=_numbered(splits),
        names=names,
        tokenizer=tokenizer,
        questions=questions,
        features=features,
    )
