"""Cut one micro-batch's flat graph into the graphs of a pipeline's tasks.

A value that a later task needs is made again there if that is cheap, and otherwise waits in a ring on
the reader's IPU. Gradients go straight into accumulators, from whichever task makes them.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp

from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Value, total_bytes
from ipujax.graph.top_level import Part
from ipujax.ops import is_pointwise, is_product, keeps_terms, traits
from ipujax.ops.pointwise import RUNNING_MEAN
from ipujax.options import Options
from ipujax.plan.ports import (
    Batch,
    Gradient,
    HostResult,
    Parameter,
    Port,
    Rate,
    ResidentBatch,
    Scale,
    Stash,
    State,
)
from ipujax.plan.provenance import Sources, is_derived, parameter_sources, parameters_read, summarises
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.stages.assignment import Dataflow, Staging
from ipujax.plan.stages.placement import is_cheap_view, on_placement
from ipujax.schedules import Timetable

_FIRST_MEAN_UID = 2**24  # above any node's, so that a running mean rounds by bits of its own


class Pipeline(NamedTuple):
    """A pipeline is the tasks of one micro-batch, with their timetable and the ports between them."""

    options: Options
    rows: int  # of one micro-batch
    is_training: bool
    timetable: Timetable
    parts: tuple[Part, ...]
    tasks: tuple[SectionSpec, ...]
    values: dict[Port, Value]  # the type of what each port holds
    spans: dict[Stash, tuple[int, int]]  # the task that writes each ring, and the last that reads it
    contributors: dict[Gradient, tuple[int, ...]]  # the tasks that add to each accumulator

    def depth(self, port: Port) -> int:
        """Count the micro-batches whose values a port holds at once."""
        if isinstance(port, Stash):
            return self.timetable.depth(*self.spans[port])
        is_ring = isinstance(port, ResidentBatch) or (isinstance(port, State) and not self.is_training)
        return self.timetable.micro_batches if is_ring else 1

    def homes(self) -> dict[Parameter, int]:
        """Give each part the IPU that first uses it or, if none does, the one that makes its gradient."""
        homes = {Parameter(index, part.leaf): self.tasks[0].ipu for index, part in enumerate(self.parts)}
        homes.update((port.parameter, port.ipu) for port in self.contributors)
        for task in reversed(self.tasks):
            homes.update((port, task.ipu) for port in task.reads.values() if isinstance(port, Parameter))
        return homes


def cut_into_tasks(
    staging: Staging, flat: Graph, states: int, options: Options, rows: int, is_training: bool
) -> Pipeline:
    """Cut `flat`, which is the staging's top-level graph flattened, into a pipeline's tasks."""
    return _TaskCutter(staging, flat, states, options, is_training).pipeline(rows)


class _TaskCutter:
    def __init__(
        self, staging: Staging, flat: Graph, states: int, options: Options, is_training: bool
    ) -> None:
        top_level = staging.top_level
        self.staging = staging
        self.options = options
        self.is_training = is_training
        self.timetable = options.scheduler.timetable(len(staging.ipus), options.micro_batches, is_training)
        inputs, outputs = iter(flat.inputs), iter(flat.outputs)
        self.parameters = tuple(islice(inputs, len(top_level.parts)))
        self.old_state = tuple(islice(inputs, states))
        micro_batch = tuple(islice(inputs, len(top_level.graph.inputs) - len(top_level.parts) - states))
        scales = tuple(inputs)
        self.results = tuple(islice(outputs, len(top_level.graph.outputs) - states))
        self.new_state = tuple(islice(outputs, states))
        self.gradients = tuple(outputs)

        parts = dict(zip(self.parameters, top_level.parts))
        self.weights = {value for value, part in parts.items() if part.kind != "constant"}
        self.ports: dict[Value, Port] = {
            value: Parameter(i, parts[value].leaf) for i, value in enumerate(parts)
        }
        self.ports |= dict.fromkeys(scales, Scale())
        unchanged = (old for old, new in zip(self.old_state, self.new_state) if old is new)
        # Values that are the same for every micro-batch.
        self.invariant = parameter_sources(flat, (*self.ports, *unchanged), self._is_layer)
        self.ports |= {value: State(i) for i, value in enumerate(self.old_state)}
        batch_port = ResidentBatch if options.batch_on_chip else Batch
        self.ports |= {value: batch_port(i) for i, value in enumerate(micro_batch)}

        self.nodes: list[Node] = []
        self.node_tasks: list[int | None] = []
        self.made_at: dict[Value, int] = {}
        self.task_of: dict[Value, int] = {}  # that makes each value which varies with the micro-batch
        self.first_read: dict[Value, int] = {}
        uses = Dataflow(top_level, states).uses
        self.home_stages = {
            parameter: staging.stages[uses[weight][0]] or 0
            for parameter, weight in zip(self.parameters, top_level.graph.inputs)
            if weight in uses
        }
        for node in flat.nodes:
            self._assign(node)
        self.with_effects = [index for index, node in enumerate(self.nodes) if node.has_effects]
        primal = flat._replace(outputs=(*self.results, *self.new_state)).pruned()
        self.primal = {value for node in primal.nodes for value in node.outputs}
        self.wanted: list[dict[Port, Value]] = [{} for _ in range(self.timetable.tasks)]
        self.spans: dict[Stash, tuple[int, int]] = {}

    def _stage(self, node: Node) -> int | None:
        """Return the stage of the equation that a node derives from, unless it follows its operands."""
        if node.scope.origin is None or traits(node).joins_cotangents or node.channel:
            return None
        return self.staging.stages[node.scope.origin]

    def _assign(self, node: Node) -> None:
        if is_derived(node, self.invariant):
            # A norm of a weight is made beside the weight, and sent to any other IPU that wants it.
            summed = parameters_read(node, self.invariant) if summarises(node) else ()
            largest = max(summed, key=lambda value: (value in self.weights, value.size), default=None)
            self._add(node, self.home_stages.get(largest) if largest else None)
            return
        stage = self._stage(node)
        task = 0 if stage is None else self.timetable.backward_task(stage) if node.scope.backward else stage
        for value in node.inputs:
            if self.task_of.get(value, task) > task:
                task = self.task_of[value]
        self._add_varying(node, task)
        for value in node.inputs:
            if self.first_read.get(value, task) >= task:
                self.first_read[value] = task

    def _is_layer(self, node: Node, sources: Sources) -> bool:
        """Return whether a node is a forward product of a stage, other than one of two weights."""
        if not is_product(node) or node.scope.backward or self._stage(node) is None:
            return False
        return sum(not self.weights.isdisjoint(sources.get(value, ())) for value in node.inputs) < 2

    def _add(self, node: Node, task: int | None) -> None:
        for value in node.outputs:
            self.made_at[value] = len(self.nodes)
        self.nodes.append(node)
        self.node_tasks.append(task)

    def _add_varying(self, node: Node, task: int) -> None:
        self._add(node, task)
        for value in node.outputs:
            self.task_of[value] = task

    def pipeline(self, rows: int) -> Pipeline:
        last_stage = self.timetable.stages - 1
        for index, value in enumerate(self.results):
            task = self.task_of.get(value)
            self.wanted[last_stage if task is None else task][HostResult(index)] = value
        for index, (old, new) in enumerate(zip(self.old_state, self.new_state)):
            if old is not new:
                self.wanted[self._state_task(old, new)][State(index)] = new
        for task, wanted in enumerate(self.wanted):
            for value in set(self.old_state).intersection(wanted.values()).difference(self.invariant):
                _require_fresh(value, task, self.first_read[value])
        contributors = self._accumulators()
        # From the last task back, so that each knows what the later ones want of it.
        tasks = [self._task(number, contributors) for number in reversed(range(self.timetable.tasks))]
        values = {port: value for wanted in self.wanted for port, value in wanted.items()}
        values |= {port: value for value, port in self.ports.items()}
        values |= {port: values[port.parameter] for port in contributors}
        return Pipeline(
            options=self.options,
            rows=rows,
            is_training=self.is_training,
            timetable=self.timetable,
            parts=self.staging.top_level.parts,
            tasks=tuple(reversed(tasks)),
            values=values,
            spans=self.spans,
            contributors=contributors,
        )

    def _accumulators(self) -> dict[Gradient, tuple[int, ...]]:
        """Ask each task for its terms of the gradients, and return `Pipeline.contributors`."""
        contributors: dict[Gradient, tuple[int, ...]] = {}
        for index, (part, gradient) in enumerate(zip(self.staging.top_level.parts, self.gradients)):
            if part.kind != "trained":
                continue
            at_home = self.timetable.backward_task(self.home_stages.get(self.parameters[index], 0))
            for task, term in sorted(self._terms(gradient, at_home).items()):
                port = Gradient(Parameter(index, part.leaf), self._ipu(task))
                self.wanted[task][port] = term
                contributors[port] = *contributors.get(port, ()), task
        return contributors

    def _ipu(self, task: int) -> int:
        return self.staging.ipus[self.timetable.stage(task)]

    def _state_task(self, old: Value, new: Value) -> int:
        written = self.task_of.get(new)
        read = self.first_read.setdefault(old, written or 0)
        _require_fresh(old, read, written or 0)
        self.first_read[old] = read if written is None else written
        return self.first_read[old]

    def _terms(self, gradient: Value, at_home: int) -> dict[int, Value]:
        """Split a gradient into one term for each task, so that no term waits in a ring for another."""
        task = self.task_of.get(gradient)
        if task is None or self.timetable.stages == 1:
            return {at_home if task is None else task: gradient}
        node = self.nodes[self.made_at[gradient]]
        sums = (
            [self._terms(value, at_home) for value in node.inputs]
            if traits(node).joins_cotangents or keeps_terms(node)
            else []
        )
        tasks = sorted({task for terms in sums for task in terms})
        if len(tasks) < 2:
            return {task: gradient}
        terms = {}
        for task in tasks:
            inputs = tuple(terms[task] for terms in sums if task in terms)
            terms[task] = inputs[0]
            if len(inputs) == len(node.inputs):
                terms[task] = gradient.another()
                self._add_varying(node.replace(inputs=inputs, outputs=(terms[task],)), task)
        return terms

    def _is_remade(self, node: Node, owner: int, task: int) -> bool:
        if node.has_effects:
            return False
        if node.outputs[0] in self.invariant:
            return owner > task or self._ipu(owner) == self._ipu(task)
        if is_cheap_view(node):
            return True
        if not self.is_training or task != self.timetable.backward_task(owner):
            return False
        if self.options.recompute:
            return True
        # A residual such as 1 - y * y is no smaller than the y that it comes from.
        varying = total_bytes({value for value in node.inputs if value not in self.invariant and value.shape})
        return (
            is_pointwise(node)
            and node.outputs[0] not in self.primal
            and 0 < varying <= node.outputs[0].nbytes
        )

    def _task(self, number: int, contributors: dict[Gradient, tuple[int, ...]]) -> SectionSpec:
        wanted = self.wanted[number]
        included = {index for index in self.with_effects if self.node_tasks[index] == number}
        reads: dict[Value, Port] = {}
        needed = [*wanted.values(), *(value for index in included for value in self.nodes[index].inputs)]
        while needed:
            value = needed.pop()
            index = self.made_at.get(value)
            if value.data is not None or value in reads or index in included:
                continue
            if index is None:
                owner = number if value in self.invariant else self.first_read.get(value, number)
                reads[value] = self.ports[value] if owner >= number else self._stash(value, owner, number)
            elif (owner := self.node_tasks[index]) in (None, number) or self._is_remade(
                self.nodes[index], owner, number
            ):
                included.add(index)
                needed += self.nodes[index].inputs
            else:
                reads[value] = self._stash(value, owner, number)
        nodes = [self.nodes[index] for index in sorted(included)]
        name, ipu = self._name(number), self._ipu(number)
        return _wired(name, ipu, nodes, reads, wanted, contributors, self.timetable.micro_batches)

    def _name(self, task: int) -> str:
        stage = self.timetable.stage(task)
        name = f"{'layer' if self.options.scheduler.is_phased else 'stage'} {stage}"
        if not self.is_training:
            return name
        passes = {"forward": stage, "backward": self.timetable.backward_task(stage)}
        return f"{name} {' and '.join(which for which in passes if passes[which] == task)}"

    def _stash(self, value: Value, owner: int, reader: int) -> Port:
        port = Stash(value, self._ipu(reader), self.options.scheduler.is_phased and value.size > 1)
        self.spans.setdefault(port, (owner, reader))  # the last reader asks first
        self.wanted[owner][port] = value
        return port


def _require_fresh(state: Value, read: int, written: int) -> None:
    if read < written:
        raise ValueError(
            f"{state.name} is read in stage {read} and written in stage {written}, "
            "so micro-batches in flight would see it stale. "
            "Give each stage its own leaf of state, or cut elsewhere"
        )


def _wired(
    name: str,
    ipu: int,
    nodes: Sequence[Node],
    reads: dict[Value, Port],
    writes: dict[Port, Value],
    contributors: dict[Gradient, tuple[int, ...]],
    micro_batches: int,
) -> SectionSpec:
    """Make a task's section, with its copies from the host, accumulations and copies over the links."""
    hosted = {value: value.another() for value, port in reads.items() if type(port) is Batch}
    inputs = {hosted.get(value, value): port for value, port in reads.items()}
    made_by = {value: node for node in nodes for value in node.outputs}
    nodes = [*(Node(COPY, (source,), (value,), channel="host") for value, source in hosted.items()), *nodes]
    rates: dict[tuple[int, ...], Value] = {}
    outputs = []
    sent = []
    for port, value in writes.items():
        maker = made_by.get(value) or Node(COPY, (), ())
        output = value.another()
        if isinstance(port, Gradient) and micro_batches * len(contributors[port]) > 1:
            mean = value.another()
            rate = rates.setdefault(contributors[port], Value((), jnp.result_type(float), "rate"))
            inputs |= {mean: port, rate: Rate(contributors[port])}
            uid = _FIRST_MEAN_UID + port.parameter.part
            nodes.append(maker.beside(RUNNING_MEAN, (mean, value, rate), output, uid=uid))
        elif isinstance(port, Stash) and port.ipu != ipu and not port.is_parked:
            sent.append(maker.beside(COPY, (value,), output, channel="link", placement=(port.ipu,)))
        else:
            output = value
        outputs.append(output)
    graph = on_placement(Graph(tuple(inputs), tuple(nodes), tuple(outputs)), (ipu,))
    placements = {**graph.placements, **dict.fromkeys(hosted.values(), OFF_CHIP)}
    graph = graph._replace(nodes=(*graph.nodes, *sent), placements=placements)
    return SectionSpec(name, Role.TASK, graph, inputs, tuple(writes), ipu)
