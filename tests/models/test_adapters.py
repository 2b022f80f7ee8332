"""A model with adapters computes what the plain model does with the merged weights."""

import jax
import numpy as np
import pytest

from ipujax.models.registry import FAMILIES
from ipujax.models.text import adapters
from ipujax.models.weights import flattened
from ipujax.train import RunConfig

TRANSFORMERS = {family.model_type: family for family in FAMILIES.values() if family.model_type}
SIZES = dict(layers=1, hidden=256, heads=4, intermediate=8, vocab_size=16, max_positions=16)
BATCH = {"tokens": np.arange(2, 14).reshape(2, 6)}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_saved_model_has_its_adapters_merged_in(name, tmp_path):
    family, rng = TRANSFORMERS[name], np.random.default_rng(0)
    preset = next(iter(family.presets.values()), {})
    config = family.config_class(**{"family": name, **preset, **SIZES})
    run = RunConfig(task=family.tasks[0])
    plain, adapted = (family.module(config.replace(lora_rank=rank), run) for rank in (None, 2))
    like, shapes = (jax.eval_shape(m.init, jax.random.key(0), BATCH)["params"] for m in (plain, adapted))
    kernels = [path for path in flattened(like) if "layer_0" in path and path.endswith("kernel")]
    factors = {path.replace("kernel", factor) for path in kernels for factor in ("lora_a", "lora_b")}
    assert set(filter(adapters.is_factor, flattened(shapes))) == factors

    params = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(x.dtype), shapes)
    family.save(tmp_path, config, params)
    merged = family.load_params(tmp_path, like)

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def logits(merged, params):
        return plain.apply({"params": merged}, BATCH), adapted.apply({"params": params}, BATCH)

    np.testing.assert_allclose(*logits(merged, params), atol=1e-4)
