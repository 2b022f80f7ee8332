"""A port is where a section's input comes from, or its output goes. Sections that name one port share it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from ipujax.graph.ir import Value
from ipujax.graph.top_level import Part

OPTIMIZER_STATE = "optimizer state"
ACTIVATIONS = "activations"


@dataclass(frozen=True)
class Port:
    """Each kind of port says whether it has a buffer, where it may be offloaded, and what it lies like."""

    category: ClassVar[str | None] = None  # of its buffer, if it has memory of its own between sections
    has_layout: ClassVar[bool] = True  # if not, each reader must have it brought

    @property
    def offload_group(self) -> Hashable | None:
        """The ports with one offload group move to Streaming Memory together. None stays on the chip."""
        return None

    @property
    def is_at_host(self) -> bool:
        return False

    @property
    def like(self) -> "Port | None":
        """A port whose layout this one takes, so that the two line up."""
        return None


@dataclass(frozen=True)
class Argument(Port):
    """This port holds an argument of `jit`. The call itself accounts for its memory."""

    part: Part
    is_donated: bool = False
    is_from_host: bool = False
    constant: Value | None = None  # if the function closes over it

    @property
    def offload_group(self) -> Hashable | None:
        return None if self.is_from_host else self

    @property
    def is_at_host(self) -> bool:
        return self.is_from_host


@dataclass(frozen=True)
class Returned(Port):
    """This port holds a result of `jit`, which may take the place of a donated argument."""

    part: Part
    replaces: Argument | None = None
    is_an_argument: bool = False

    @property
    def offload_group(self) -> Hashable | None:
        if self.is_an_argument:
            return None
        return self if self.replaces is None else self.replaces.offload_group

    @property
    def like(self) -> Port | None:
        return self.replaces


@dataclass(frozen=True)
class Parameter(Port):
    """This port holds a leaf of the parameters, or some rows of one."""

    part: int
    leaf: int

    category: ClassVar[str] = "parameters"

    @property
    def offload_group(self) -> Hashable:
        return self.leaf


@dataclass(frozen=True)
class Gradient(Port):
    """This port holds a running mean over micro-batches, on one of the IPUs that use the parameter."""

    parameter: Parameter
    ipu: int

    category: ClassVar[str] = "gradients"

    @property
    def offload_group(self) -> Hashable:
        return self.parameter.leaf

    @property
    def like(self) -> Port:
        return self.parameter


@dataclass(frozen=True)
class State(Port):
    """Training hands state from one micro-batch to the next. In inference each has its own, in a ring."""

    leaf: int

    category: ClassVar[str] = "state"


@dataclass(frozen=True)
class Stash(Port):
    """A stash is a ring on the reader's IPU, in which each micro-batch's value waits for a later task."""

    value: Value
    ipu: int
    is_parked: bool = False  # whether the ring is in Streaming Memory instead

    category: ClassVar[str] = "stashes"

    @property
    def offload_group(self) -> Hashable | None:
        return ACTIVATIONS if self.is_parked else None


@dataclass(frozen=True)
class Batch(Port):
    """This port gives a leaf of the micro-batch, which a copy in the task's graph brings from the host."""

    leaf: int


@dataclass(frozen=True)
class ResidentBatch(Batch):
    """This port keeps a leaf of the batch on the chip, in a ring with a row for each micro-batch."""

    category: ClassVar[str] = "batch"


@dataclass(frozen=True)
class HostResult(Port):
    """This port takes a result of one micro-batch to the host."""

    leaf: int

    @property
    def is_at_host(self) -> bool:
        return True


@dataclass(frozen=True)
class Rate(Port):
    """This port gives the weight of a micro-batch in the running mean that these tasks share."""

    tasks: tuple[int, ...]

    has_layout: ClassVar[bool] = False


@dataclass(frozen=True)
class Scale(Port):
    """This port gives the cotangent of the loss."""

    has_layout: ClassVar[bool] = False


@dataclass(frozen=True)
class Share(Port):
    """This port gives the update a replica's share of a leaf or its gradient, which the tasks' ports hold."""

    leaf: int
    is_gradient: bool
    whole: Parameter | None  # if the share is all of one parameter

    @property
    def offload_group(self) -> Hashable:
        return self.leaf

    @property
    def like(self) -> Port | None:
        return self.whole


@dataclass(frozen=True)
class Moment(Port):
    """This port holds a leaf of the optimizer's state."""

    leaf: int
    is_scalar: bool

    category: ClassVar[str] = OPTIMIZER_STATE

    @property
    def offload_group(self) -> Hashable | None:
        return None if self.is_scalar else OPTIMIZER_STATE


@dataclass(frozen=True)
class UsedRows(Port):
    """This port brings the update the host's list of the rows of a table that the step has looked up."""

    leaf: int

    @property
    def is_at_host(self) -> bool:
        return True


@dataclass(frozen=True)
class MeanLoss(Port):
    """This port gives the update the loss over all micro-batches."""
