"""The rows, metrics and answers of each text task, for training and for prediction."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ipujax import data
from ipujax.data import Question, Sentence, SpanFeatures, Tokenizer
from ipujax.data.text.entities import has_entities
from ipujax.data.text.sequences import text_sequences
from ipujax.data.text.tagging import tag_sequences
from ipujax.data.tokenizers.tokenizer import Text, halves
from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Dataset, LazyRows, number_splits
from ipujax.train.tasks.text.packing import Packer, row_length

Outputs = dict[str, np.ndarray]
#: Resolves a configuration, with the packing and the batch for sequences of these sizes.
Shape = Callable[[RunConfig, np.ndarray], RunConfig]


@dataclasses.dataclass(kw_only=True, eq=False)
class _Text(Dataset):
    tokenizer: Tokenizer

    def with_pretrained(self, params: Any) -> Any:
        source = self.config.need("pretrained")
        return family_of(self.config).load_params(source, params, self.names.get("classes", ()))

    def export(self, folder: Path, module: Any, params: Any) -> None:
        token_ids = {} if self.config.pretrained else {"pad": self.tokenizer.pad_id}
        family_of(self.config).export(folder, self.config, params, self.names.get("classes", ()), token_ids)
        self.tokenizer.save(folder, max_length(self.config), for_words=self.config.task == "tagging")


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

    def export(self, folder: Path, module: Any, params: Any) -> None:
        config, tokenizer = self.config, self.tokenizer
        token_ids = {}
        if config.pretrained is None:
            token_ids = {"bos": tokenizer.opening[0], "eos": tokenizer.sep_id, "pad": tokenizer.pad_id}
        family_of(config).export(folder, config, params, token_ids=token_ids)
        tokenizer.for_prompts().save(folder, max_length(config))


@dataclasses.dataclass(kw_only=True, eq=False)
class Blanks(_Text, Answerable):
    """Filling in the masks of new texts, one to a row."""

    texts: list[Text]
    table: dict[str, np.ndarray]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return {name: column[items] for name, column in self.table.items()}

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        return [
            {
                "text": self.texts[item],
                "tokens": [self.tokenizer.decode([token]) for token in outputs["label"][row, is_blank]],
                "probabilities": outputs["probability"][row, is_blank].tolist(),
            }
            for row, (item, is_blank) in enumerate(zip(items, rows["weights"] > 0))
        ]


@dataclasses.dataclass(kw_only=True, eq=False)
class _Packed(_Text, Answerable):
    """Data whose short sequences share rows."""

    packer: Packer

    def _packed_rows(self, sequences: np.ndarray) -> LazyRows:
        entries = self.packer.entries(sequences, self.config)
        make = functools.partial(self.packer.batch, config=self.config)
        return LazyRows(entries.ravel(), make, self.packer.contents(sequences), group=entries.shape[1])


@dataclasses.dataclass(kw_only=True, eq=False)
class Texts(_Packed):
    """Classification of texts or pairs."""

    texts: list[Text]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return self._packed_rows(items)

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        labelled = {"labels": self._labels(items), "weights": np.ones(len(items))}
        return super().metrics(items, labelled, self._of_items(items, rows, outputs))

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        answers = []
        for item, found in zip(items, self._results(self._of_items(items, rows, outputs))):
            parts = halves(self.texts[item])
            is_blank = not any(map(str.strip, parts))
            answers.append(dict(zip(("text", "pair"), parts)) | (dict.fromkeys(found) if is_blank else found))
        return answers

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [
            {"label": self.names["classes"][label], "probability": probability}
            for label, probability in zip(outputs["label"], outputs["probability"].tolist())
        ]

    def _labels(self, items: np.ndarray) -> np.ndarray:
        assert self.packer.labels is not None
        return self.packer.labels[items]

    def _of_items(self, items: np.ndarray, rows: LazyRows, outputs: Outputs) -> Outputs:
        places = self.packer.places(items, rows.items)
        return {name: output[places] for name, output in outputs.items()}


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

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        mean, scale = self.names["mean"], self.names["scale"]
        return [{"score": value * scale + mean} for value in outputs["values"][:, 0].tolist()]

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        given = self._of_items(items, rows, outputs)["values"][:, 0].astype(np.float64)
        right = self._labels(items)[:, 0]
        return super().metrics(items, rows, outputs) | {
            "mae": float(abs(given - right).mean() * self.names["scale"]),
            "pearson": _correlation(given, right),
            "spearman": _correlation(_ranks(given), _ranks(right)),
        }


def _rescaled(params: Any, scale: float, shift: float) -> Any:
    """Make the head give `scale * output + shift`. It becomes float32, since targets may be of any size."""
    head = params["classifier"]
    if isinstance(head["bias"], jax.ShapeDtypeStruct):
        return params | {"classifier": {name: x.update(dtype=np.float32) for name, x in head.items()}}
    kernel, bias = (np.asarray(head[name], np.float32) for name in ("kernel", "bias"))
    return params | {"classifier": {"kernel": kernel * scale, "bias": bias * scale + shift}}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either never varies."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[groups]


@dataclasses.dataclass(kw_only=True, eq=False)
class _Sentences(_Packed):
    """Tagging. A sentence that is longer than a row goes in several parts."""

    sentences: list[Sentence]
    owners: np.ndarray  #: the sentence of each of the packer's sequences

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        parts = self._parts(items)
        return self._packed_rows(rng.permutation(parts) if self.config.packing else parts)

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        _, of_words = self._of_words(items, rows, outputs)
        tags = (self.names["classes"][label] for label in of_words["label"])
        found = {}
        for item in sorted(items):  # as the words are
            words = self.sentences[item].words
            found[item] = {"words": list(words), "labels": list(itertools.islice(tags, len(words)))}
        return [found[item] for item in items]

    def _parts(self, items: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.owners, items))

    def _of_words(self, items: np.ndarray, rows: LazyRows, outputs: Outputs) -> tuple[Outputs, Outputs]:
        """Return the labels and the outputs at the first token of each word, in the order of the file."""
        parts = self._parts(items)
        labels, weights = (
            np.concatenate([self.packer.sequences[key][part] for part in parts])
            for key in ("labels", "weights")
        )
        firsts = weights > 0
        places = self.packer.token_places(parts, rows.items, self.config)[firsts]
        labelled = {"labels": labels[firsts], "weights": weights[firsts]}
        return labelled, {name: output.ravel()[places] for name, output in outputs.items()}

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        metrics = super().metrics(items, *self._of_words(items, rows, outputs))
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
    """Return the items of all splits, end to end."""
    return list(itertools.chain(*splits.values()))


def numbered(splits: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    """Return the places of each split's items in `joined(splits)`."""
    return number_splits({name: len(items) for name, items in splits.items()})


