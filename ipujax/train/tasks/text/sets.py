"""The rows, metrics and answers of each text task, for training and for prediction."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ipujax import data
from ipujax.data import Question, Sentence, SpanFeatures, TagFeatures, Tokenizer
from ipujax.data.text.entities import has_entities
from ipujax.data.tokenizers.tokenizer import Text, halves
from ipujax.models import export_bert, export_decoder, load_bert_params, load_decoder_params
from ipujax.train.config import RunConfig
from ipujax.train.defaults import text_config
from ipujax.train.tasks.datasets import Answerable, Dataset, number_splits

Outputs = dict[str, np.ndarray]


@dataclasses.dataclass(kw_only=True, eq=False)
class _Text(Dataset):
    tokenizer: Tokenizer

    def with_pretrained(self, params: Any) -> Any:
        return load_bert_params(self.config.need("pretrained"), params, self.names.get("classes", ()))

    def export(self, folder: Path, module: Any, params: Any) -> None:
        export_bert(folder, module.config, params, self.names.get("classes", ()))
        self.tokenizer.save(folder, module.config.max_length, for_words=self.config.task == "tagging")


@dataclasses.dataclass(kw_only=True, eq=False)
class Documents(_Text):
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
class Passages(_Text):
    """Causal LM. A passage has one token more than it takes in a row, since the last is only a label."""

    passages: list[np.ndarray]
    end_ids: tuple[int, ...]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        def packed(part: slice) -> dict[str, np.ndarray]:
            parts = [self.passages[item][part] for item in items]
            return data.pack_sequences(parts, c.need("sequence_length"), None if c.packing else 1)

        c = self.config
        rows = packed(slice(-1))
        weights = (rows.pop("segments") > 0).astype(np.float32)
        return rows | {"labels": packed(slice(1, None))["tokens"], "weights": weights}

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        metrics = super().metrics(items, rows, outputs)
        return metrics | {"perplexity": float(np.exp(metrics["loss"]))}

    def with_pretrained(self, params: Any) -> Any:
        return load_decoder_params(self.config.need("pretrained"), params)

    def export(self, folder: Path, module: Any, params: Any) -> None:
        export_decoder(folder, module.config.replace(end_ids=self.end_ids), params)
        self.tokenizer.for_prompts().save(folder, module.config.max_length)


@dataclasses.dataclass(kw_only=True, eq=False)
class Texts(_Text, Answerable):
    """One text or pair a row: classification, and filling in the masks of new text."""

    texts: list[Text]
    table: dict[str, np.ndarray]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return {name: column[items] for name, column in self.table.items()}

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        asked = (dict(zip(("text", "pair"), halves(self.texts[item]))) for item in items)
        return [text | self._answer(row, rows, outputs) for row, text in enumerate(asked)]

    def _answer(self, row: int, rows: Any, outputs: Outputs) -> dict[str, Any]:
        label, probability = outputs["label"][row], outputs["probability"][row]
        if self.config.task == "classification":
            return {"label": self.names["classes"][label], "probability": float(probability)}
        is_blank = rows["weights"][row] > 0
        tokens = [self.tokenizer.decode([token]) for token in label[is_blank]]
        return {"tokens": tokens, "probabilities": probability[is_blank].tolist()}


@dataclasses.dataclass(kw_only=True, eq=False)
class _Scores(Texts):
    """Regression. The model learns targets standardised by `names["mean"]` and `names["scale"]`.

    A checkpoint's head gives the targets' own units, so that it means the same in `transformers`.
    """

    def with_pretrained(self, params: Any) -> Any:
        mean, scale = self.names["mean"], self.names["scale"]
        dtype = params["classifier"]["bias"].dtype
        loaded = super().with_pretrained(_rescaled(params, scale, mean))
        standard = _rescaled(_rescaled(loaded, 1, -mean), 1 / scale, 0)
        return standard | {"classifier": jax.tree.map(lambda x: x.astype(dtype), standard["classifier"])}

    def export(self, folder: Path, module: Any, params: Any) -> None:
        super().export(folder, module, _rescaled(params, self.names["scale"], self.names["mean"]))

    def _answer(self, row: int, rows: Any, outputs: Outputs) -> dict[str, Any]:
        return {"score": outputs["values"][row].item() * self.names["scale"] + self.names["mean"]}

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        given, right = outputs["values"][:, 0].astype(np.float64), rows["labels"][:, 0]
        return super().metrics(items, rows, outputs) | {
            "mae": float(abs(given - right).mean() * self.names["scale"]),
            "pearson": _correlation(given, right),
            "spearman": _correlation(_ranks(given), _ranks(right)),
        }


def _rescaled(params: Any, scale: float, shift: float) -> Any:
    """With a head that gives `scale * output + shift`. It is float32, since targets may be of any size."""
    head = params["classifier"]
    if isinstance(head["bias"], jax.ShapeDtypeStruct):
        return params | {"classifier": {name: x.update(dtype=np.float32) for name, x in head.items()}}
    kernel, bias = (np.asarray(head[name], np.float32) for name in ("kernel", "bias"))
    return params | {"classifier": {"kernel": kernel * scale, "bias": bias * scale + shift}}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 if either never varies."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[groups]


@dataclasses.dataclass(kw_only=True, eq=False)
class _Sentences(_Text, Answerable):
    """Tagging. A long sentence takes several rows."""

    sentences: list[Sentence]
    features: TagFeatures

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        chosen = np.isin(self.features.sentences, items)
        return {name: column[chosen] for name, column in self.features.batch.items()}

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        tags = (self.names["classes"][label] for label in outputs["label"][rows["weights"] > 0])
        found = {}
        for item in sorted(items):  # as the rows are
            words = self.sentences[item].words
            found[item] = {"words": list(words), "labels": list(itertools.islice(tags, len(words)))}
        return [found[item] for item in items]

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        metrics = super().metrics(items, rows, outputs)
        if not has_entities(self.names["classes"]):
            return metrics
        tags = [found["labels"] for found in self.answers(items, rows, outputs)]
        return metrics | data.entity_scores([self.sentences[item] for item in items], tags)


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


def joined(splits: dict[str, list[Any]]) -> list[Any]:
    return list(itertools.chain(*splits.values()))


def numbered(splits: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    return number_splits({name: len(items) for name, items in splits.items()})


def pretrained_tokenizer(config: RunConfig) -> Tokenizer:
    vocab_size = text_config(config).vocab_size
    tokenizer = Tokenizer.load(config.need("pretrained"))
    if len(tokenizer) > vocab_size:
        cause = f"its tokenizer has {len(tokenizer):,} tokens, but its model has room for {vocab_size:,}"
        raise data.DataError(config.need("pretrained"), cause)
    return tokenizer


def text_sizes(tokenizer: Tokenizer, texts: Sequence[Text]) -> list[int]:
    """The tokens that each needs in a row."""
    frames = (tokenizer.frame(len(halves(text))) for text in texts)
    return [len(ids) + frame.size for ids, frame in zip(tokenizer.encode(texts), frames)]


def sentence_sizes(tokenizer: Tokenizer, sentences: Sequence[Sentence]) -> list[int]:
    sizes = map(len, tokenizer.encode_words([word for sentence in sentences for word in sentence.words]))
    return [sum(itertools.islice(sizes, len(s.words))) + tokenizer.frame().size for s in sentences]


def with_length(config: RunConfig, tokens: float) -> RunConfig:
    """With rows that are just long enough, or the longest that the model takes."""
    return config.replace(sequence_length=min(8 * np.ceil(tokens / 8), text_config(config).max_length))


def texts(
    config: RunConfig,
    tokenizer: Tokenizer,
    splits: dict[str, list[Text]],
    labels: np.ndarray,
    names: dict[str, Any],
) -> Texts:
    every, length = joined(splits), config.need("sequence_length")
    table, shortened = data.encode_texts(tokenizer, every, length)
    note = f"{shortened:,} of {len(every):,} texts lose their end to sequence_length {length}."
    is_regression = config.task == "regression"
    if is_regression:
        labels = ((labels[:, None].astype(np.float64) - names["mean"]) / names["scale"]).astype(np.float32)
    return (_Scores if is_regression else Texts)(
        config=config,
        splits=numbered(splits),
        names=names,
        notes=[note] if shortened else [],
        strata=None if is_regression else labels,
        tokenizer=tokenizer,
        texts=every,
        table=table | {"labels": labels, "weights": np.ones(len(every), np.float32)},
    )


def sentences(
    config: RunConfig, tokenizer: Tokenizer, splits: dict[str, list[Sentence]], names: dict[str, Any]
) -> Answerable:
    every, length = joined(splits), config.need("sequence_length")
    features = data.tag_features(tokenizer, every, names["classes"], length)
    parted = int((np.bincount(features.sentences) > 1).sum())
    note = (
        f"{parted:,} of {len(every):,} sentences are longer than sequence_length {length}, and go in parts."
    )
    return _Sentences(
        config=config,
        splits=numbered(splits),
        names=names,
        notes=[note] if parted else [],
        tokenizer=tokenizer,
        sentences=every,
        features=features,
    )


def questions(
    config: RunConfig, tokenizer: Tokenizer, splits: dict[str, list[Question]], names: dict[str, Any]
) -> Answerable:
    every = joined(splits)
    return _Questions(
        config=config,
        splits=numbered(splits),
        names=names,
        tokenizer=tokenizer,
        questions=every,
        features=data.span_features(tokenizer, every, config.need("sequence_length")),
    )
