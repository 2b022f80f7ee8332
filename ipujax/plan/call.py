"""Plan one call of a function: the passes in order, and the search for a way to make it fit."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ipujax.graph.ir import Graph, Site, Value, total_bytes
from ipujax.ops import PRODUCTS, is_view
from ipujax.plan.options import Options, names_module, no_such_module, require_ipus, tightened
from ipujax.plan.partition.place import place
from ipujax.plan.plan import Plan, Section
from ipujax.plan.residency.offload import offload
from ipujax.plan.tiles.memory import Memory, code_buffers, tensor_buffers
from ipujax.plan.tiles.program import Boundary
from ipujax.plan.tiles.supersteps import Tiler
from ipujax.plan.tiles.target import Target
from ipujax.plan.verify import verify_plan
from ipujax.timing import Work


def plan_call(graph: Graph, options: Options, donated: frozenset[Value], from_host: frozenset[Value]) -> Plan:
    """Use one IPU if that fits, then more, and only then Streaming Memory."""
    returns, held = _donations(graph, donated), graph.given()

    def plan(homes: Mapping[Value, Site], streamed: frozenset[Value | int] = frozenset()) -> Plan:
        placed = place(graph, homes, returns) if homes or marked else graph
        sites = {*placed.sites.values(), *(node.site for node in placed.walk())}
        ipus = 1 + max((ipu for site in sites for ipu in site), default=0)
        require_ipus(ipus, options.system, f"the function is placed on IPUs 0 to {ipus - 1}")
        inputs = {v: "streaming" for v in held if v in streamed} | dict.fromkeys(from_host, "host")
        outputs = {i: "streaming" for i in range(len(graph.outputs)) if i in streamed}
        moved = offload(placed, inputs, outputs)
        kept = [v for v in held if v in streamed] + [graph.outputs[i] for i in outputs if i not in returns]
        streamed_bytes = collections.Counter[int]()
        for value in kept:
            streamed_bytes[placed.site(value)[0]] += value.nbytes
        on_chip = {i: value for i, value in returns.items() if i not in outputs and value not in inputs}

        def attempt(proportions: tuple[float, ...]) -> Plan:
            planner = Tiler(Target(options.system, proportions, options.partials))
            program = planner.program(moved, Boundary(returns=on_chip, donated=donated))
            buffers = tensor_buffers(program) + code_buffers([program], options.system.tiles)
            # Placement alone runs one IPU at a time, so each has a phase to itself.
            counts = np.eye(ipus)[:, :, None] * program.work_by_ipu(ipus)
            counts[0, 0, Work._fields.index("host_round_trips")] += bool(from_host)  # nothing prefetches
            return Plan(
                options,
                (Section("call", program),),
                Memory(buffers, ipus, options.system.tiles),
                counts,
                np.ones(ipus),
                proportions,
                _stage_ipus(placed) if marked else tuple(range(ipus)),
                program.flops(),
                streamed_bytes,
            )

        return tightened(attempt, lambda plan: plan.excess_bytes, options, ipus)

    marked = any(node.scope.ipu is not None for node in graph.walk())
    if marked and options.stages != "auto":
        raise ValueError("stages: the function has virtual_graph markers; remove them, or use stages='auto'")
    homes = {} if options.stages == "auto" else _homes_by_name(graph, options.stages)
    best = plan(homes)
    if options.stages == "auto" and not marked:
        for ipus in _ipu_counts(best):
            if not best.fits:
                best = plan(homes := _homes_by_size(graph, ipus))
    streamed: frozenset[Value | int] = frozenset()
    while options.offload and not best.fits and (more := _to_stream(graph, best, streamed | from_host)):
        best = plan(homes, streamed := streamed | more)
    verify_plan(best)
    return best


def _stage_ipus(graph: Graph) -> tuple[int, ...]:
    marks = (node.scope.ipu for node in graph.walk() if not node.scope.transposed)
    return tuple(ipu for ipu, _ in itertools.groupby(mark for mark in marks if mark is not None))


def _donations(graph: Graph, donated: frozenset[Value]) -> dict[int, Value]:
    """As in XLA, a result takes the place of the first free donated argument of its type."""
    free: dict[object, collections.deque[Value]] = collections.defaultdict(collections.deque)
    passed = set(graph.inputs).intersection(graph.outputs)
    for value in graph.inputs:
        if value in donated and value not in passed:
            free[value.shape, value.dtype].append(value)
    return {
        index: like.popleft()
        for index, value in enumerate(graph.outputs)
        if value not in passed and (like := free[value.shape, value.dtype])
    }


def _weights(graph: Graph, named: Sequence[str] = ()) -> list[Value]:
    """The arguments that products, lookups and loops read, and those of these modules, by first use."""
    behind, weights = {value: value for value in graph.given()}, {}
    for node in graph.nodes:
        used = [behind[value] for value in node.inputs if value in behind]
        if used and (is_view(node) or node.name == "convert_element_type"):
            behind.update(dict.fromkeys(node.outputs, used[0]))
        elif node.name in PRODUCTS or node.name == "gather" or node.bodies:
            weights.update(dict.fromkeys(used))
        else:
            weights.update((value, None) for value in used if any(names_module(value.name, n) for n in named))
    return list(weights)


def _homes_by_name(graph: Graph, names: Sequence[str]) -> dict[Value, Site]:
    weights, starts = _weights(graph, names), []
    for name in names:
        start = next((i for i, value in enumerate(weights) if names_module(value.name, name)), None)
        if start is None and any(
            names_module(value.name, name.rpartition("/")[0]) for value in weights if value.shape[2:]
        ):
            raise ValueError(f"stages: {name!r} is inside a scan, which only pipeline and train_step can cut")
        if start is None:
            raise no_such_module(name, [value.name for value in weights])
        starts.append(start)
    if starts != sorted(set(starts)):
        raise ValueError(
            f"stages are out of order; they run as {list(dict(sorted(zip(starts, names))).values())}"
        )
    return {value: (sum(start <= i for start in starts),) for i, value in enumerate(weights)}


def _homes_by_size(graph: Graph, ipus: int) -> dict[Value, Site]:
    weights = _weights(graph)
    sizes = np.array([value.nbytes for value in weights], float)
    middles = (sizes.cumsum() - sizes / 2) / max(sizes.sum(), 1)
    ranks = np.unique((middles * ipus).astype(int), return_inverse=True)[1]
    return {value: (int(rank),) for value, rank in zip(weights, ranks)}


def _ipu_counts(plan: Plan) -> list[int]:
    """How many IPUs to try, from the fewest that could hold what one could not."""
    most = plan.system.ipus
    fewest = max(2, int(np.ceil(plan.memory.peak_bytes.mean() / plan.system.tile_bytes)))
    return sorted({min(most, n) for n in (fewest, fewest + 1, 2 * fewest, most)} - {1})


def _to_stream(graph: Graph, plan: Plan, already: frozenset[Value | int]) -> frozenset[Value | int]:
    """The largest arguments and results that would cover the overflow, and make room to load one."""
    results = {i: value for i, value in enumerate(graph.outputs) if value not in graph.inputs}
    held = {value: value for value in graph.given()}
    candidates = {key: value for key, value in (held | results).items() if key not in already}
    if plan.options.offload == "optimizer" or plan.excess_bytes.max() <= 0:
        return frozenset()
    wanted = plan.excess_bytes.clip(0).sum() * plan.system.tiles
    wanted = max(wanted, total_bytes(candidates.values()) * 0.1 * bool(already))  # so that few rounds suffice
    largest = max((value.nbytes for value in candidates.values()), default=0)
    chosen, freed = set(), -largest * (not already)
    for key in sorted(candidates, key=lambda key: -candidates[key].nbytes):
        if freed < wanted and candidates[key].nbytes > max(plan.system.tiles * 16, largest / 64):
            chosen.add(key)
            freed += candidates[key].nbytes
    return frozenset(chosen)
