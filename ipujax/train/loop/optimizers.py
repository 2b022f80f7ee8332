"""Learning-rate schedules and optimizers that also work on float16 parameters.

Adam's second moment and epsilon, and LAMB's norms, lie outside float16's range. So, as in Graphcore's
"16.16" configurations, moments and the arithmetic of an update are float32 while weights and gradients
are not. There is no master copy: the new weight is narrowed once, and that is where stochastic
rounding saves an update smaller than half a unit in the last place.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ipujax.train.config import RunConfig

SGD_MOMENTUM = 0.9
EPSILONS = {"adamw": 1e-8, "adam": 1e-8, "lamb": 1e-6}  # the defaults of Optax


def learning_rate(config: RunConfig, steps: int) -> optax.Schedule:
    """Return a schedule that rises over the `warmup` share of the steps, and then decays."""
    peak = config.need("learning_rate")
    rising = min(round(config.need("warmup") * steps), steps - 1)
    decay = {
        "constant": optax.constant_schedule(peak),
        "linear": optax.linear_schedule(peak, 0.0, steps - rising),
        "cosine": optax.cosine_decay_schedule(peak, steps - rising),
    }[config.need("decay")]
    if not rising:
        return decay
    # The rise starts above zero, so that the first update is not wasted.
    return optax.join_schedules([optax.linear_schedule(peak / (rising + 1), peak, rising), decay], [rising])


def optimizer(config: RunConfig, steps: int) -> optax.GradientTransformation:
    """Return the optimizer. Its state has one structure at any rates, so a resumed run may change them."""
    rate, decay = learning_rate(config, steps), config.need("weight_decay")
    l2 = optax.add_decayed_weights(decay, _matrices)
    update = {
        "adamw": optax.adamw(rate, eps=EPSILONS["adamw"], weight_decay=decay, mask=_matrices),
        "lamb": optax.lamb(rate, eps=EPSILONS["lamb"], weight_decay=decay, mask=_matrices),
        "adam": optax.chain(l2, optax.adam(rate, eps=EPSILONS["adam"])),
        "sgd": optax.chain(l2, optax.sgd(rate, SGD_MOMENTUM)),
    }[config.need("optimizer")]
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return _in_float32(optax.chain(clip, update))


def _matrices(params: Any) -> Any:
    """Mark the parameters that decay, which are all but the biases and the norms' scales."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def wide(tree: Any) -> Any:
        return optax.tree.cast(tree, jnp.float32)

    return optax.GradientTransformation(
        lambda params: inner.init(wide(params)),
        lambda updates, state, params=None: inner.update(wide(updates), state, wide(params)),
    )
