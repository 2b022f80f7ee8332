"""From new, unlabelled input to the rows that an encoder predicts on: a run's, or a published one."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Question, Sentence, Tokenizer
from ipujax.data.text.rows import pack_in_order
from ipujax.data.text.words import split_words
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.models import load_bert_config, load_head
from ipujax.train.config import RunConfig
from ipujax.train.defaults import resolve
from ipujax.train.tasks.datasets import Answerable
from ipujax.train.tasks.text import sets as text_sets
from ipujax.train.tasks.text.packing import texts_for_prediction

Source = Path | Sequence[Any]

_MOST_BATCH_TOKENS = 1024  # by default, so that a base model's activations fit beside its weights


def published(name: str) -> tuple[RunConfig, dict[str, Any]]:
    """Describe a Hugging Face model as a run's export would, with the shape of its rows left to the input."""
    load_bert_config(name)  # first, to say which families work
    head = load_head(name)
    if head.task is None:
        raise data.DataError(
            name,
            f"is a {head.description}, and predict needs a head for masked LM, for one class or score of a "
            "text, for tagging or for question answering; `ipujax train` can give it one",
        )
    config = RunConfig(pretrained=name, offload="auto").replace(
        task=head.task, outputs=len(head.classes) or None
    )
    return config, {"classes": list(head.classes), "unanswerable": False, "mean": 0.0, "scale": 1.0}


def trained(config: RunConfig, names: dict[str, Any]) -> tuple[RunConfig, dict[str, Any]]:
    """Describe a run's model with the shape of its rows left to the input, so that no new text is cut."""
    unshaped = config.replace(sequence_length=None, pack_texts=None, batch_size=None, packing=True)
    return unshaped, names | {"window": config.sequence_length}


def read_new(config: RunConfig, names: dict[str, Any], source: Source) -> Answerable:
    """Read a file or folder, or a list of texts, of pairs, or of the words of sentences."""
    readers = {"span": _questions, "tagging": _sentences, "mlm": _blanks}
    read = readers.get(config.need("task"), _examples)
    return read(config, text_sets.pretrained_tokenizer(config), names, source)


def _with_batch(config: RunConfig, rows: int, texts_per_row: int = 1) -> RunConfig:
    """Resolve the configuration with a batch that suits so many rows, unless the user chose one."""
    if config.batch_size is None and config.micro_batch_size is None:
        config = config.with_defaults(micro_batches=1)
        most_rows = max(_MOST_BATCH_TOKENS // config.need("sequence_length"), 1)
        rows = min(math.ceil(rows / (config.need("micro_batches") * config.replicas)), most_rows)
        config = config.replace(micro_batch_size=rows * texts_per_row)
    return resolve(config)


def _for_prediction(config: RunConfig, sizes: np.ndarray) -> RunConfig:
    length = config.need("sequence_length")
    count = (config.pack_texts or texts_for_prediction(sizes, length)) if config.packing else 1
    rows = len(pack_in_order(sizes, length, count))
    return _with_batch(config.replace(pack_texts=count), rows, count)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(half, str) for half in item)


def _texts(config: RunConfig, source: Source, takes_pairs: bool | None) -> list[Text]:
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
        if takes_pairs and not _is_pair(item):
            raise ValueError("this model was trained on pairs, and each text needs its second half (--pair)")
        if not isinstance(item, str) and (takes_pairs is False or not _is_pair(item)):
            raise ValueError(f"this model's task is {config.task}, which takes texts with no context or pair")
    return [item if isinstance(item, str) else (item[0], item[1]) for item in source]


def _examples(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    texts = _texts(config, source, config.pairs)
    config = config.replace(pairs=not all(isinstance(text, str) for text in texts))
    return text_sets.texts(
        config, tokenizer, {"new": texts}, np.zeros(len(texts), np.int32), names, _for_prediction
    )


def _blanks(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    texts = _texts(config, source, takes_pairs=False)
    config = text_sets.with_length(config, text_sets.text_sizes(tokenizer, texts).max())
    config = _with_batch(config, len(texts))
    table, shortened = data.encode_texts(tokenizer, texts, config.need("sequence_length"))
    is_mask = table["tokens"] == tokenizer.mask_id
    for text, has_mask in zip(map(str, texts), is_mask.any(1)):
        if not has_mask and (text.strip() or not is_mask.any()):
            mask = tokenizer.vocab[tokenizer.mask_id]
            raise ValueError(f"{text[:60]!r} has no {mask} to fill in its first {is_mask.shape[1]} tokens")
    places = np.argsort(~is_mask, axis=1, kind="stable")[:, : is_mask.sum(1).max()].astype(np.int32)
    weights = np.take_along_axis(is_mask, places, 1).astype(np.float32)
    return text_sets.Blanks(
        config=config,
        splits=text_sets.numbered({"new": texts}),
        names=names,
        notes=text_sets.cut_notes(config, shortened, len(texts), "texts"),
        tokenizer=tokenizer,
        texts=texts,
        table=table | {"masked_positions": places, "labels": np.zeros_like(places), "weights": weights},
    )


def _sentences(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    if isinstance(source, Path):
        splits = data.read_sentences(source, config.text_column, labelled=False, encoding=config.encoding)
        sentences = text_sets.joined(splits)
    else:
        sentences = [Sentence(tuple(split_words(item) if isinstance(item, str) else item)) for item in source]
    if not any(sentence.words for sentence in sentences):
        raise ValueError("the texts have no words to tag")
    return text_sets.sentences(config, tokenizer, {"new": sentences}, names, _for_prediction)


def _questions(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    if isinstance(source, Path):
        questions = text_sets.joined(data.read_questions(source, labelled=False, encoding=config.encoding))
    elif not all(map(_is_pair, source)):
        raise ValueError("this model answers questions, and each needs a context")
    else:
        questions = [Question(str(i), *pair) for i, pair in enumerate(source)]
    whole = text_sets.text_sizes(tokenizer, [(q.question, q.context) for q in questions])
    asked = text_sets.text_sizes(tokenizer, [q.question for q in questions])
    # Windows lose no text, so a run keeps those that it learnt from, unless a question needs more than half.
    window = max(names.get("window") or whole.max(), 2 * asked.max())
    config = text_sets.with_length(config, min(whole.max(), window))
    rows = np.ceil(whole / config.need("sequence_length")).sum()
    return text_sets.questions(_with_batch(config, int(rows)), tokenizer, {"new": questions}, names)
