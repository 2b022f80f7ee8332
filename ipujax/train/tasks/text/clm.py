"""Causal language modelling: a decoder learns to predict each next token."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Tokenizer
from ipujax.data.tokenizers.unigram import build_unigram
from ipujax.models import load_end_ids
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Dataset, Fitted, Names, Outputs, Source
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import batch_arrays
from ipujax.train.tasks.text.base import TextData, joined, max_length, numbered
from ipujax.train.tasks.text.documents import DocumentTask


@register
class CausalLM(DocumentTask):
    """The task `clm`."""

    name = "clm"
    batch_size = 8
    generates = True

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        length = config.need("sequence_length")
        return {name: ints(length) for name in ("tokens", "positions", "labels")} | {
            "weights": floats(length)
        }

    def head_notes(self, source: Source) -> list[str]:
        return []

    def documents(self, config: RunConfig, names: Names) -> dict[str, list[str]]:
        """Keep an indented block in one document, unless the run's items are `paragraphs`."""
        return data.read_documents(
            config.need("data"),
            config.text_column,
            whole_blocks=not names.get("paragraphs"),
            encoding=config.encoding,
        )

    def build_tokenizer(self, texts: Iterable[Any], size: int) -> Tokenizer:
        return build_unigram(list(texts), size)

    def sequences(self, config: RunConfig, tokenizer: Tokenizer, documents: list[str]) -> list[np.ndarray]:
        """Begin each document as a prompt begins, and end it with the token at which generation stops."""
        end_ids = load_end_ids(config.pretrained) if config.pretrained else (tokenizer.sep_id,)
        ending = [token for token in end_ids if 0 <= token < config.need("vocab_size")][:1]
        length = config.need("sequence_length")
        ended = (
            ids if len(ids) and ids[-1] in ending else np.array([*ids, *ending], np.int32)
            for ids in tokenizer.encode_prompts(documents)
        )
        return [ids[at : at + length + 1] for ids in ended for at in range(0, len(ids) - 1, length)]

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        config, tokenizer = self.resolve(source.config), fitted.tokenizer
        passages = {}
        for name, items in splits.items():
            passages[name] = self.sequences(config, tokenizer, self.texts_of(source, items))
            if not passages[name]:
                raise ValueError(f"{config.data}: the {name} text has no token that follows another")
        return Passages(
            config=config, splits=numbered(passages), tokenizer=tokenizer, passages=joined(passages)
        )


@dataclasses.dataclass(kw_only=True, eq=False)
class Passages(TextData):
    """Sequences of tokens. Each has one more than it takes in a row, since its last is only a label."""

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

    def token_ids(self) -> dict[str, int]:
        if self.config.pretrained:
            return {}
        return super().token_ids() | {"bos": self.tokenizer.opening[0], "eos": self.tokenizer.sep_id}

    def save_tokenizer(self, folder: Path) -> None:
        self.tokenizer.for_prompts().save(folder, max_length(self.config))
