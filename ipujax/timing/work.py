"""`Work`: what the busiest tile of an IPU does, counted without reference to any rate."""

import operator
from typing import Any, NamedTuple

import numpy as np

Count = Any  # a number, or a NumPy array with one entry for each candidate of a search


class Work(NamedTuple):
    """A slot is one instruction issued by one of a tile's workers, and takes one cycle of the tile."""

    float32_macs: Count = 0
    mixed_macs: Count = 0
    float16_macs: Count = 0
    float8_macs: Count = 0
    amp_blocks: Count = 0
    float32_blocks: Count = 0  # those of them
    load_slots: Count = 0  # of the matrix unit's weights
    products: Count = 0
    convolutions: Count = 0
    sparse_blocks: Count = 0
    sparse_slots: Count = 0
    launches: Count = 0
    vector_slots: Count = 0
    reduce_slots: Count = 0
    rearrangements: Count = 0
    rearranged_elements: Count = 0
    rearranged_bytes: Count = 0
    scan_slots: Count = 0
    indexed_slots: Count = 0
    gathers: Count = 0
    split_gathers: Count = 0
    scatters: Count = 0
    scattered_words: Count = 0
    stated_cycles: Count = 0  # of a user's own kernel

    exchange_bytes: Count = 0  # received
    sent_bytes: Count = 0  # a multicast is sent once
    exchanges: Count = 0  # each follows a sync

    # The rest are for a whole IPU.
    link_bytes: Count = 0
    collective_bytes: Count = 0
    link_hops: Count = 0
    gateway_bytes: Count = 0
    gateway_hops: Count = 0
    synced_machines: Count = 0
    host_calls: Count = 0
    host_bytes: Count = 0
    io_tile_bytes: Count = 0  # that I/O tiles move to or from the host, while the others compute
    host_server_bytes: Count = 0  # of all replicas together
    host_round_trips: Count = 0
    own_streaming_bytes: Count = 0  # that kernels read or write a slice at a time
    own_copied_bytes: Count = 0  # in whole tensors
    streaming_bytes: Count = 0  # of all the IPUs that use one machine's memory at the same time
    streaming_copies: Count = 0  # likewise

    def plus(self, other: "Work") -> "Work":
        return Work._make(map(operator.add, self, other))

    def times(self, factor: Count) -> "Work":
        # Most counts are zero, and a search should not make an array of each.
        return Work._make([0 if type(count) is int and not count else count * factor for count in self])

    def where(self, condition: Count, otherwise: "Work") -> "Work":
        """Return this work for the candidates that meet the condition, and the other for the rest."""
        if not np.ndim(condition):
            return self if condition else otherwise
        return Work._make([a if a is b else np.where(condition, a, b) for a, b in zip(self, otherwise)])


def ceil_div(a: Count, b: Count) -> Count:
    return -(-a // b)
