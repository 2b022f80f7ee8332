"""From a job to a `Plan`, for every transform.

partition/   across IPUs: a job becomes sections with ports
residency/   across memories: what is streamed, and its copies
tiles/       on one IPU: a section becomes supersteps with exchanges
assemble     the passes in order, then memory and time
fit          the search for decisions under which the plan fits
verify       the check of the plan that wins
"""

from ipujax.plan.fit import fitted
from ipujax.plan.partition.job import Job
from ipujax.plan.plan import Plan
from ipujax.plan.verify import verify_plan

__all__ = ["Plan", "make_plan"]


def make_plan(job: Job) -> Plan:
    plan = fitted(job)
    verify_plan(plan)
    return plan
