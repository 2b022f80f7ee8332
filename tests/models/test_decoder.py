import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ipujax.models import Decoder, DecoderConfig, export_decoder, load_decoder_config, load_decoder_params
from ipujax.models.text.decoder import RotaryScaling
from ipujax.reading import DataError
from ipujax.train import RunConfig, decoding

SIZES = dict(vocab_size=50, layers=2, hidden=32, heads=4, intermediate=48, max_positions=16, end_ids=(3,))
CONFIGS = {
    "gpt2": DecoderConfig.preset("gpt2", **SIZES),
    "gptj": DecoderConfig.preset("gptj-6b", **SIZES, rotary_width=4),
    "llama": DecoderConfig.preset(
        "llama-7b", **SIZES, key_heads=2, head_width=6, rotary_scaling=RotaryScaling(4.0, 8, 0.5, 2.0)
    ),
    "qwen2": DecoderConfig.preset("qwen2-7b", **SIZES, key_heads=1, tied=True),
}
TOKENS = np.random.default_rng(0).integers(50, size=(2, 7), dtype=np.int32)


def random_params(model):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), {"tokens": TOKENS})["params"]
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), shapes)


@pytest.mark.parametrize("family", CONFIGS)
def test_cached_decoding_gives_the_logits_of_a_whole_pass(family):
    model = Decoder(CONFIGS[family])
    apply, variables = jax.jit(model.apply), {"params": random_params(model)}
    whole = apply(variables, {"tokens": TOKENS})
    # The second row comes two slots late, after padding, and the cache starts full of rubbish.
    tokens = np.stack([TOKENS[0], np.roll(TOKENS[1], 2)])
    positions = np.maximum(np.arange(7) - np.array([[0], [2]]), 0)
    cache = jax.tree.map(lambda x: jnp.full(x.shape, 9, x.dtype), model.config.cache_shapes(2, 9))
    for start, stop in [(0, 4), (4, 5), (5, 6), (6, 7)]:
        piece = {"tokens": tokens[:, start:stop], "positions": positions[:, start:stop]}
        logits, cache = apply(variables, piece | {"slot": np.full(2, start)}, cache=cache)
        np.testing.assert_allclose(logits, [whole[0, stop - 1], whole[1, stop - 3]], atol=1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_an_export_loads_as_it_was(family, tmp_path):
    config = CONFIGS[family]
    params = random_params(Decoder(config))
    export_decoder(tmp_path, config, params)
    loaded = load_decoder_config(tmp_path)
    assert (loaded.groups, loaded.width) == (config.groups, config.width)
    assert loaded.replace(key_heads=config.key_heads, head_width=config.head_width) == config
    jax.tree.map(np.testing.assert_array_equal, load_decoder_params(tmp_path, params), params)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling is of type 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_parameters is of type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks original_max_position_embeddings"),
        ({"rope_scaling": {"rope_type": "linear", "factor": "2"}}, "must be positive numbers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"sliding_window": 4096}, "sliding_window is 4096"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window is True"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_chunk_size": 8}, "attention_chunk_size is 8"),
        ({"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"tie_word_embeddings": None}, "tied must be true or false"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 5}, "multiple of key_heads"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "mistral"}, "model_type is 'mistral'.*Llama"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(settings, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 64} | settings))
    with pytest.raises(DataError, match=words):
        load_decoder_config(tmp_path)


@pytest.mark.parametrize(
    ("name", "count"),
    [("gpt2-xl", 1_557_611_200), ("gptj-6b", 6_050_882_784), ("llama-7b", 6_738_415_616)],
)
def test_a_preset_has_its_published_number_of_parameters(name, count):
    def parameters(layers):
        return sum(x.size for x in jax.tree.leaves(decoding(RunConfig(model=name, layers=layers)).params))

    one = parameters(1)
    assert one + (parameters(2) - one) * (DecoderConfig.preset(name).layers - 1) == count


@pytest.mark.parametrize(("hidden", "key_heads"), [(512, 4), (768, 2), (2048, 8)])
def test_a_narrower_preset_keeps_the_key_heads_that_its_heads_can_share(hidden, key_heads):
    model = decoding(RunConfig(model="llama-70b", layers=1, hidden=hidden)).module.config
    assert (model.heads, model.key_heads) == (hidden // 128, key_heads)


def settings(file):
    return json.loads(file.read_text())


def test_an_export_keeps_the_token_ids_and_the_settings_for_generation(tmp_path):
    source, copy, params = tmp_path / "source", tmp_path / "copy", random_params(Decoder(CONFIGS["llama"]))
    export_decoder(source, CONFIGS["llama"], params)
    assert settings(source / "config.json")["bos_token_id"] is None  # not that of Llama's vocabulary
    kept = dict(bos_token_id=7, pad_token_id=8, eos_token_id=3, top_k=5)
    generation = dict(eos_token_id=[9, 3], repetition_penalty=1.2)
    (source / "config.json").write_text(json.dumps(settings(source / "config.json") | kept))
    (source / "generation_config.json").write_text(json.dumps(generation))
    config = load_decoder_config(source)
    export_decoder(copy, config, params)
    assert config.end_ids == (3, 9) and kept.items() <= settings(copy / "config.json").items()
    assert settings(copy / "generation_config.json") == generation
    export_decoder(copy, config.replace(end_ids=(4,)), params)
    assert load_decoder_config(copy).end_ids == (4,)


def test_a_tied_decoder_with_another_output_matrix_is_refused(tmp_path):
    params, file = random_params(Decoder(CONFIGS["qwen2"])), tmp_path / "model.safetensors"
    export_decoder(tmp_path, CONFIGS["qwen2"], params)
    save_file(load_file(file) | {"lm_head.weight": -params["embeddings"]["word"]}, file)
    with pytest.raises(DataError, match=r"tie_word_embeddings is true, but lm_head\.weight differs"):
        load_decoder_params(tmp_path, params)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [("gpt2", "key_heads", 2), ("gptj", "rotary_base", 50), ("llama", "rotary_width", 2)],
)
def test_an_export_that_would_compute_something_else_is_refused(family, field, value, tmp_path):
    with pytest.raises(ValueError, match=f"{field} is {value}, which a checkpoint"):
        export_decoder(tmp_path, CONFIGS[family].replace(**{field: value}), {})
