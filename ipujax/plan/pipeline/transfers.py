"""Transfers surround the update: gradients meet before it, and new weights go back out after it."""

import dataclasses

import numpy as np

from ipujax.graph.ir import Graph, Value
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import Gradient, Parameter, Port, State
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.tiles.exchanges import Direction, Exchange, Held, Kind, Level

CALL = Value((), np.dtype(bool), "call")


def host_call(pipeline: Pipeline) -> list[SectionSpec]:
    """Plan the host's call, which starts the IPUs and hears that they have finished."""
    held = (_on(ipu, CALL) for ipu in sorted({task.ipu for task in pipeline.tasks}))
    calls = [Exchange(Kind.HOST_CALL, Level.HOST, Direction.BETWEEN, 0, CALL, each, each) for each in held]
    return _sections({"host's call": calls})


def around_phases(pipeline: Pipeline) -> list[SectionSpec]:
    """Plan each phase's loads of weights and of unfinished gradients, and its stores of gradients."""
    specs = []
    for number, task in enumerate(pipeline.tasks):
        if not task.is_preloaded:
            continue
        stored = [port for port in task.writes if isinstance(port, Gradient)]
        loaded: list[Port] = [port for port in task.reads.values() if isinstance(port, Parameter)]
        loaded += (port for port in stored if pipeline.contributors[port][0] < number)
        for name, ports, next_task in (("loads", loaded, number), ("stores", stored, number + 1)):
            copies = [streamed(pipeline.values[port], task.ipu, ports is loaded) for port in ports]
            sections = _sections({f"{name} for {task.name}": copies})
            specs += (dataclasses.replace(section, before_task=next_task) for section in sections)
    return specs


def before_update(pipeline: Pipeline) -> list[SectionSpec]:
    """Send the gradients of shared weights home. Then sum gradients and average state over replicas."""
    homes = pipeline.homes()
    going_home = [
        over_link(pipeline.values[port.parameter], port.ipu, homes[port.parameter])
        for port in pipeline.contributors
        if port.ipu != homes[port.parameter]
    ]
    trained = (port for port in homes if pipeline.parts[port.part].kind == "trained")
    kind = Kind.REDUCE_SCATTER if pipeline.options.shard_optimizer else Kind.ALL_REDUCE
    reduced = [among_replicas(kind, pipeline.values[port], homes[port]) for port in trained]
    reduced += (
        among_replicas(Kind.ALL_REDUCE, pipeline.values[port], task.ipu)
        for task in pipeline.tasks
        for port in task.writes
        if isinstance(port, State)
    )
    if pipeline.options.replicas == 1:
        reduced = []
    return _sections({"sum of shared gradients": going_home, "reduction over replicas": reduced})


def after_update(pipeline: Pipeline, update: Graph) -> list[SectionSpec]:
    """Gather the replicas' shards of the new weights. Then copy shared weights to their other users."""
    homes = {
        port: home
        for port, home in pipeline.homes().items()
        if pipeline.parts[port.part].kind != "constant"
        and update.outputs[port.leaf] is not update.inputs[port.leaf]
    }
    gathered = [among_replicas(Kind.ALL_GATHER, pipeline.values[port], home) for port, home in homes.items()]
    if pipeline.options.update_shards == 1:
        gathered = []
    users = dict.fromkeys(
        (port, task.ipu)
        for task in pipeline.tasks
        for port in task.reads.values()
        if isinstance(port, Parameter)
    )
    copied = [
        over_link(pipeline.values[port], homes[port], ipu)
        for port, ipu in users
        if homes.get(port, ipu) != ipu
    ]
    return _sections({"gather from replicas": gathered, "copy of shared weights": copied})


def over_link(value: Value, source_ipu: int, target_ipu: int) -> Exchange:
    """Describe the copy of a value from one IPU to another."""
    return Exchange(
        Kind.COPY, Level.LINK, Direction.BETWEEN, 0, value, _on(source_ipu, value), _on(target_ipu, value)
    )


def streamed(value: Value, ipu: int, is_load: bool) -> Exchange:
    """Describe the load of a value from Streaming Memory, or its store there."""
    ends = [_on(ipu, value), Held.off_chip(value)]
    source, target = reversed(ends) if is_load else ends
    return Exchange(Kind.COPY, Level.STREAMING, Direction.BETWEEN, 0, value, source, target)


def among_replicas(kind: Kind, value: Value, ipu: int) -> Exchange:
    """Describe a collective among the replicas of one IPU."""
    return Exchange(kind, Level.REPLICAS, Direction.BETWEEN, 0, value, _on(ipu, value), _on(ipu, value))


def _on(ipu: int, value: Value) -> Held:
    """Describe an IPU's end of an exchange. It has no layout, since a transfer holds no port."""
    return Held((ipu,), (value,), (None,))


def _sections(exchanges: dict[str, list[Exchange]]) -> list[SectionSpec]:
    nothing = Graph((), (), ())
    return [
        SectionSpec(name, Role.TRANSFER, nothing, {}, (), transfers=tuple(some))
        for name, some in exchanges.items()
        if some
    ]