def pretrained_tokenizer(config: RunConfig) -> Tokenizer:
    """Load the tokenizer of `config.pretrained`, and refuse one that is too large for its model."""
    vocab_size = family_of(config).vocab_size(config)
    tokenizer = Tokenizer.load(config.need("pretrained"))
    if len(tokenizer) > vocab_size:
        cause = f"its tokenizer has {len(tokenizer):,} tokens, but its model has room for {vocab_size:,}"
        raise data.DataError(config.need("pretrained"), cause)
    return tokenizer


def text_sizes(tokenizer: Tokenizer, texts: Sequence[Text]) -> np.ndarray:
    """Return how many tokens each text needs in a row."""
    frames = (tokenizer.frame(len(halves(text))) for text in texts)
    return np.array([len(ids) + frame.size for ids, frame in zip(tokenizer.encode(texts), frames)])


def max_length(config: RunConfig) -> int:
    """Return the most tokens that the model can hold."""
    return family_of(config).max_length(config)


def length_limit(config: RunConfig) -> int:
    """Return the most tokens that a row may have: the configured length, or all that the model can hold."""
    return config.sequence_length or max_length(config)


def with_length(config: RunConfig, tokens: int) -> RunConfig:
    """Give the rows room for so many tokens, or for all that the model can hold, unless a length is set."""
    return config.with_defaults(sequence_length=row_length(tokens, max_length(config)))


def cut_notes(config: RunConfig, shortened: int, count: int, kind: str) -> list[str]:
    """Say how many texts lose their end, if any do."""
    length = config.need("sequence_length")
    limit = ", the most that the model holds" if length == max_length(config) else ""
    note = f"{shortened:,} of {count:,} {kind} lose their end to sequence_length {length}{limit}."
    return [note] if shortened else []


def texts(
    config: RunConfig,
    tokenizer: Tokenizer,
    splits: dict[str, list[Text]],
    labels: np.ndarray,
    names: dict[str, Any],
    shape: Shape,
) -> Texts:
    """Encode the texts of a classifier or a scorer. `labels` are those of `joined(splits)`."""
    every = joined(splits)
    sequences, shortened = text_sequences(tokenizer, every, length_limit(config))
    is_regression = config.task == "regression"
    if is_regression:
        labels = ((labels[:, None].astype(np.float64) - names["mean"]) / names["scale"]).astype(np.float32)
    packer = Packer(sequences, labels, tokenizer.pad_id)
    config = shape(with_length(config, packer.sizes.max()), packer.sizes)
    return (_Scores if is_regression else Texts)(
        config=config,
        splits=numbered(splits),
        names=names,
        notes=cut_notes(config, shortened, len(every), "texts"),
        strata=None if is_regression else labels,
        tokenizer=tokenizer,
        texts=every,
        packer=packer,
    )


def sentences(
    config: RunConfig,
    tokenizer: Tokenizer,
    splits: dict[str, list[Sentence]],
    names: dict[str, Any],
    shape: Shape,
) -> Answerable:
    """Encode the sentences of a tagger."""
    every, length = joined(splits), length_limit(config)
    sequences, owners = tag_sequences(tokenizer, every, names["classes"], length)
    packer = Packer(sequences)
    parted = int((np.bincount(owners) > 1).sum())
    note = (
        f"{parted:,} of {len(every):,} sentences are longer than sequence_length {length}, and go in parts."
    )
    return _Sentences(
        config=shape(with_length(config, length if parted else packer.sizes.max()), packer.sizes),
        splits=numbered(splits),
        names=names,
        notes=[note] if parted else [],
        tokenizer=tokenizer,
        sentences=every,
        owners=owners,
        packer=packer,
    )


def questions(
    config: RunConfig, tokenizer: Tokenizer, splits: dict[str, list[Question]], names: dict[str, Any]
) -> Answerable:
    """Encode questions with the windows of their contexts."""
    every, length = joined(splits), config.need("sequence_length")
    asked = text_sizes(tokenizer, [question.question for question in every])
    long = [(q.question, q.context) for q, size in zip(every, asked) if 2 * size > length]
    return _Questions(
        config=config,
        splits=numbered(splits),
        names=names,
        notes=cut_notes(config, int((text_sizes(tokenizer, long) > length).sum()), len(every), "questions"),
        tokenizer=tokenizer,
        questions=every,
        features=data.span_features(tokenizer, every, length),
    )
