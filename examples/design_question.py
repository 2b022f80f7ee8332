"""How should a fixed budget be divided between the exchange and the matrix units, for BERT?

    python examples/design_question.py

A plan's time is differentiable in every rate of its system, so gradient descent can answer. New rates change
which splits are best, so descent alternates with planning. All times are modeled.

The cost model is this example's assumption: each rate is proportional to what is spent on it, and a Bow
spends a quarter of the budget for the two on its exchange.
"""

import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.models import Bert, BertConfig

BOW, BOW_SHARE = ipujax.system("bow"), 0.25


def design(share: float | jax.Array) -> ipujax.System:
    """The chip that spends this share of the budget on its exchange."""
    exchange, matmul = share / BOW_SHARE, (1 - share) / (1 - BOW_SHARE)
    return BOW.replace(
        exchange_bytes_per_cycle=BOW.exchange_bytes_per_cycle * exchange,
        float16_macs_per_cycle=BOW.float16_macs_per_cycle * matmul,
    )


def plan_bert(config: BertConfig, rows: int, system: ipujax.System) -> ipujax.Plan:
    """Inference on sequences of 128 tokens, from shapes alone."""
    model, batch = Bert(config), {"tokens": jax.ShapeDtypeStruct((rows, 128), jnp.int32)}
    params = jax.eval_shape(model.init, jax.random.key(0), batch)
    return ipujax.jit(model.apply, system=system, partials="float16").plan(params, batch)


def descend(plan: ipujax.Plan, share: float) -> float:
    """The best share for one plan. Descent is on its logit, which keeps it between 0 and 1."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 200))
    slope = jax.grad(lambda logit: jnp.log(plan.step_seconds(design(jax.nn.sigmoid(logit)))))

    def step(_: int, carry: tuple) -> tuple:
        change, state = optimizer.update(slope(carry[0]), carry[1])
        return carry[0] + change, state

    logit = jax.scipy.special.logit(jnp.float32(share))
    return float(jax.nn.sigmoid(jax.lax.fori_loop(0, 200, step, (logit, optimizer.init(logit)))[0]))


def best_design(config: BertConfig, rows: int, rounds: int = 3) -> tuple[float, float]:
    """The best share found, and its time over a Bow's."""
    share, plan = BOW_SHARE, plan_bert(config, rows, BOW)
    bow_seconds = plan.step_seconds()
    for _ in range(rounds):
        share = descend(plan, share)
        plan = plan_bert(config, rows, design(share))
    return share, plan.step_seconds() / bow_seconds


if __name__ == "__main__":
    base = BertConfig.preset("base", dtype="float16", param_dtype="float16")
    for rows in (1, 32):
        share, time = best_design(base, rows)
        chip = design(share)
        print(
            f"BERT-Base, batch {rows}: spend {share:.0%} on the exchange, for "
            f"{chip.exchange_bytes_per_cycle:.1f} B and {chip.float16_macs_per_cycle:.0f} MACs a cycle. "
            f"The modeled time is {time:.1%} of a Bow's."
        )
