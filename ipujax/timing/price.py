"""Work and a system to seconds.

The formulas use only arithmetic and the array namespace `xp`, so the planner's searches run them on
NumPy and gradients with respect to the system run them on `jax.numpy`.
"""

from types import ModuleType

import numpy as np

from ipujax.hardware import System
from ipujax.timing.work import Count, Work

KINDS = ("compute", "exchange", "sync", "links", "host", "streaming")


def compute_cycles(work: Work, system: System) -> Count:
    return (
        work.float32_macs / system.float32_macs_per_cycle
        + work.mixed_macs / system.mixed_macs_per_cycle
        + work.float16_macs / system.float16_macs_per_cycle
        + work.float8_macs / system.float8_macs_per_cycle
        + work.amp_blocks * system.amp_block_cycles
        + work.float32_blocks * system.float32_block_cycles
        + work.load_slots
        + work.products * system.product_cycles
        + work.convolutions * system.convolution_cycles
        + work.sparse_blocks * system.sparse_block_cycles
        + work.sparse_slots * system.sparse_slot_cycles
        + work.launches * system.launch_cycles
        + work.vector_slots * system.vector_slot_cycles
        + work.reduce_slots * system.reduce_slot_cycles
        + work.rearranged_elements * system.rearrange_element_cycles
        + work.rearrangements * system.rearrange_cycles
        + work.rearranged_bytes / system.exchange_bytes_per_cycle  # a copy's own traffic is part of it
        + work.scan_slots * system.index_scan_cycles
        + work.indexed_slots * system.index_word_cycles
        + work.gathers * system.gather_cycles
        + work.split_gathers * system.split_gather_cycles
        + work.scatters * system.scatter_cycles
        + work.scattered_words * system.scatter_word_cycles
        + work.stated_cycles
    )


def exchange_cycles(work: Work, system: System) -> Count:
    moving = work.exchange_bytes / system.exchange_bytes_per_cycle + work.sent_bytes * system.send_byte_cycles
    return moving + work.exchanges * system.exchange_cycles


def on_chip_cycles(work: Work, system: System) -> Count:
    """Return the cycles that the planner minimises when it splits an operation.

    The fixed cost of a split gather is left out. Measurements show that PopLibs' planner splits where
    that loses, and the hardware runs what PopLibs chooses.
    """
    cycles = compute_cycles(work._replace(split_gathers=0), system) + exchange_cycles(work, system)
    return cycles + work.exchanges * system.sync_cycles


def seconds_by_kind(counts: np.ndarray, system: System, xp: ModuleType = np) -> Count:
    """Turn `counts[..., field of Work]` into `seconds[..., kind of KINDS]`."""
    work = Work._make(np.moveaxis(counts, -1, 0))
    links = (
        (work.link_bytes + work.collective_bytes / system.collective_efficiency)
        / system.link_bytes_per_second
        + work.link_hops * system.link_hop_seconds
        + work.gateway_bytes / system.gateway_bytes_per_second
        + work.gateway_hops * system.gateway_hop_seconds
    )
    host = work.host_round_trips * system.host_round_trip_seconds + work.host_calls * system.host_call_seconds
    host = host + work.host_bytes / system.host_bytes_per_second
    streaming = (  # nothing prefetches, so the two legs add up
        work.streaming_bytes / system.streaming_bytes_per_second
        + work.own_streaming_bytes / system.ipu_streaming_bytes_per_second
        + work.own_copied_bytes / system.ipu_copy_bytes_per_second
    )
    sync = work.exchanges * system.sync_cycles / system.clock_hz
    seconds = (
        compute_cycles(work, system) / system.clock_hz,
        exchange_cycles(work, system) / system.clock_hz,
        sync + work.synced_machines * system.ipu_sync_seconds,
        links,
        host,
        streaming + work.streaming_copies * system.streaming_copy_seconds,
    )
    return xp.stack(seconds, -1)


def lock_step_seconds(counts: np.ndarray, repeats: np.ndarray, system: System, xp: ModuleType = np) -> Count:
    """Phase `p` happens `repeats[p]` times, and waits for its slowest IPU.

    `counts` has axes `[..., phase, ipu, field of Work]`.
    """
    return (seconds_by_kind(counts, system, xp).sum(-1).max(-1) * repeats).sum(-1)


def timeline_seconds(counts: np.ndarray, repeats: np.ndarray, system: System, xp: ModuleType = np) -> Count:
    """Time a whole call. Hosts prefetch and I/O tiles copy beside the IPUs' work, so count only if slower."""
    totals = Work._make(np.moveaxis((counts * repeats[..., None, None]).sum(-3), -1, 0))
    serving = totals.host_server_bytes.sum(-1) / system.hosts / system.host_server_bytes_per_second
    copying = totals.io_tile_bytes.max(-1) / system.host_bytes_per_second
    return xp.maximum(lock_step_seconds(counts, repeats, system, xp), xp.maximum(serving, copying))
