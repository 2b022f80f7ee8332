"""Tagged sentences, the entities that tags such as B-PER and I-PER mark in them, and their score."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ENTITY_TAG = re.compile(r"O|[BIESLUM][-_].+|[BI]")


class Sentence(NamedTuple):
    """Words, with a tag for each. `tags` is empty if it has none."""

    words: tuple[str, ...]
    tags: tuple[str, ...] = ()


def has_entities(tags: Iterable[str]) -> bool:
    """Return whether most of the tags other than O are of a scheme such as B-PER and I-PER."""
    counts = collections.Counter(tags)
    del counts["O"]
    return 2 * sum(count for tag, count in counts.items() if ENTITY_TAG.fullmatch(tag)) > counts.total()


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each entity's type, first word, and the word after its last, from IOB1, IOB2, BIOES or BILOU.

    As in the CoNLL script, an I- that follows no tag of its type begins an entity.
    """
    found = set()
    start, kind = None, ""
    for at, tag in enumerate([*tags, "O"]):
        place = tag[0]
        if start is not None and (place in "OBSU" or tag[2:] != kind):
            found.add((kind, start, at))
            start = None
        if start is None and place != "O":
            start, kind = at, tag[2:]
        if start is not None and place in "ELSU":
            found.add((kind, start, at + 1))
            start = None
    return found


def entity_scores(sentences: Sequence[Sentence], tags: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return the `precision`, `recall` and `f1` of whole entities (Tjong Kim Sang and De Meulder, 2003)."""
    right = given = shared = 0
    for sentence, predicted in zip(sentences, tags, strict=True):
        if len(predicted) != len(sentence.tags):
            raise ValueError(f"a sentence has {len(sentence.tags)} tags, and {len(predicted)} were given")
        true_entities, given_entities = entities(sentence.tags), entities(predicted)
        right += len(true_entities)
        given += len(given_entities)
        shared += len(true_entities & given_entities)
    return {
        "precision": shared / max(given, 1),
        "recall": shared / max(right, 1),
        "f1": 2 * shared / max(given + right, 1),
    }
