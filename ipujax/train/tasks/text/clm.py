"""Causal language modelling: a decoder learns to predict each next token."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data import Tokenizer
from ipujax.data.text.conversations import holds_conversations
from ipujax.data.text.rows import Batch, Ragged, lay_out
from ipujax.data.tokenizers.unigram import build_unigram
from ipujax.models import family_of, load_end_ids
from ipujax.reading import decoding
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Dataset, Fitted, Outputs, Source
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import batch_arrays
from ipujax.train.tasks.text.base import TextTask, max_length
from ipujax.train.tasks.text.documents import DocumentTask, SequenceData


class DecoderTask(TextTask):
    """A task whose labels are the tokens that come next."""

    keys = DocumentTask.keys
    batch_size = 8
    generates = True

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        length = config.need("sequence_length")
        tokens = ints(length)
        return {"tokens": tokens, "positions": tokens, "labels": tokens, "weights": floats(length)}

    def head_notes(self, source: Source) -> list[str]:
        return []

    def task_for_data(self, config: RunConfig) -> str:
        with decoding(config.encoding):
            is_chat = "chat" in family_of(config).tasks and holds_conversations(
                config.need("data"), config.text_column, config.label_column
            )
        return "chat" if is_chat else self.name

    def build_tokenizer(self, texts: Iterable[Any], size: int) -> Tokenizer:
        return build_unigram(texts, size)


def end_ids(config: RunConfig, tokenizer: Tokenizer) -> list[int]:
    """Return the tokens at which the model's generation stops."""
    ids = load_end_ids(config.pretrained) if config.pretrained else (tokenizer.sep_id,)
    return [token for token in ids if 0 <= token < family_of(config).vocab_size(config)]


@register
class CausalLM(DecoderTask, DocumentTask):
    """The task `clm`."""

    name = "clm"

    def sequences(
        self, config: RunConfig, tokenizer: Tokenizer, documents: Iterable[str]
    ) -> Iterator[np.ndarray]:
        """Begin each document as a prompt begins, and end it with the token at which generation stops."""
        ending, length = np.array(end_ids(config, tokenizer)[:1], np.int32), config.need("sequence_length")
        for ids in map(tokenizer.opened, tokenizer.encode_lazily(documents)):
            if ids[-1:].tolist() != ending.tolist():
                ids = np.concatenate([ids, ending])
            for at in range(0, len(ids) - 1, length):
                yield ids[at : at + length + 1]

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        config = self.resolve(source.config)
        sequences, places = self.encoded(config, source, splits, fitted.tokenizer)
        for name, items in places.items():
            if not len(items):
                raise ValueError(f"{config.data}: the {name} text has no token that follows another")
        return Passages(config=config, splits=places, tokenizer=fitted.tokenizer, sequences=sequences)


@dataclasses.dataclass(kw_only=True, eq=False)
class Passages(SequenceData):
    """Sequences of tokens. Each has one more than it takes in a row, since its last is only a label."""

    only_labels: int = 1

    def laid_out(self, members: Ragged, rng: np.random.Generator) -> Batch:
        chosen = [self.sequences[item].astype(np.int32) for item in members.values]
        shifted = {"tokens": [ids[:-1] for ids in chosen], "labels": [ids[1:] for ids in chosen]}
        rows = lay_out(shifted, members.places(), self.config.need("sequence_length"))
        rows["weights"] = (rows.pop("segments") > 0).astype(np.float32)
        return rows

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        metrics = super().metrics(items, rows, outputs)
        return metrics | {"perplexity": float(np.exp(metrics["loss"]))}

    def token_ids(self) -> dict[str, int]:
        if self.config.pretrained:
            return {}
        return super().token_ids() | {"bos": self.tokenizer.opening[0], "eos": self.tokenizer.sep_id}

    def save_tokenizer(self, folder: Path) -> None:
        self.tokenizer.for_prompts().save(folder, max_length(self.config))
