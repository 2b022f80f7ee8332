"""`Job`: what a transform wants planned. It knows how its function is cut over IPUs, and nothing more."""

import abc
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ipujax.graph.ir import Placement
from ipujax.graph.mesh import Axes
from ipujax.graph.top_level import CutPoint
from ipujax.plan.options import Options
from ipujax.plan.pipeline.schedules import Batching
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.pipeline.update import Update
from ipujax.plan.ports import Port
from ipujax.plan.sections import Holding, SectionSpec
from ipujax.plan.sharding.meshing import Meshing
from ipujax.plan.stages.costs import StageCosts
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Program


class Cuts(NamedTuple):
    cut_points: tuple[CutPoint, ...] = ()  # where each stage after the first starts
    ipus: tuple[int, ...] = (0,)  # of each stage


class Partition(NamedTuple):
    specs: tuple[SectionSpec, ...]
    ipus: int  # of a replica
    stage_ipus: tuple[int, ...]
    parameters: tuple[Holding, ...] = ()  # at their homes, whether or not a section reads them there
    pipeline: Pipeline | None = None
    streamed: frozenset[Hashable] = frozenset()  # the offload groups that must be off the chip
    layouts: Mapping[tuple[Port, Placement], Layout] = {}  # of the ports that another plan has laid out
    other_code: Sequence[Program] = ()  # that plan's


class Job(abc.ABC):
    prefers_one_ipu = False  # whether more IPUs are used only if one is not enough
    collective_tiles = 0  # see `Target`

    def __init__(self, options: Options, batching: Batching, annotated: Axes = ()) -> None:
        """The function's own shardings are followed over the mesh that it is `annotated` for."""
        self.options = options
        self.batching = batching
        self.annotated = annotated

    @property
    def update(self) -> Update | None:
        return None

    @property
    @abc.abstractmethod
    def meshing(self) -> Meshing:
        """How each stage's tensors are cut over IPUs."""

    @property
    def fixed_cuts(self) -> Cuts | None:
        """The automatic cuts, if they need no search."""
        return None

    @property
    def most_ipus(self) -> int:
        """For one replica, counting a mesh as one."""
        return self.most_meshes(self.meshing.ipus)

    def most_meshes(self, mesh_ipus: int) -> int:
        most = self.options.system.ipus // self.batching.replicas // mesh_ipus
        given = self.options.memory_proportion
        return min(most, len(given)) if isinstance(given, tuple) else most

    @property
    @abc.abstractmethod
    def is_marked(self) -> bool:
        """Whether the function places its own operations."""

    @property
    def stacks_gradients(self) -> bool:
        """Whether a scan over layers collects their gradients, which unrolling it would avoid."""
        return False

    @abc.abstractmethod
    def cuts_at(self, names: Sequence[str]) -> Cuts:
        """A stage starts at each of these modules."""

    @functools.cached_property
    def costs(self) -> StageCosts:
        """What each segment of the function would add to a stage."""
        return self.survey()

    @abc.abstractmethod
    def survey(self) -> StageCosts:
        """Plan the function once, to find `costs`."""

    @abc.abstractmethod
    def partition(self, cuts: Cuts | None, unrolls_scans: bool = False) -> Partition:
        """None follows the markers."""
