"""A graph convolutional network in plain Flax, on a virtual IPU. Only `ipujax.jit` differs from ordinary JAX.

python training/train_gcn.py [GRAPH] [--steps N]
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from tqdm import trange

import ipujax
from ipujax import data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("graph", nargs="?", help="with train and test nodes; by default, a generated one")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

graph = (data.read_graphs(args.graph) if args.graph else data.community_graph()).normalized()
inputs = jax.device_put((graph.nodes, graph.senders, graph.receivers))
train, test = graph.splits["train"], graph.splits["test"]


class GCN(nn.Module):
    """Kipf and Welling, 2017."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(
        self, x: jax.Array, senders: jax.Array, receivers: jax.Array, train: bool = False
    ) -> jax.Array:
        scale = jax.lax.rsqrt(1 + jax.ops.segment_sum(jnp.ones(len(senders)), receivers, len(x)))[:, None]
        for i, width in enumerate(self.widths):
            x = nn.Dropout(0.5, deterministic=not train)(nn.relu(x) if i else x)
            x = nn.Dense(width, use_bias=False)(x) * scale
            x = (x + jax.ops.segment_sum(x[senders], receivers, len(x))) * scale
        return x


@ipujax.jit(system="bow")  # in place of jax.jit
def step(state: TrainState, inputs: tuple, key: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: dict) -> jax.Array:
        logits = state.apply_fn(
            params, *inputs, train=True, rngs={"dropout": jax.random.fold_in(key, state.step)}
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits[train], graph.labels[train]).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


model, key = GCN((16, len(graph.classes))), jax.random.key(0)
optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.01))
state = TrainState.create(apply_fn=model.apply, params=jax.jit(model.init)(key, *inputs), tx=optimizer)
for _ in (bar := trange(args.steps)):
    state, loss = step(state, inputs, key)
    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)

print(step.report(state, inputs, key))
predicted = ipujax.jit(model.apply)(state.params, *inputs).argmax(-1)
print(f"test accuracy {(predicted[test] == graph.labels[test]).mean():.3f}")
