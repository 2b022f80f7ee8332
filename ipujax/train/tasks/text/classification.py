"""Classification of texts, or of pairs of texts."""

import dataclasses
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Examples
from ipujax.data.text.sequences import text_sequences
from ipujax.data.tokenizers.tokenizer import Text, halves
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import (
    Answerable,
    Fitted,
    LazyRows,
    Names,
    Outputs,
    Scored,
    Source,
    with_facts,
)
from ipujax.train.tasks.duplicates import same_pairs, same_texts
from ipujax.train.tasks.holdout import Splits, is_split_at_random
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, batch_arrays
from ipujax.train.tasks.text.base import cut_notes, joined, length_limit, numbered, with_length
from ipujax.train.tasks.text.inputs import new_texts
from ipujax.train.tasks.text.packed import LABEL_KEYS, PackedData, PackedTask
from ipujax.train.tasks.text.packing import Packer, texts_per_row


@dataclasses.dataclass(kw_only=True, eq=False)
class Texts(PackedData):
    """Texts or pairs of texts, with a label each."""

    texts: list[Text]

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return self._packed_rows(items)

    def scored(self, items: np.ndarray, rows: Any, outputs: Outputs) -> Scored:
        return self.labels_of(items), np.ones(len(items)), self._of_items(items, rows, outputs)

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        answers = []
        for item, found in zip(items, self._results(self._of_items(items, rows, outputs))):
            parts = halves(self.texts[item])
            is_blank = not any(map(str.strip, parts))
            answers.append(dict(zip(("text", "pair"), parts)) | (dict.fromkeys(found) if is_blank else found))
        return answers

    def labels_of(self, items: np.ndarray) -> np.ndarray:
        assert self.packer.labels is not None
        return self.packer.labels[items]

    def _of_items(self, items: np.ndarray, rows: LazyRows, outputs: Outputs) -> Outputs:
        places = self.packer.places(items, rows.items)
        return {name: output[places] for name, output in outputs.items()}


class WholeTextTask(PackedTask):
    """A task that answers once for a text or a pair. Its items are one `Examples`."""

    keys = (*PackedTask.keys, "pair_column", "pairs")
    dataset: type[Texts] = Texts

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        batch = super().batch_shapes(config, rows) | {"labels": ints(), "weights": floats()}
        if texts_per_row(config) > 1:
            batch["starts"] = ints()
        return batch | {"types": batch["tokens"]} if config.pairs else batch

    def examples(self, config: RunConfig, **options: Any) -> Source:
        """Read the labelled texts, with these `options` of `read_examples`."""
        splits = data.read_examples(
            self.data_path(config),
            config.text_column,
            config.label_column,
            pair_column=config.pair_column,
            pairs=config.pairs,
            encoding=config.encoding,
            **options,
        )
        texts, classes = {name: part.texts for name, part in splits.items()}, splits["train"].classes
        labels = np.concatenate([part.labels for part in splits.values() if part.labels is not None])
        return Source(
            config=with_facts(config, outputs=len(classes), pairs=not isinstance(texts["train"][0], str)),
            items=Examples(joined(texts), labels, classes),
            splits=numbered(texts),
            names={"classes": list(classes)},
        )

    def groups(self, source: Source) -> np.ndarray:
        if not source.config.pairs:
            return same_texts(source.items.texts)
        # Published splits often share single sentences on purpose, so there only whole pairs count.
        return same_pairs(source.items.texts, by_halves=is_split_at_random(source.config, source.splits))

    def texts_of(self, source: Source, items: np.ndarray) -> list[Text]:
        return [source.items.texts[item] for item in items]

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Texts:
        config, texts = source.config, source.items.texts
        sequences, shortened = text_sequences(
            fitted.tokenizer, self.prepared(config, texts), length_limit(config)
        )
        packer = Packer(sequences, self.encoded(source.items.labels, fitted.names), fitted.tokenizer.pad_id)
        config = self.shaped(with_length(config, packer.sizes.max()), splits, packer.sizes)
        return self.dataset(
            config=config,
            splits=splits,
            names=fitted.names,
            notes=cut_notes(config, shortened, len(texts), "texts"),
            tokenizer=fitted.tokenizer,
            texts=texts,
            packer=packer,
        )

    def prepared(self, config: RunConfig, texts: list[Text]) -> list[Text]:
        """Return the texts as the tokenizer gets them."""
        return texts

    def encoded(self, labels: np.ndarray, names: Names) -> np.ndarray:
        """Return the labels as a batch holds them."""
        return labels

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        texts = new_texts(config, source, config.pairs)
        unlabelled = Source(
            config=config.replace(pairs=not all(isinstance(text, str) for text in texts)),
            items=Examples(texts, np.zeros(len(texts), np.int32), ()),
            splits=numbered({"new": texts}),
        )
        return self.prepare_new(unlabelled, names)


@register
class Classification(WholeTextTask):
    """The task `classification`."""

    name = "classification"
    keys = (*WholeTextTask.keys, *LABEL_KEYS, "class_weights")
    defaults = WholeTextTask.defaults | {"outputs": 2}

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        source = self.examples(config, classes=names.get("classes"))
        return dataclasses.replace(source, strata=source.items.labels)
