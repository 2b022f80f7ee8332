"""A plan is the one description of a call that is checked, timed and run."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Placement
from ipujax.hardware import RATES, System
from ipujax.ops.matmul import Matmul
from ipujax.options import Options, Transform
from ipujax.plan import printing
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import Port
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.sharding.meshing import Meshing, described
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.peaks import Memory
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.timing import Work, timeline_seconds

# [assumed] Temporaries are the least certain part of a tile, since PopLibs may split an operation otherwise.
_TEMPORARIES_DOUBT = 2.5


def margin_bytes(margin: float, system: System, temporary_bytes: Any) -> Any:
    """Count the bytes that a margin keeps free on a tile with so many bytes of temporaries."""
    return margin * (system.tile_bytes + _TEMPORARIES_DOUBT * temporary_bytes)


class Section(NamedTuple):
    """A section is one program of a plan: a whole `jit` call, or a pipeline's task, update or transfers."""

    spec: SectionSpec
    program: Program
    runs: int  # in one call, on each replica
    waits: np.ndarray  # [IPU, field of Work]: by what factor waiting for other IPUs multiplies its work
    counts: np.ndarray  # the same shape: the work of one run, with those factors
    link_factors: np.ndarray | None = None  # of a task: the factors for its copies to other IPUs
    stalls: tuple[np.ndarray, ...] = ()  # of a task: the parts of its counts that every IPU waits for

    @property
    def name(self) -> str:
        return self.spec.name

    def work(self, steps: Sequence[Superstep]) -> np.ndarray:
        """Return the work of some of its supersteps with those factors, as `[superstep, field of Work]`."""
        waits = cache(lambda placement: self.waits[list(placement)].max(0))

        def factors(step: Superstep) -> np.ndarray:
            if self.link_factors is not None and step.is_link_copy:
                return self.link_factors
            return waits(step.placement)

        works = np.array([step.work for step in steps], float) * list(map(factors, steps))
        return works.reshape(-1, len(Work._fields))


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A plan is a BSP program with its memory and its counts of work. `print(plan)` lists the supersteps."""

    options: Options
    sections: tuple[Section, ...]
    memory: Memory  # of one replica; supersteps are numbered through the sections
    counts: np.ndarray  # [interval, IPU of a replica, field of Work]; each waits for its slowest IPU
    repeats: np.ndarray  # of each interval
    proportions: tuple[float, ...]
    stage_ipus: tuple[int, ...]
    is_marked: bool  # whether the function's own markers decide its split
    streamed_bytes: Mapping[int, int]  # in Streaming Memory, by IPU
    pipeline: Pipeline | None
    meshing: Meshing  # each IPU above stands for all those of its mesh
    port_layouts: Mapping[tuple[Port, Placement], Layout]
    streamed: frozenset[Hashable]  # the offload groups of Streaming Memory
    notes: tuple[str, ...] = ()  # on annotations that were not followed

    @property
    def system(self) -> System:
        return self.options.system

    @property
    def transform(self) -> Transform:
        if self.pipeline is None:
            return Transform.JIT
        return Transform.TRAIN_STEP if self.pipeline.is_training else Transform.PIPELINE

    @property
    def replicas(self) -> int:
        return self.options.replicas

    @property
    def ipus(self) -> int:
        """The number of IPUs in use, over all replicas."""
        return self.memory.ipus * self.meshing.ipus * self.replicas

    def on_every_ipu(self, rows: np.ndarray) -> np.ndarray:
        """Repeat the row of each planned IPU over its mesh, which has consecutive numbers, and replicas."""
        return np.concatenate([np.repeat(rows, self.meshing.ipus, 0)] * self.replicas)

    @property
    def tasks(self) -> tuple[Section, ...]:
        return tuple(section for section in self.sections if section.spec.role is Role.TASK)

    @property
    def update(self) -> Section | None:
        return next((section for section in self.sections if section.spec.role is Role.UPDATE), None)

    @cached_property
    def flops(self) -> int:
        """The floating-point operations of one call on all IPUs. Replicas share out only the update."""
        total = 0
        for section in self.sections:
            target = section.program.target
            copies = (
                target.replicas // target.pooled_replicas * target.mesh_ipus * (target.collective_tiles or 1)
            )
            total += copies * section.runs * section.program.flops()
        return total

    @cached_property
    def supersteps(self) -> tuple[Superstep, ...]:
        """The supersteps of every section in turn. A loop is one, but a call gives those of its body."""
        steps = (step for section in self.sections for step in section.program.supersteps)
        return tuple(
            inner for step in steps for inner in (step.bodies[0].supersteps if step.is_call else [step])
        )

    @property
    def excess_bytes(self) -> np.ndarray:
        """The bytes by which each IPU's fullest tile overflows, which are negative if it fits."""
        return self.memory.peak_bytes.max(1) - self.system.tile_bytes

    def walk(self) -> Iterator[tuple[Superstep, int]]:
        """Yield every superstep, those of loops included, with how often one call runs it."""
        for section in self.sections:
            for step, trips in section.program.walk():
                yield step, section.runs * trips

    def shortfall_bytes(self, margin: float) -> np.ndarray:
        """Return what each IPU's fullest tile lacks to keep a margin free; negative if it has more."""
        if not margin:
            return self.excess_bytes
        return self.excess_bytes + margin_bytes(margin, self.system, self.memory.peak_temporary_bytes)

    def affordable_temporary_bytes(self, margin: float) -> np.ndarray:
        """Return the temporaries with which each IPU's fullest tile would just keep a margin free."""
        saving = self.shortfall_bytes(margin) / (1 + _TEMPORARIES_DOUBT * margin)
        return self.memory.peak_temporary_bytes - saving

    @property
    def machine_streaming_bytes(self) -> int:
        """The bytes that the fullest machine keeps in its Streaming Memory."""
        by_ipu = self.on_every_ipu(
            np.array([self.streamed_bytes.get(ipu, 0) for ipu in range(self.memory.ipus)])
        )
        return int(np.add.reduceat(by_ipu, np.arange(0, len(by_ipu), self.system.ipus_per_machine)).max())

    @property
    def fits(self) -> bool:
        return bool(
            self.excess_bytes.max() <= 0 and self.machine_streaming_bytes <= self.system.streaming_bytes
        )

    def step_seconds(self, system: System | None = None) -> Any:
        """Return this plan's modeled time, or its time under other rates, which may be JAX tracers."""
        system = self.system if system is None else system
        if not isinstance(system, System):
            raise TypeError(f"system must be a System, such as ipujax.system('bow'), not {system!r}")
        for name in system.structure(with_float8=self._has_float8):
            if (given := getattr(system, name)) != (planned := getattr(self.system, name)):
                raise ValueError(f"this plan is for {name}={planned}; {name}={given} needs a new plan")
        if any(isinstance(getattr(system, name), jax.Array) for name in RATES):
            return timeline_seconds(self.counts, self.repeats, system, jnp)
        return float(timeline_seconds(self.counts, self.repeats, system))

    @cached_property
    def _has_float8(self) -> bool:
        rules = (step.rule for section in self.sections for step, _ in section.program.walk())
        return any(isinstance(rule, Matmul) and rule.operands[0].itemsize == 1 for rule in rules)

    def __str__(self) -> str:
        lines = [f"Plan for {self.system.name}. A layout such as 4x8@16 is 4 x 8 blocks, from tile 16."]
        if self.meshing.mesh:
            lines.append(
                f"Each IPU stands for a mesh of {described(self.meshing.mesh)}. Shapes are those of shards."
            )
        for section in self.sections:
            times = f", {section.runs} times" if section.runs > 1 else ""
            lines += [f"{section.name}{times}:", *printing.lines(section.program, self.system)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.supersteps)} supersteps for {self.system.name}>"
