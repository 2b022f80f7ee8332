"""The planner turns the job of any transform into a `Plan`.

passes.py    the passes, in order
fit.py       the search for decisions under which the plan fits
verify/      the checks of the plan that wins
jobs/        what each transform asks for
sharding/    across a mesh: a graph becomes what each of its IPUs runs
stages/      across IPUs: where a function is cut
pipeline/    stages become tasks, followed by the update
offload/     what lives in Streaming Memory, and its copies
tiles/       on one IPU: a graph becomes supersteps with exchanges
"""

import dataclasses
from collections.abc import Callable, Sequence

from ipujax.graph.mesh import Axes, ipus_along
from ipujax.options import Options, TooFewIpus
from ipujax.plan.fit import fitted
from ipujax.plan.jobs.job import Job
from ipujax.plan.plan import Plan
from ipujax.plan.sharding.meshing import described
from ipujax.plan.verify import verify_plan

__all__ = ["Plan", "followed_mesh", "make_plan"]


def make_plan(meshes: Sequence[Axes], job_on: Callable[[Axes], Job]) -> Plan:
    """Plan on the first mesh that a function names, or without one if the system is too small for that."""
    mesh, *others = meshes or [()]
    notes = [f"A plan has one mesh, so shardings over {described(each)} are not followed." for each in others]
    try:
        plan = fitted(job_on(mesh))
    except TooFewIpus as error:
        if not mesh:
            raise
        plan = fitted(job_on(()))
        notes = [f"Shardings over the mesh {described(mesh)} are not followed, for lack of IPUs. {error}."]
    verify_plan(plan)
    return dataclasses.replace(plan, notes=tuple(notes))


def followed_mesh(meshes: Sequence[Axes], options: Options) -> Axes:
    """Return the first mesh that a function names, if every replica has enough IPUs for it."""
    is_large_enough = meshes and ipus_along(meshes[0]) * options.replicas <= options.system.ipus
    return meshes[0] if is_large_enough else ()
