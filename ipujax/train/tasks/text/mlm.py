"""Masked language modelling: an encoder learns to fill in hidden tokens."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Tokenizer
from ipujax.data.text.rows import Batch, Ragged, lay_out
from ipujax.data.text.sequences import document_sequences, masked_count
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.models import load_head
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Dataset, Fitted, Names, Outputs, Source
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, batch_arrays
from ipujax.train.tasks.text.base import (
    TextData,
    cut_notes,
    fresh_head_note,
    max_length,
    numbered,
    pretrained_tokenizer,
    text_sizes,
    with_length,
)
from ipujax.train.tasks.text.documents import DocumentTask, SequenceData
from ipujax.train.tasks.text.inputs import new_texts, with_prediction_batch

_USUAL_LENGTH = 64


@register
class MaskedLM(DocumentTask):
    """The task `mlm`."""

    name = "mlm"
    keys = (*DocumentTask.keys, "mask_rate")
    epochs = 5

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        length = config.need("sequence_length")
        masked = masked_count(length, config.mask_rate)
        batch = {"tokens": ints(length), "segments": ints(length)}
        batch |= {"masked_positions": ints(masked), "labels": ints(masked), "weights": floats(masked)}
        return batch | {"positions": ints(length)} if config.packing else batch

    def head_notes(self, source: Source) -> list[str]:
        head = load_head(source.config.need("pretrained"))
        return [] if head.task == self.name else [fresh_head_note(head.description)]

    def sequences(
        self, config: RunConfig, tokenizer: Tokenizer, documents: Iterable[str]
    ) -> Iterator[np.ndarray]:
        return document_sequences(tokenizer, documents, config.need("sequence_length"))

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        config, tokenizer = source.config, fitted.tokenizer
        config = self.resolve(config.with_defaults(sequence_length=min(_USUAL_LENGTH, max_length(config))))
        sequences, places = self.encoded(config, source, splits, tokenizer)
        for name, items in places.items():
            has_word = any(not np.isin(sequences[item], tokenizer.special_ids).all() for item in items)
            if name in source.splits and not has_word:
                raise ValueError(f"{config.data}: the {name} text has no word in the vocabulary")
        return Documents(config=config, splits=places, tokenizer=tokenizer, sequences=sequences)

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        tokenizer = pretrained_tokenizer(config)
        texts = new_texts(config, source, takes_pairs=False)
        config = with_length(config, text_sizes(tokenizer, texts).max())
        config = with_prediction_batch(config, len(texts))
        table, shortened = data.encode_texts(tokenizer, texts, config.need("sequence_length"))
        is_mask = table["tokens"] == tokenizer.mask_id
        for text, has_mask in zip(map(str, texts), is_mask.any(1)):
            if not has_mask and (text.strip() or not is_mask.any()):
                mask = tokenizer.vocab[tokenizer.mask_id]
                raise ValueError(
                    f"{text[:60]!r} has no {mask} to fill in its first {is_mask.shape[1]} tokens"
                )
        places = np.argsort(~is_mask, axis=1, kind="stable")[:, : is_mask.sum(1).max()].astype(np.int32)
        weights = np.take_along_axis(is_mask, places, 1).astype(np.float32)
        return Blanks(
            config=config,
            splits=numbered({"new": texts}),
            names=names,
            notes=cut_notes(config, shortened, len(texts), "texts"),
            tokenizer=tokenizer,
            texts=texts,
            table=table | {"masked_positions": places, "labels": np.zeros_like(places), "weights": weights},
        )


@dataclasses.dataclass(kw_only=True, eq=False)
class Documents(SequenceData):
    """Sequences of tokens, which each epoch masks afresh."""

    def laid_out(self, members: Ragged, rng: np.random.Generator) -> Batch:
        chosen = [self.sequences[item] for item in members.values]
        rows = lay_out({"tokens": chosen}, members.places(), self.config.need("sequence_length"))
        if not self.config.packing:
            del rows["positions"]
        return data.mask_tokens(rows, self.tokenizer, rng, self.config.mask_rate)


@dataclasses.dataclass(kw_only=True, eq=False)
class Blanks(TextData, Answerable):
    """New texts with masks to fill in, one to a row."""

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
