"""A job is what a transform wants planned. It has the passes that depend on the transform."""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from ipujax.graph.mesh import Axes
from ipujax.graph.top_level import CutPoint
from ipujax.options import Options, require_ipus
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.pipeline.update import Update
from ipujax.plan.sections import Holding, SectionSpec
from ipujax.plan.sharding.meshing import Meshing
from ipujax.plan.stages.costs import StageCosts
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Program
from ipujax.plan.tiles.target import Target


class Cuts(NamedTuple):
    """Cuts say where the stages start, and on which IPUs they run."""

    cut_points: tuple[CutPoint, ...] = ()  # where each stage after the first starts
    ipus: tuple[int, ...] = (0,)  # of each stage


class Partition(NamedTuple):
    """A partition is a function as sections that have their IPUs and ports, but no tiles yet."""

    specs: tuple[SectionSpec, ...]
    ipus: int  # of a replica
    stage_ipus: tuple[int, ...]
    parameters: tuple[Holding, ...] = ()  # at their homes, whether or not a section reads them there
    pipeline: Pipeline | None = None
    streamed: frozenset[Hashable] = frozenset()  # the offload groups that must be off the chip
    pinned_layouts: Sequence[tuple[Holding, Layout]] = ()  # of the ports that another plan has laid out
    other_code: Sequence[Program] = ()  # that plan's

    def __str__(self) -> str:
        return "\n".join(map(str, self.specs))


class HasMeshing(Protocol):
    """Any sharded function says which mesh it runs on."""

    @property
    def meshing(self) -> Meshing: ...


Sharded = TypeVar("Sharded", bound=HasMeshing)
Staged = TypeVar("Staged", bound=Hashable)


class Job(abc.ABC, Generic[Sharded, Staged]):
    """A job supplies the passes that shard a function, assign its stages and cut it into sections."""

    prefers_one_ipu = False  # whether more IPUs are used only if one is not enough
    can_offload_more = True  # whether anything that could be streamed may still be on the chip
    collective_tiles = 0  # see `Target`

    def __init__(self, options: Options, annotated: Axes = ()) -> None:
        """Start a job that follows the function's own shardings over the `annotated` mesh."""
        self.options = options
        self.annotated = annotated
        # Plans that differ only in their use of memory come one after another, and share these passes.
        self.shard = functools.cache(self.shard)
        self.assign_stages = functools.lru_cache(1)(self.assign_stages)
        self.cut_into_sections = functools.lru_cache(1)(self.cut_into_sections)

    @abc.abstractmethod
    def shard(self) -> Sharded:
        """Cut the function's tensors over the IPUs of a stage, and give what one of those runs."""

    @abc.abstractmethod
    def assign_stages(self, sharded: Sharded, cuts: Cuts | None, unrolls_scans: bool) -> Staged:
        """Give each operation a stage and an IPU: by the cuts or, without any, by the markers."""

    @abc.abstractmethod
    def cut_into_sections(self, staged: Staged) -> Partition:
        """Make the graphs that run as units, with the ports at which they meet."""

    @property
    @abc.abstractmethod
    def is_marked(self) -> bool:
        """Whether the function places its own operations."""

    @abc.abstractmethod
    def cuts_at(self, names: Sequence[str]) -> Cuts:
        """Start a stage at each of these modules."""

    @abc.abstractmethod
    def measure_costs(self) -> StageCosts:
        """Map the function to tiles once, to find what each segment of it would add to a stage."""

    @functools.cached_property
    def costs(self) -> StageCosts:
        return self.measure_costs()

    @property
    def meshing(self) -> Meshing:
        return self.shard().meshing

    @property
    def update(self) -> Update | None:
        return None

    @property
    def fixed_cuts(self) -> Cuts | None:
        """The automatic cuts, if they need no search."""
        return None

    @property
    def stacks_gradients(self) -> bool:
        """Whether a scan over layers collects their gradients, which unrolling it would avoid."""
        return False

    @property
    def most_ipus(self) -> int:
        """The most IPUs that one replica may have, counting a mesh as one."""
        return self.options.most_meshes(self.meshing.ipus)

    def partition(self, cuts: Cuts | None, unrolls_scans: bool) -> Partition:
        """Run only the first passes, for a search that wants to know what it could offload."""
        return self.cut_into_sections(self.assign_stages(self.shard(), cuts, unrolls_scans))

    def target(self, proportions: tuple[float, ...]) -> Target:
        """Describe the IPUs of one replica, which have a memory proportion each."""
        return Target(
            system=self.options.system,
            proportions=proportions,
            partials=self.options.partials,
            replicas=self.options.replicas,
            collective_tiles=self.collective_tiles,
            device_iterations=self.options.device_iterations,
            mesh=self.meshing.mesh,
        )

    def require_meshes(self, meshes: int) -> None:
        """Refuse a system that cannot give each replica so many meshes."""
        replicas = self.options.replicas
        if self.meshing.ipus > 1:
            counts = {"replicas": replicas, "stages": meshes, "shards": self.meshing.ipus}
            why = " x ".join(f"{count} {name}" for name, count in counts.items() if count > 1)
        elif replicas > 1:
            why = f"{replicas} replicas of {meshes} IPUs" if meshes > 1 else f"replicas={replicas}"
        else:
            why = f"the function is placed on IPUs 0 to {meshes - 1}"
        require_ipus(replicas * meshes * self.meshing.ipus, self.options.system, why)
