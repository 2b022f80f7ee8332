"""New, unlabelled input for an encoder: a run's, or a published one."""

import math
from pathlib import Path
from typing import Any

from ipujax import data
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.models import load_head
from ipujax.models.text.sentences import is_sentence_model
from ipujax.train.config import RunConfig
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.task import NewInput

_MOST_BATCH_TOKENS = 1024  # by default, so that a base model's activations fit beside its weights


def published(name: str) -> tuple[RunConfig, dict[str, Any]]:
    """Describe a Hugging Face model as a run's export would, with the shape of its rows left to the input."""
    head = load_head(name)
    # An embedding's checkpoint may still name the head with which its encoder was pretrained.
    task = "embedding" if head.is_for_pretraining and is_sentence_model(name) else head.task
    if task is None:
        raise data.DataError(
            name,
            f"is a {head.description}, and predict needs a head for masked LM, for the classes or score of a "
            "text, for tagging or for question answering, or the modules of sentence-transformers; "
            "`ipujax train` can give it one",
        )
    config = RunConfig(pretrained=name, offload="auto", task=task, outputs=len(head.classes) or None)
    names = {"classes": list(head.classes), "unanswerable": False, "mean": 0.0, "scale": 1.0}
    return task_of(config).for_prediction(config, names)


def with_prediction_batch(config: RunConfig, rows: int, texts_per_row: int = 1) -> RunConfig:
    """Resolve the configuration with a batch that suits so many rows, unless the user chose one."""
    if config.batch_size is None and config.micro_batch_size is None:
        config = config.with_defaults(micro_batches=1)
        most_rows = max(_MOST_BATCH_TOKENS // config.need("sequence_length"), 1)
        rows = min(math.ceil(rows / (config.need("micro_batches") * config.replicas)), most_rows)
        config = config.replace(micro_batch_size=rows * texts_per_row)
    return task_of(config).resolve(config)


def is_pair(item: Any) -> bool:
    """Return whether an item of the input is two texts."""
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(half, str) for half in item)


def new_texts(config: RunConfig, source: NewInput, takes_pairs: bool | None) -> list[Text]:
    """Read a file or folder of texts, or check a list of them. If `takes_pairs` is None, both kinds do."""
    if isinstance(source, Path):
        parts = data.read_examples(
            source,
            config.text_column,
            config.label_column,
            labelled=False,
            pair_column=config.pair_column,
            pairs=takes_pairs,
            encoding=config.encoding,
        )
        source = [text for part in parts.values() for text in part.texts]
    for item in source:
        if takes_pairs and not is_pair(item):
            raise ValueError("this model was trained on pairs, and each text needs its second half (--pair)")
        if not isinstance(item, str) and (takes_pairs is False or not is_pair(item)):
            raise ValueError(f"this model's task is {config.task}, which takes texts with no context or pair")
    return [item if isinstance(item, str) else (item[0], item[1]) for item in source]
