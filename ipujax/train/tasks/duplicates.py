"""Find the items that give each other away. Each function returns a group's number for each item.

To join two items wrongly costs little, since they only end up on one side of the holdout. To miss a
duplicate flatters a score. So these functions lean towards joining.
"""

import collections
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ipujax.data import Conversation, Graphs
from ipujax.data.graphs.neighbourhoods import mixed

# White space, accents, invisible characters, and the punctuation of a sentence. Most are ASCII, and to delete
# those as bytes is many times faster.
_IGNORED_ASCII = b""".,;:!?'" \t\n\v\f\r\x1c\x1d\x1e\x1f"""
_IGNORED = re.compile(
    r"[\x85\u1680\u2028\u2029\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff\u2018-\u201f。、]"
)
_LEAST_TELLING_CHARS = 80  # A shorter turn, such as "Yes", may recur by chance.
_LEAST_STOCK_USES = 20
_LARGEST_SHARE = 0.1  # of the items, in a typical item's group
_HOPS = 6
_DISTANCE_DECIMALS = 3


def same_texts(texts: Iterable[str]) -> np.ndarray:
    """Group texts that differ only in case, spacing, accents, character width or punctuation."""
    return np.unique(np.fromiter(map(_text_hash, texts), "V8").view(np.int64), return_inverse=True)[1]


def _text_hash(text: str) -> bytes:
    plain = (
        text.lower() if text.isascii() else _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    )
    return hashlib.sha256(plain.encode(errors="surrogatepass").translate(None, _IGNORED_ASCII)).digest()[:8]


def same_conversations(conversations: Sequence[Conversation], *, by_parts: bool) -> np.ndarray:
    """Group conversations whose questions are the same, or are the first questions of another.

    With `by_parts`, those are grouped too that share their first question, a question with its answer, or a
    long turn. What a tenth of them share, such as a greeting, does not count.
    """
    beginnings, parts = zip(*map(_conversation_hashes, conversations))
    parts_by_whole = {hashes[-1]: own for hashes, own in zip(beginnings, parts)}
    uses = collections.Counter(part for own in parts_by_whole.values() for part in own)
    most_uses = max(_LARGEST_SHARE * len(parts_by_whole), _LEAST_STOCK_USES)
    keys = [
        [*filter(parts_by_whole.__contains__, hashes), *(x for x in own if by_parts and uses[x] <= most_uses)]
        for hashes, own in zip(beginnings, parts)
    ]
    pairs = np.array([(own[0], key) for own in keys for key in own], "V8").view(np.int64)
    return _sharing(pairs)[np.cumsum([len(own) for own in keys]) - 1]


def _conversation_hashes(conversation: Conversation) -> tuple[list[bytes], set[bytes]]:
    """Hash all that was asked before each answer, and each part that could give an answer away."""
    beginnings, parts, asked, question = [], set(), b"", ""
    for at, message in enumerate(conversation.messages):
        role, text = message["role"], message["content"]
        if role != "assistant":
            asked = _text_hash(asked.hex() + text)
        if role == "user" and not question:
            parts.add(_text_hash(text))
        if role != "system" and len(text) >= _LEAST_TELLING_CHARS:
            parts.add(_text_hash(text))
        question = text if role == "user" else question
        if at in conversation.answers:
            beginnings.append(asked or _text_hash(text))
            parts.add(_text_hash(question + text))
    return beginnings, parts


def same_pairs(pairs: Sequence[Sequence[str]], *, by_halves: bool) -> np.ndarray:
    """Group pairs of the same two texts, in either order.

    With `by_halves`, pairs that share one text are grouped too, as the hypotheses on one premise are. Where
    a side has only a few texts, such as topics, that would join nearly all. Then only the other side counts.
    """
    halves = same_texts(half for pair in pairs for half in pair).reshape(-1, 2)
    whole = halves.min(1) * halves.size + halves.max(1)
    if not by_halves:
        return whole
    varied = max(halves.T, key=lambda side: len(np.unique(side)))
    for shared in halves, varied[:, None]:
        groups = _sharing(np.column_stack([shared, -1 - whole]))
        if np.median(np.bincount(groups)[groups]) <= _LARGEST_SHARE * len(groups):
            return groups
    return whole


def _sharing(keys: np.ndarray) -> np.ndarray:
    """Group the rows that have a key in common, directly or through other rows."""
    from scipy.sparse.csgraph import connected_components  # slow to import

    distinct, numbers = np.unique(keys, return_inverse=True)
    numbers = numbers.reshape(keys.shape)
    firsts = np.repeat(numbers[:, 0], keys.shape[1])
    joins = sparse.coo_array((np.ones(keys.size, bool), (firsts, numbers.ravel())), (len(distinct),) * 2)
    return connected_components(joins, directed=False)[1][numbers[:, 0]]


def same_graphs(graphs: Graphs) -> np.ndarray:
    """Group graphs that are equal but for the order of their nodes and edges, and a shift or rotation."""
    return _sums(_colours(graphs), graphs.node_graph, len(graphs))


def same_nodes(graphs: Graphs) -> np.ndarray | None:
    """Group the nodes that correspond in the copies of a repeated graph. Return None if no graph repeats."""
    if len(graphs) == 1:
        return None
    colours = _colours(graphs)
    wholes = _sums(colours, graphs.node_graph, len(graphs))
    _, copies, counts = np.unique(wholes, return_inverse=True, return_counts=True)
    is_repeated = (counts[copies] > 1)[graphs.node_graph]
    own = np.arange(len(colours), dtype=np.uint64)
    return np.where(is_repeated, mixed(colours, wholes[graphs.node_graph]), own)


def _colours(graphs: Graphs) -> np.ndarray:
    """Hash each node with its surroundings, by Weisfeiler and Leman's colour refinement."""
    colours = _row_hashes(graphs.nodes)
    if graphs.positions is not None:
        centres = _sums(graphs.positions.astype(np.float64), graphs.node_graph, len(graphs))
        offsets = graphs.positions - (centres / graphs.node_counts[:, None])[graphs.node_graph]
        distances = np.linalg.norm(offsets, axis=1, keepdims=True).round(_DISTANCE_DECIMALS)
        colours = mixed(colours, _row_hashes(distances))
    edges = 0 if graphs.edges is None else _row_hashes(graphs.edges)
    if graphs.weights is not None:
        edges = mixed(_row_hashes(graphs.weights[:, None]), edges)
    for _ in range(_HOPS):
        messages = mixed(colours[graphs.senders], edges)
        colours = mixed(colours, _sums(messages, graphs.receivers, len(colours)))
    return colours


def _row_hashes(values: Any) -> np.ndarray:
    entries = sparse.coo_array(values)
    bits = entries.data.astype(np.float32).view(np.uint32)
    return _sums(mixed(bits, entries.col), entries.row, values.shape[0])


def _sums(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, owners, values)
    return sums
