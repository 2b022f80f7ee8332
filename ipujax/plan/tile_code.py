"""Plan hand-written tile code: one tile's program, with its collectives as exchanges."""

import numpy as np

from ipujax.graph.ir import Graph
from ipujax.plan.options import Options, tightened
from ipujax.plan.plan import Plan, Section
from ipujax.plan.tiles.memory import Memory, code_buffers, tensor_buffers
from ipujax.plan.tiles.supersteps import Tiler
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.verify import verify_program


def plan_tile_code(graph: Graph, options: Options, tiles: int) -> Plan:
    """`graph` is what each of the first `tiles` tiles runs."""

    def attempt(proportions: tuple[float, ...]) -> Plan:
        program = Tiler(
            Target(options.system, proportions, options.partials, collective_tiles=tiles)
        ).program(graph)
        verify_program(program)
        buffers = [b._replace(tiles=tiles) for b in tensor_buffers(program) + code_buffers([program], 1)]
        memory, counts = Memory(buffers, 1, options.system.tiles), program.work_by_ipu(1)[None]
        sections = (Section(f"each of {tiles} tiles", program),)
        return Plan(options, sections, memory, counts, np.ones(1), proportions, (0,), tiles * program.flops())

    return tightened(attempt, lambda plan: plan.excess_bytes, options, 1)
