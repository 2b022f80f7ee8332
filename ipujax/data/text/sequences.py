"""Texts to an encoder's sequences, with their special tokens, and masking for a masked language model."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ipujax.data.text.rows import Batch, Sequences, one_to_a_row
from ipujax.data.tokenizers.tokenizer import Text, TokenFrame, Tokenizer, halves


def room_for_text(frame: TokenFrame, length: int) -> int:
    """Return how many tokens a row has left beside its special ones."""
    least = frame.size + frame.texts
    if length < least:
        raise ValueError(f"length must be at least {least}, for the special tokens and text, not {length}")
    return length - frame.size


def text_sequences(tokenizer: Tokenizer, texts: Sequence[Text], length: int) -> tuple[Sequences, int]:
    """Return the `tokens` of each text or pair, and how many lost their end to fit `length`.

    There are also `types` if there are pairs. A pair's longer half is cut first.
    """
    sequences: dict[str, list[np.ndarray]] = {"tokens": []}
    if not all(isinstance(text, str) for text in texts):
        sequences["types"] = []
    encoded = iter(tokenizer.encode(half for text in texts for half in halves(text)))
    shortened = 0
    for text in texts:
        parts = [next(encoded) for _ in halves(text)]
        frame = tokenizer.frame(len(parts))
        room = room_for_text(frame, length)
        if sum(map(len, parts)) > room:
            shortened += 1
        for column, values in zip(sequences.values(), frame.around(*_cut(parts, room))):
            column.append(values)
    return sequences, shortened


def encode_texts(tokenizer: Tokenizer, texts: Sequence[Text], length: int) -> tuple[Batch, int]:
    """Return a batch with one text or pair in each row, and how many lost their end to fit `length`.

    The batch has `tokens` and `segments`, and `types` if there are pairs. A pair's longer half is cut first.
    """
    sequences, shortened = text_sequences(tokenizer, texts, length)
    return one_to_a_row(sequences, length, tokenizer.pad_id), shortened


def _cut(parts: list[np.ndarray], room: int) -> list[np.ndarray]:
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    if len(first) > len(second):
        return _cut([second, first], room)[::-1]
    first = first[: room // 2]
    return [first, second[: room - len(first)]]


def split_documents(tokenizer: Tokenizer, documents: Sequence[str], length: int) -> list[np.ndarray]:
    """Return sequences `[CLS] ... [SEP]` of at most `length` ids. A long document becomes several."""
    return list(document_sequences(tokenizer, documents, length))


def document_sequences(tokenizer: Tokenizer, documents: Iterable[str], length: int) -> Iterator[np.ndarray]:
    """Yield what `split_documents` returns, with only a batch of the documents in memory."""
    frame = tokenizer.frame()
    room = room_for_text(frame, length)
    before, after = (np.array(ids, np.int32) for ids in frame.specials)
    for ids in tokenizer.encode_lazily(documents):
        for at in range(0, len(ids), room):
            yield np.concatenate([before, ids[at : at + room], after])


def masked_count(length: int, rate: float) -> int:
    """Return the most tokens that `mask_tokens` chooses in a row."""
    return max(round(rate * length), 1)


def mask_tokens(batch: Batch, tokenizer: Tokenizer, rng: np.random.Generator, rate: float = 0.15) -> Batch:
    """Choose `rate` of each row's tokens: 80% of them become [MASK], 10% random, and 10% stay.

    The result has three more arrays `[rows, round(rate * length)]`: `masked_positions`, `labels` (the
    tokens that were there) and float32 `weights`, which are 0 in the slots that a row does not use.
    """
    if not 0 < rate <= 1:
        raise ValueError(f"rate must be above 0 and at most 1, not {rate}")
    tokens = batch["tokens"].copy()
    slots = masked_count(tokens.shape[1], rate)
    maskable = (batch.get("segments", 1) > 0) & ~np.isin(tokens, tokenizer.special_ids)
    available = maskable.sum(1, keepdims=True)
    used = np.arange(slots) < np.minimum(np.maximum(np.round(rate * available), 1), available)
    order = np.argsort(np.where(maskable, rng.random(tokens.shape), 2), axis=1)
    positions = order[:, :slots].astype(np.int32)
    labels = np.take_along_axis(tokens, positions, 1)

    ordinary = np.delete(np.arange(len(tokenizer), dtype=np.int32), tokenizer.special_ids)
    draw = rng.random(labels.shape)
    shown = np.where(
        draw < 0.8, tokenizer.mask_id, np.where(draw < 0.9, rng.choice(ordinary, labels.shape), labels)
    )
    np.put_along_axis(tokens, positions, np.where(used, shown, labels), 1)
    masked = {
        "masked_positions": np.where(used, positions, 0),
        "labels": np.where(used, labels, 0),
        "weights": used.astype(np.float32),
    }
    return batch | {"tokens": tokens} | masked
