"""A `System` is one immutable description of a chip, a machine or a Pod."""

import dataclasses
import difflib
import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any

# Far above any real system: the largest Pod has 256 IPUs of 1,472 tiles. Beyond them, planning would
# exhaust the host's memory or overflow its integers.
_LIMITS = {
    "ipus": 2**14,
    "tiles": 2**16,
    "io_tiles": 2**16,
    "tile_bytes": 2**44,
    "workers": 2**10,
    "amp_units": 2**10,
    "ipus_per_machine": 2**20,
    "ipus_per_rack": 2**20,
    "hosts": 2**20,
    "streaming_bytes": 2**60,
}
_OUTSIDE = "name", "hosts", "streaming_bytes", "watts_per_ipu"  # fields that no program of an IPU depends on
_MOST_TILES = 2**25  # of all IPUs together: a report has a number for each


@dataclass(frozen=True, repr=False)
class System:
    """A system is some identical IPUs and what joins them. Make one with `ipujax.system`.

    The fields that `structure` names shape a plan. The float fields price it, and may be JAX tracers in
    `Plan.step_seconds`. On-chip figures are per tile and per cycle, so `clock_hz` scales them all.
    `presets.yaml` gives each value's source.
    """

    name: str
    topology: str  # "ladder" or "line"

    ipus: int
    tiles: int  # per IPU, that compute
    io_tiles: int  # further ones, set aside to overlap a pipeline's copies to and from the host
    tile_bytes: int
    workers: int  # per tile, beside the supervisor that launches them
    amp_units: int  # output channels of one pass through the matrix unit
    ipus_per_machine: int
    ipus_per_rack: int
    hosts: int
    streaming_bytes: int  # per machine

    clock_hz: float
    float32_macs_per_cycle: float
    mixed_macs_per_cycle: float  # float16 inputs, float32 partial sums
    float16_macs_per_cycle: float
    float8_macs_per_cycle: float
    exchange_bytes_per_cycle: float
    exchange_cycles: float  # fixed cost of one exchange
    send_byte_cycles: float  # a tile that sends is, for some of that time, not receiving
    sync_cycles: float

    launch_cycles: float  # starting a kernel's workers
    amp_block_cycles: float  # one block of weights, beyond loading it
    float32_block_cycles: float  # further, if they are float32
    vector_slot_cycles: float
    reduce_slot_cycles: float
    product_cycles: float  # fixed cost of a product, beyond launching its kernel
    convolution_cycles: float  # further, if it is a convolution
    sparse_block_cycles: float  # a block of a sparse product on the matrix unit, beyond loading it
    sparse_slot_cycles: float  # one of its elements times one vector, outside the matrix unit
    rearrange_cycles: float  # to group an operand that another kernel made, as a product reads it
    rearrange_element_cycles: float
    index_scan_cycles: float  # each slot of looking at an index
    index_word_cycles: float  # each slot of copying or adding the row that an index selects
    gather_cycles: float
    split_gather_cycles: float  # extra, when a gather's rows lie on several tiles
    scatter_cycles: float
    scatter_word_cycles: float  # each 4 bytes of the result

    link_bytes_per_second: float  # between neighbouring IPUs, each way
    link_hop_seconds: float
    gateway_bytes_per_second: float  # between racks, per machine
    gateway_hop_seconds: float
    ipu_sync_seconds: float  # for each machine beyond the first that a sync spans
    collective_efficiency: float  # share of a link's rate that a ring collective reaches
    host_bytes_per_second: float  # per IPU
    host_server_bytes_per_second: float  # per host, shared by the IPUs it feeds
    host_round_trip_seconds: float
    host_call_seconds: float  # the framework's, for each call of a pipeline or training step
    streaming_bytes_per_second: float  # of the memory itself, per machine
    ipu_streaming_bytes_per_second: float  # between that memory and one IPU's kernels, a slice at a time
    ipu_copy_bytes_per_second: float  # between that memory and one IPU's tiles, for whole tensors
    streaming_copy_seconds: float  # to start one copy; a machine serves its IPUs' copies in turn

    watts_per_ipu: float | None = None  # its share of the machine's power, if that is published

    def __post_init__(self) -> None:
        if self.topology not in ("ladder", "line"):
            raise ValueError(f"topology must be 'ladder' or 'line', not {self.topology!r}")
        for name in COUNTS:
            value = getattr(self, name)
            least = 0 if name in ("streaming_bytes", "io_tiles") else 1
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
            if int(value) > _LIMITS[name]:
                raise ValueError(f"{name} must be at most {_LIMITS[name]:,}, not {value:,}")
        if self.ipus * self.tiles > _MOST_TILES:
            raise ValueError(f"ipus x tiles must be at most {_MOST_TILES:,}, not {self.ipus * self.tiles:,}")
        for name in RATES:
            _check_rate(name, getattr(self, name))
        if self.watts_per_ipu is not None:
            _check_rate("watts_per_ipu", self.watts_per_ipu)

    @property
    def has_float8(self) -> bool:
        """Whether the matrix unit takes float8. If not, operands are widened to float16."""
        return self.float8_macs_per_cycle > self.float16_macs_per_cycle

    @property
    def most_ipus(self) -> int:
        """The most IPUs that a system of such chips may have."""
        return min(_LIMITS["ipus"], _MOST_TILES // self.tiles)

    def structure(self, with_float8: bool) -> list[str]:
        """Name what shapes a plan: all but the rates and what lies outside the IPUs' programs.

        The float8 unit counts only if asked for, and if its rates are not JAX tracers.
        """
        names = [field.name for field in dataclasses.fields(self) if field.name not in (*RATES, *_OUTSIDE)]
        rates = self.float8_macs_per_cycle, self.float16_macs_per_cycle
        if with_float8 and all(isinstance(rate, numbers.Real) for rate in rates):
            names.append("has_float8")
        return names

    def replace(self, **fields: Any) -> "System":
        """Return a copy with some fields changed. `io_tiles` come out of `tiles`, unless both are given."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in fields.keys() - known:
            close = difflib.get_close_matches(str(name), known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
            raise ValueError(f"a system has no field {name!r}; {hint}")
        changed = dataclasses.replace(self, **fields)
        if changed.io_tiles == self.io_tiles or "tiles" in fields:
            return changed
        all_tiles = self.tiles + self.io_tiles
        if changed.io_tiles >= all_tiles:
            raise ValueError(f"io_tiles={changed.io_tiles} leaves none of the {all_tiles} tiles to compute")
        return dataclasses.replace(changed, tiles=all_tiles - changed.io_tiles)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The hash, which every superstep asks for. Numbers, unlike text, hash alike in every process."""
        return hash(tuple(getattr(self, name) for name in (*COUNTS, *RATES)))

    def __repr__(self) -> str:
        return f"System({self.name!r}, ipus={self.ipus}, tiles={self.tiles}, tile_bytes={self.tile_bytes})"


COUNTS = tuple(field.name for field in dataclasses.fields(System) if field.type is int)
RATES = tuple(field.name for field in dataclasses.fields(System) if field.type is float)


def _check_rate(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) and hasattr(value, "shape"):
        return  # an array or a tracer, whose value may not be known yet
    is_overhead = name.endswith(("_cycles", "_seconds"))
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or value < 0 or (value == 0 and not is_overhead):
        kind = "zero or a positive number" if is_overhead else "a positive number"
        raise ValueError(f"{name} must be {kind}, not {value!r}")
