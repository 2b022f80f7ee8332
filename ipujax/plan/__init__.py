"""From a job to a `Plan`, for every transform.

shards/      across a mesh: a graph becomes what each of its IPUs runs
partition/   across IPUs: a job becomes sections with ports
residency/   across memories: what is streamed, and its copies
tiles/       on one IPU: a section becomes supersteps with exchanges
assemble     the passes in order, then memory and time
fit          the search for decisions under which the plan fits
verify       the check of the plan that wins
"""

import dataclasses
from collections.abc import Callable, Sequence

from ipujax.graph.mesh import Axes
from ipujax.plan.fit import fitted
from ipujax.plan.jobs.job import Job
from ipujax.plan.options import TooFewIpus
from ipujax.plan.plan import Plan
from ipujax.plan.sharding.meshing import described
from ipujax.plan.verify import verify_plan

__all__ = ["Plan", "make_annotated_plan", "make_plan"]


def make_plan(job: Job) -> Plan:
    plan = fitted(job)
    verify_plan(plan)
    return plan


def make_annotated_plan(meshes: Sequence[Axes], job_on: Callable[[Axes], Job]) -> Plan:
    """On the first of the meshes that a function names, or whole if the system is too small for that."""
    if not meshes:
        return make_plan(job_on(()))
    mesh, *others = meshes
    notes = [
        f"A plan has one mesh, so shardings over {described(other)} are not followed." for other in others
    ]
    try:
        plan = make_plan(job_on(mesh))
    except TooFewIpus as error:
        plan = make_plan(job_on(()))
        notes = [f"Shardings over the mesh {described(mesh)} are not followed, for lack of IPUs. {error}."]
    return dataclasses.replace(plan, notes=tuple(notes))
