"""These types describe a saved report. The manual's page on the profiler says what each key means.

A later release may add keys without a new version; changing or removing one needs a new version.
"""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

FORMAT, VERSION = "ipujax-report", 1

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0, le=1e100)]  # the bounds keep out NaN and infinity
Verdict = Literal["fits", "doubtful", "does not fit"]
Text = Count  # an index into `strings`


class Capacity(TypedDict):
    """Readers rely on these fields of a system. The others are only shown."""

    name: str
    ipus: Positive
    tiles: Positive
    tile_bytes: Positive
    streaming_bytes: Count


class HostSeconds(TypedDict):
    """These parts add up to the host's share of a step."""

    call: Amount  # the fixed cost of calls and round trips
    copies: Amount
    waiting: Amount  # for hosts or I/O tiles that cannot keep up


class SavedTask(TypedDict):
    """This is one task of a saved pipeline."""

    stage: Count
    ipu: Count
    # The seconds of its copies with the host, and with other IPUs.
    stalls: NotRequired[Annotated[list[Amount], Meta(min_length=2, max_length=2)]]
    start: NotRequired[Count]  # its first tick. A report without these has one of the built-in schedules


class SavedPipeline(TypedDict):
    """This is a saved pipeline's batch, schedule and tasks."""

    rows: Positive
    micro_batches: Positive
    training: bool
    schedule: str
    recompute: bool
    period: Positive
    cyclic: NotRequired[bool]
    phased: NotRequired[bool]
    slots: Annotated[list[SavedTask], Meta(min_length=1)]
    bubble_seconds: Amount


class SavedSection(TypedDict):
    """This is a saved section, whose supersteps run from `start` to `stop`."""

    name: str
    runs: Positive
    start: Count
    stop: Count
    before_slot: NotRequired[Count]  # of the copies between phases


class SavedAxis(TypedDict):
    """This is one axis of a saved mesh."""

    name: str
    size: Positive
    cuts_only_the_batch: bool


class SavedSupersteps(TypedDict):
    """Each column has an entry for each superstep. A loop's body, `nested` supersteps long, follows it."""

    name: list[Text]
    source: list[Text]
    scope: list[Text]
    results: list[Text]
    ipus: list[list[Count]]
    tiles: list[Count]
    trips: list[Count]
    nested: list[Count]
    flops: list[Count]
    seconds: dict[str, list[Amount]]


class SavedBuffers(TypedDict):
    """Each column has an entry for each buffer of one replica. A `stop` of None is never freed."""

    name: list[Text]
    category: list[Text]
    type: list[Text]
    ipus: list[list[Count]]
    first: list[Count]
    tiles: list[Count]
    tile_bytes: list[Count]
    start: list[Count]
    stop: list[Count | None]


class Document(TypedDict):
    """A document is a whole saved report."""

    format: str
    version: int
    times: str
    system: dict[str, Any]
    options: dict[str, Any]
    config: NotRequired[dict[str, Any]]  # empty, unless the report was made from a run configuration
    memory_proportions: list[Amount]
    fits: bool
    verdict: NotRequired[Verdict]  # older reports lack it, and the range
    step_seconds: Amount
    step_seconds_range: NotRequired[Annotated[list[Amount], Meta(min_length=2, max_length=2)]]
    seconds: Annotated[dict[str, Amount], Meta(min_length=1)]
    host_seconds: NotRequired[HostSeconds]
    samples_per_second: Amount | None
    latency_seconds: Amount
    flops: Count
    stage_ipus: list[Count]
    replicas: Positive
    mesh: NotRequired[list[SavedAxis]]  # each IPU that the report numbers stands for a whole mesh
    pipeline: SavedPipeline | None
    sensitivity: dict[str, float]
    rough_ops: list[str]
    notes: list[str]
    advice: list[str]
    streaming_bytes: Count
    replica_peak_bytes: Annotated[list[list[Count]], Meta(min_length=1)]
    replica_peak_steps: list[list[Count]]
    margin_bytes: NotRequired[list[Count]]  # what each IPU must keep free for a fit beyond doubt
    sections: Annotated[list[SavedSection], Meta(min_length=1)]
    supersteps: SavedSupersteps
    buffers: SavedBuffers
    strings: list[str]
