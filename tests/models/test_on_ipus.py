"""The families with operations of their own give plain JAX's gradients over a pipeline's stages."""

import jax
import numpy as np
import optax
import pytest

import ipujax
from ipujax import data, models


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"), [("mpnet-base", {}), ("modernbert-base", dict(window=4, pooling="mean"))]
)
def test_a_step_on_packed_rows_matches_plain_jax(name, fields):
    sizes = dict(vocab_size=20, layers=2, hidden=8, heads=2, intermediate=8, max_positions=16, pad_id=1)
    model = models.BertClassifier(models.family_named(name).preset(name, **sizes | fields), 3)
    rng = np.random.default_rng(0)
    batch = data.pack_sequences(list(rng.integers(1, 20, (8, 5))), 12) | {"starts": np.int32([[0, 5]] * 4)}
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)

    def loss(params, batch):
        return -jax.nn.log_softmax(model.apply({"params": params}, batch))[..., 0].mean()

    step = ipujax.train_step(loss, optax.sgd(1.0), system="bow-pod4", stages=["layer_1"], micro_batches=4)
    updated = step(params, step.init(params), batch)[0]
    expected = jax.tree.map(np.subtract, params, jax.jit(jax.grad(loss))(params, batch))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), updated, expected)
