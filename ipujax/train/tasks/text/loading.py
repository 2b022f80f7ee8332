"""From a configuration's files to the data that an encoder or a decoder is trained on."""

from collections.abc import Iterable, Sequence

import numpy as np

from ipujax import data
from ipujax.data import Tokenizer, WordPiece
from ipujax.data.tables.labels import sorted_classes
from ipujax.data.text.entities import has_entities
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.data.tokenizers.unigram import build_unigram
from ipujax.models import family_of, load_end_ids, load_head
from ipujax.train.config import RunConfig
from ipujax.train.defaults import resolve
from ipujax.train.tasks.datasets import Dataset, with_facts
from ipujax.train.tasks.text import sets as text_sets
from ipujax.train.tasks.text.packing import texts_for_training

_BUILT_VOCAB_SIZE = 4096
_MLM_LENGTH = 64
_LEAST_SPAN_LENGTH = 128
_LISTED_CLASSES = 6


def read(config: RunConfig) -> Dataset:
    """Read the configured data, or the Python language reference."""
    text_sets.max_length(config)  # a model that cannot be used is refused before any data is read
    if family_of(config).task_of(config) == "clm":
        return _passages(config)
    if config.data is None and config.task not in (None, "mlm"):
        raise ValueError(f"task {config.task} needs data: the built-in text has no labels")
    if config.task is None:
        columns = config.text_column, config.label_column, config.pair_column
        config = config.replace(
            task=data.text_task(config.data, *columns, encoding=config.encoding) if config.data else "mlm"
        )
    readers = {"mlm": _documents, "span": _questions, "tagging": _sentences}
    dataset = readers.get(config.need("task"), _examples)(config)
    if config.pretrained is not None:
        dataset.notes += _head_notes(config, dataset.names.get("classes", ()))
    return dataset


def _tokenizer(config: RunConfig, texts: Iterable[Text]) -> tuple[RunConfig, Tokenizer]:
    if config.pretrained is not None:
        return config, text_sets.pretrained_tokenizer(config)
    config = config.with_defaults(vocab_size=_BUILT_VOCAB_SIZE)
    vocab = WordPiece.build(texts, config.need("vocab_size")).vocab
    unused = (f"[unused{i}]" for i in range(config.need("vocab_size") - len(vocab)))
    return config, WordPiece([*vocab, *unused], lowercase=False)


def _unlabelled(config: RunConfig, whole_blocks: bool = False) -> dict[str, list[str]]:
    if config.data is None:
        return {"train": data.python_documents()}
    return data.read_documents(
        config.data, config.text_column, whole_blocks=whole_blocks, encoding=config.encoding
    )


def _passages(config: RunConfig) -> Dataset:
    """Read a decoder's text. A document begins as a prompt does, and ends where generation stops."""
    splits = _unlabelled(config, whole_blocks=True)
    if config.pretrained is None:
        config = config.with_defaults(vocab_size=_BUILT_VOCAB_SIZE)
        tokenizer = build_unigram(splits["train"], config.need("vocab_size"))
    else:
        tokenizer = text_sets.pretrained_tokenizer(config)
    config = resolve(config)
    end_ids = load_end_ids(config.pretrained) if config.pretrained else (tokenizer.sep_id,)
    ending = [token for token in end_ids if 0 <= token < config.need("vocab_size")][:1]
    length = config.need("sequence_length")
    passages = {}
    for name, texts in splits.items():
        documents = (
            ids if len(ids) and ids[-1] in ending else np.array([*ids, *ending], np.int32)
            for ids in tokenizer.encode_prompts(texts)
        )
        passages[name] = [
            ids[at : at + length + 1] for ids in documents for at in range(0, len(ids) - 1, length)
        ]
        if not passages[name]:
            raise ValueError(f"{config.data}: the {name} text has no token that follows another")
    return text_sets.Passages(
        config=config,
        splits=text_sets.numbered(passages),
        tokenizer=tokenizer,
        passages=text_sets.joined(passages),
    )


def _documents(config: RunConfig) -> Dataset:
    splits = _unlabelled(config)
    config, tokenizer = _tokenizer(config, splits["train"])
    config = resolve(config.with_defaults(sequence_length=min(_MLM_LENGTH, text_sets.max_length(config))))
    length = config.need("sequence_length")
    sequences = {name: data.split_documents(tokenizer, texts, length) for name, texts in splits.items()}
    for name, part in sequences.items():
        if all(np.isin(ids, tokenizer.special_ids).all() for ids in part):
            raise ValueError(f"{config.data}: the {name} text has no word in the vocabulary")
    return text_sets.Documents(
        config=config,
        splits=text_sets.numbered(sequences),
        tokenizer=tokenizer,
        sequences=text_sets.joined(sequences),
    )


