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
    return _in_float32(optax.chain(clip, _by_layer(update)))


def _matrices(params: Any) -> Any:
    """Mark the parameters that decay, which are all but the biases and the norms' scales."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _by_layer(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Update each layer in a call of one `jax.jit`, so that equal layers are traced once.

    No parameter's update may depend on another's, as it would through a global norm.
    """
    init_module, update_module = jax.jit(inner.init), jax.jit(inner.update)

    def init(params: Any) -> Any:
        if not _holds_layers(params):
            return init_module(params)
        return _joined({name: init(module) for name, module in params.items()}, inner.init({}))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not _holds_layers(params):
            return update_module(updates, state, params)
        changes, states = {}, {}
        for name, module in params.items():
            changes[name], states[name] = update(updates[name], _state_of(name, state), module)
        return changes, _joined(states, state)

    return optax.GradientTransformation(init, update)


def _holds_layers(params: Any) -> bool:
    return _is_module(params) and ("layer_1" in params or any(map(_holds_layers, params.values())))


def _state_of(name: str, state: Any) -> Any:
    """Return the optimizer's state for one module."""
    return jax.tree.map(lambda part: part[name] if _is_module(part) else part, state, is_leaf=_is_module)


def _joined(states: dict[str, Any], like: Any) -> Any:
    """Return one state for the modules that have these. They have all counted the same steps."""

    def join(part: Any, *of_modules: Any) -> Any:
        return dict(zip(states, of_modules)) if _is_module(part) else of_modules[0]

    return jax.tree.map(join, like, *states.values(), is_leaf=_is_module)


def _is_module(tree: Any) -> bool:
    return isinstance(tree, dict)


def _in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def wide(tree: Any) -> Any:
        return optax.tree.cast(tree, jnp.float32)

    return optax.GradientTransformation(
        lambda params: inner.init(wide(params)),
        lambda updates, state, params=None: inner.update(wide(updates), state, wide(params)),
    )
