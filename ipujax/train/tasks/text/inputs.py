"""From new, unlabelled input to the rows that an encoder predicts on: a run's, or a published one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Question, Sentence, Tokenizer
from ipujax.data.text.words import split_words
from ipujax.models import load_bert_config, load_head
from ipujax.train.config import RunConfig
from ipujax.train.defaults import resolve
from ipujax.train.tasks.datasets import Answerable
from ipujax.train.tasks.text import sets as text_sets

Source = Path | Sequence[Any]

_MOST_BATCH_TOKENS = 1024  # by default, so that a base model's activations fit beside its weights


def published(name: str) -> tuple[RunConfig, dict[str, Any]]:
    """A Hugging Face model as a run's export would describe it, with the rows' shape left to the input."""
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


def read_new(config: RunConfig, names: dict[str, Any], source: Source) -> Answerable:
    """`source` is a file or folder, or a list of texts, of pairs, or of the words of sentences."""
    readers = {"span": _questions, "tagging": _sentences, "mlm": _blanks}
    return readers.get(config.need("task"), _texts)(
        config, text_sets.pretrained_tokenizer(config), names, source
    )


def _shaped(config: RunConfig, sizes: Sequence[int]) -> RunConfig:
    """With rows and a batch that suit inputs of so many tokens, unless a run or the user chose them."""
    if config.sequence_length is None:
        config = text_sets.with_length(config, max(sizes))
    if config.batch_size is None and config.micro_batch_size is None:
        pieces = (config.micro_batches or 1) * config.replicas
        most_rows = max(_MOST_BATCH_TOKENS // config.need("sequence_length"), 1)
        config = config.replace(micro_batch_size=min(-(-len(sizes) // pieces), most_rows))
        config = config.with_defaults(micro_batches=1)
    return resolve(config)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(half, str) for half in item)


def _texts(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> text_sets.Texts:
    takes_pairs = False if config.task == "mlm" else config.pairs
    if isinstance(source, Path):
        columns = config.text_column, config.label_column
        parts = data.read_examples(
            source, *columns, labelled=False, pair_column=config.pair_column, pairs=takes_pairs
        )
        source = [text for part in parts.values() for text in part.texts]
    for item in source:
        if takes_pairs and not _is_pair(item):
            raise ValueError("this model was trained on pairs, and each text needs its second half (--pair)")
        if not isinstance(item, str) and (takes_pairs is False or not _is_pair(item)):
            raise ValueError(f"this model's task is {config.task}, which takes texts with no context or pair")
    texts = [item if isinstance(item, str) else (item[0], item[1]) for item in source]
    config = _shaped(config, text_sets.text_sizes(tokenizer, texts))
    return text_sets.texts(config, tokenizer, {"new": texts}, np.zeros(len(texts), np.int32), names)


def _blanks(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    dataset = _texts(config, tokenizer, names, source)
    blank = dataset.table["tokens"] == tokenizer.mask_id
    if not blank.any(1).all():
        text, mask = dataset.texts[int(blank.any(1).argmin())], tokenizer.vocab[tokenizer.mask_id]
        raise ValueError(f"{text[:60]!r} has no {mask} to fill in its first {blank.shape[1]} tokens")
    places = np.argsort(~blank, axis=1, kind="stable")[:, : blank.sum(1).max()].astype(np.int32)
    weights = np.take_along_axis(blank, places, 1).astype(np.float32)
    dataset.table |= {"masked_positions": places, "labels": np.zeros_like(places), "weights": weights}
    return dataset


def _sentences(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    if isinstance(source, Path):
        sentences = text_sets.joined(data.read_sentences(source, config.text_column, labelled=False))
    else:
        sentences = [Sentence(tuple(split_words(item) if isinstance(item, str) else item)) for item in source]
    for number, sentence in enumerate(sentences, 1):
        if not sentence.words:
            raise ValueError(f"text {number} has no words to tag")
    config = _shaped(config, text_sets.sentence_sizes(tokenizer, sentences))
    return text_sets.sentences(config, tokenizer, {"new": sentences}, names)


def _questions(config: RunConfig, tokenizer: Tokenizer, names: dict[str, Any], source: Source) -> Answerable:
    if isinstance(source, Path):
        questions = text_sets.joined(data.read_questions(source, labelled=False))
    elif not all(map(_is_pair, source)):
        raise ValueError("this model answers questions, and each needs a context")
    else:
        questions = [Question(str(i), *pair) for i, pair in enumerate(source)]
    whole = text_sets.text_sizes(tokenizer, [(q.question, q.context) for q in questions])
    asked = text_sets.text_sizes(tokenizer, [q.question for q in questions])
    sizes = [max(size, 2 * question) for size, question in zip(whole, asked)]  # a question keeps half a row
    return text_sets.questions(_shaped(config, sizes), tokenizer, {"new": questions}, names)