def _for_training(config: RunConfig, sizes: np.ndarray) -> RunConfig:
    config = resolve(config)
    if not config.packing or config.pack_texts:
        return config
    length, batch_size = config.need("sequence_length"), config.need("batch_size")
    return config.replace(pack_texts=texts_for_training(sizes, length, batch_size))


def _examples(config: RunConfig) -> Dataset:
    splits = data.read_examples(
        config.need("data"),
        config.text_column,
        config.label_column,
        pair_column=config.pair_column,
        pairs=config.pairs,
        regression=config.task == "regression",
        encoding=config.encoding,
    )
    train = splits["train"]
    config = with_facts(config, outputs=len(train.classes), pairs=not isinstance(train.texts[0], str))
    config, tokenizer = _tokenizer(config, train.texts)
    labels = np.concatenate([part.labels for part in splits.values() if part.labels is not None])
    names: dict = {"classes": list(train.classes)}
    if config.task == "regression":
        targets = labels[: len(train)].astype(np.float64)
        names |= {"mean": float(targets.mean()), "scale": float(targets.std()) or 1.0}
    texts = {name: part.texts for name, part in splits.items()}
    return text_sets.texts(config, tokenizer, texts, labels, names, _for_training)


def _sentences(config: RunConfig) -> Dataset:
    splits = data.read_sentences(
        config.need("data"), config.text_column, config.label_column, encoding=config.encoding
    )
    train = splits["train"]
    classes = sorted_classes(tag for sentence in text_sets.joined(splits) for tag in sentence.tags)
    trained = {tag for sentence in train for tag in sentence.tags}
    if len(trained) < 2:
        raise data.DataError(config.need("data"), f"every word has the tag {train[0].tags[0]!r}")
    config = with_facts(config, outputs=len(classes))
    config, tokenizer = _tokenizer(config, (" ".join(sentence.words) for sentence in train))
    dataset = text_sets.sentences(config, tokenizer, splits, {"classes": list(classes)}, _for_training)
    if unseen := [tag for tag in classes if tag not in trained]:
        dataset.notes.append(f"These tags are scored, but no training word has them: {_listed(unseen)}.")
    if not has_entities(classes):
        dataset.notes.append("The tags are not named as O, B-TYPE and I-TYPE, so no entities are scored.")
    return dataset


def _questions(config: RunConfig) -> Dataset:
    splits = data.read_questions(config.need("data"), encoding=config.encoding)
    train = splits["train"]
    config, tokenizer = _tokenizer(config, {text for q in train for text in (q.question, q.context)})
    names = {"unanswerable": any(not question.answers for question in train)}
    every = text_sets.joined(splits)
    asked = text_sets.text_sizes(tokenizer, [question.question for question in every])
    answers = text_sets.text_sizes(tokenizer, [q.answers[0][1] if q.answers else "" for q in every])
    # A question may take half a row. Windows overlap by half, so one holds an answer of half its length.
    needed = np.maximum(2 * asked, asked + 2 * answers).max()
    config = text_sets.with_length(config, max(needed, _LEAST_SPAN_LENGTH))
    return text_sets.questions(resolve(config), tokenizer, splits, names)


def _head_notes(config: RunConfig, classes: Sequence[str]) -> list[str]:
    """Say what becomes of the pretrained head, unless it is kept whole or was only for pretraining."""
    head = load_head(config.need("pretrained"))
    if head.task != config.task:
        is_expected = config.task != "mlm" and head.task in ("mlm", None) and not head.classes
        return (
            []
            if is_expected
            else [f"The pretrained model is a {head.description}, so the head starts afresh."]
        )
    outputs = head.outputs_for(classes)
    fresh = [name for name, output in zip(classes, outputs) if output is None]
    dropped = [name for output, name in enumerate(head.classes) if output not in outputs]
    if fresh and len(fresh) == len(classes):
        return [
            f"The pretrained head's classes ({_listed(head.classes)}) are not the data's "
            f"({_listed(classes)}), so it starts afresh. To keep it, give the labels its names."
        ]
    notes = []
    if fresh:
        notes.append(f"These classes are new to the pretrained head, and start afresh: {_listed(fresh)}.")
    if dropped:
        notes.append(f"The pretrained head loses the classes that the data lacks: {_listed(dropped)}.")
    return notes


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _LISTED_CLASSES
    return ", ".join(map(repr, names[:_LISTED_CLASSES])) + (f" and {more} more" if more > 0 else "")
