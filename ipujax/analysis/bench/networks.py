"""Build the calls that the benchmarks price, each as a function and the shapes of its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipujax.train import RunConfig
from ipujax.train.objective import Objective
from ipujax.train.tasks.registry import resolve

# Packs of 32 molecules.
GIN = RunConfig(
    model="gin", task="graph", layers=5, hidden=256, outputs=2, node_features=16, precision="float16",
    pack_graphs=32, pack_nodes=1024, pack_edges=2304,
)  # fmt: skip


class ShapedCall(NamedTuple):
    """This is a function with the shapes of its arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]  # the weights come first

    @property
    def weight_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.args[0]))


def bert(size: str, **fields: Any) -> RunConfig:
    """Return a float16 classifier of 128 tokens."""
    defaults: dict[str, Any] = dict(model=f"bert-{size}", task="classification", precision="float16")
    return RunConfig(**defaults | fields)


def inference(config: RunConfig, rows: int) -> ShapedCall:
    """Return a model's forward pass on so many rows."""
    objective = Objective(resolve(config))

    def predict(params: Any, batch: Any) -> Any:
        return objective.module.apply({"params": params}, batch)

    return ShapedCall(predict, (objective.param_shapes(), objective.batch_shapes(rows)))


def gradient(config: RunConfig, rows: int) -> ShapedCall:
    """Return the gradient of a model's loss on so many rows."""
    objective = Objective(resolve(config))
    return ShapedCall(jax.grad(objective.loss), (objective.param_shapes(), objective.batch_shapes(rows)))


def lstm(width: int, steps: int, rows: int) -> ShapedCall:
    """Return inference by one float16 layer."""

    def predict(params: Any, inputs: jax.Array) -> jax.Array:
        def step(state: tuple[jax.Array, jax.Array], projected: jax.Array) -> Any:
            output, cell = state
            keep, admit, show, new = jnp.split(projected + output @ params["recurrent"], 4, -1)
            cell = nn.sigmoid(keep) * cell + nn.sigmoid(admit) * jnp.tanh(new)
            output = nn.sigmoid(show) * jnp.tanh(cell)
            return (output, cell), output

        start = jnp.zeros_like(inputs[0])
        return jax.lax.scan(step, (start, start), inputs @ params["input"])[1]

    weight = jax.ShapeDtypeStruct((width, 4 * width), jnp.float16)
    inputs = jax.ShapeDtypeStruct((steps, rows, width), jnp.float16)
    return ShapedCall(predict, ({"input": weight, "recurrent": weight}, inputs))


def embedding_bags(table_rows: int, width: int, bags: int, lookups: int) -> ShapedCall:
    """Return sums of a float16 table's rows, as a recommender takes them."""
    table = jax.ShapeDtypeStruct((table_rows, width), jnp.float16)
    return ShapedCall(
        lambda table, ids: table[ids].sum(1), (table, jax.ShapeDtypeStruct((bags, lookups), jnp.int32))
    )
