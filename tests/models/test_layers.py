import jax
import numpy as np
import pytest

from ipujax import models
from ipujax.models.text.transformer import Block

SIZES = {"vocab_size": 23, "layers": 3, "hidden": 8, "heads": 2, "intermediate": 12, "max_positions": 16}
BATCH = {"tokens": np.arange(14, dtype=np.int32).reshape(2, 7)}


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(
    ("module", "config"), [(models.BertMaskedLM, models.BertConfig), (models.Decoder, models.DecoderConfig)]
)
def test_a_layer_is_traced_once(module, config, remat, monkeypatch):
    model, feed_forward, calls = module(config(**SIZES, remat=remat)), Block.feed_forward, []
    monkeypatch.setattr(Block, "feed_forward", lambda *a, **k: calls.append(1) or feed_forward(*a, **k))
    variables = jax.eval_shape(model.init, jax.random.key(0), BATCH)
    jax.eval_shape(lambda v: model.apply(v, BATCH, True, rngs={"dropout": jax.random.key(1)}), variables)
    assert len(calls) == 2  # for `init`, and for `apply`


def test_each_layer_draws_its_own_weights_and_its_own_dropout(monkeypatch):
    model = models.Bert(models.BertConfig(**SIZES, hidden_dropout=0.5, attention_dropout=0.0))
    variables = jax.jit(model.init)(jax.random.key(0), BATCH)
    kernels = {variables["params"][f"layer_{i}"]["expand"]["kernel"].tobytes() for i in range(3)}
    assert len(kernels) == 3

    dropout, masks = Block.dropout, []

    def recorded(*args):
        dropped = dropout(*args)
        jax.debug.callback(lambda mask: masks.append(np.asarray(mask).tobytes()), dropped == 0)
        return dropped

    monkeypatch.setattr(Block, "dropout", recorded)
    jax.jit(lambda v: model.apply(v, BATCH, True, rngs={"dropout": jax.random.key(1)}))(variables)
    jax.effects_barrier()
    assert len(set(masks)) == 1 + 2 * 3
