"""With no verifier in the way, a wrong exchange gives a wrong result, or none."""

import collections
import contextlib

import jax
import numpy as np
import pytest
from corruptions import calls, programs, replaced, with_wrong_exchanges

from ipujax.runtime import Mode, run_program
from ipujax.runtime.strict.stores import Undelivered

# A wrong record may also ask for blocks of an impossible shape, which JAX or NumPy refuses.
STOPS = Undelivered, AssertionError, TypeError, ValueError


def sample(plan):
    """One corruption of each field, for each sort of exchange."""
    seen = set()
    for program in programs(plan):
        for index, step in enumerate(program.supersteps):
            for field, exchange, wrong in with_wrong_exchanges(step):
                key = field, exchange.name, exchange.direction, bool(step.bodies)
                # A predicate reaches every tile, whichever is the first.
                is_harmless = bool(step.bodies) and field == "target.split.first"
                is_harmless |= field == "axes"  # only a collective of shards has any
                if key not in seen and not is_harmless:
                    seen.add(key)
                    yield key, replaced(program.supersteps, index, wrong)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jit", "turns", "images"])
def test_a_corrupted_exchange_changes_the_result_or_stops_it(name):
    step, args = calls()[name]
    plan, outcomes = step.plan(*args), collections.Counter()

    def run():
        (section,) = plan.sections
        return jax.jit(lambda *xs: run_program(section.program, xs, Mode("strict")))(*jax.tree.leaves(args))

    right = run()
    for key, corruption in sample(plan):
        outcome = "stopped"
        with corruption, contextlib.suppress(*STOPS):
            is_same = all(np.allclose(a, b, rtol=1e-4, atol=0) for a, b in zip(run(), right))
            outcome = "same" if is_same else "changed"
        assert outcome != "same", key
        outcomes[outcome] += 1
    assert outcomes["stopped"] > 10
    assert outcomes["changed"] or name != "images"
