"""Each setting of a `config.json` is followed as `transformers` follows it, or is refused by its name."""

import dataclasses
import importlib
import json

import jax
import numpy as np
import pytest

from ipujax import data, models
from ipujax.models.registry import FAMILIES

pytestmark = pytest.mark.transformers

TRANSFORMERS = {family.model_type: family for family in FAMILIES.values() if family.model_type}
# What changes no logit of a head that we offer, or is read by a family's code and tested below.
OTHER_FIELDS = {
    "initializer_range", "initializer_cutoff_factor", "use_cache", "pretraining_tp",
    "sinusoidal_pos_embds", "deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index",
    "summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels",
    "rope_parameters", "layer_types", "max_window_layers", "sliding_window", "summary_first_dropout",
    "reorder_and_upcast_attn",
}  # fmt: skip
SIZES = dict(vocab_size=30, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, pad_token_id=1)
SIZES |= dict(max_position_embeddings=160, bos_token_id=2, eos_token_id=3)
OWN_SIZES = {
    "distilbert": dict(hidden_dim=12),
    "gpt2": {},
    "gptj": dict(rotary_dim=4),
    "modernbert": dict(intermediate_size=12, cls_token_id=2, sep_token_id=3),
    "qwen2": dict(intermediate_size=12, num_key_value_heads=1),
}
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
# Long enough for MPNet's farthest bucket and ModernBERT's window, with the padding token inside.
TOKENS = np.random.default_rng(0).integers(1, 30, (1, 150))


@pytest.fixture(scope="module")
def transformers():
    return importlib.import_module("transformers")


@pytest.mark.parametrize("model_type", TRANSFORMERS)
def test_every_field_that_transformers_declares_is_accounted_for(model_type, transformers):
    spelling, config = TRANSFORMERS[model_type].config_spelling, transformers.AutoConfig.for_model(model_type)
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = {f.name for f in dataclasses.fields(config) if not f.name.endswith("_token_id")} - common
    assert fields - OTHER_FIELDS <= {*spelling.keys.values(), *spelling.fixed}
    assert spelling.aliases == config.attribute_map


@pytest.mark.parametrize("model_type", TRANSFORMERS)
def test_absent_keys_mean_what_they_do_in_transformers(model_type, transformers, tmp_path):
    family, config = TRANSFORMERS[model_type], transformers.AutoConfig.for_model(model_type)
    config.save_pretrained(tmp_path)
    full = family.config_settings(family.load_config(tmp_path))
    least = {"model_type": model_type, family.config_spelling.keys["hidden"]: config.hidden_size}
    (tmp_path / "config.json").write_text(json.dumps(least))
    assert family.config_settings(family.load_config(tmp_path)).items() <= full.items()


@pytest.mark.parametrize(
    ("model_type", "built", "edited"),
    [
        ("roberta", {}, {}),
        ("mpnet", {}, dict(pad_token_id=0)),
        ("distilbert", {}, dict(num_attention_heads=4)),
        ("modernbert", BIASES | dict(classifier_activation="silu", norm_eps=0.1), {}),
        ("modernbert", {}, dict(layer_types=["sliding_attention", "full_attention"], sliding_window=3)),
        (
            "modernbert",
            {},
            dict(layer_types=None, rope_parameters=None, global_attn_every_n_layers=2, local_attention=7)
            | dict(global_rope_theta=50.0, local_rope_theta=5.0),
        ),
        (
            "modernbert",
            {},
            dict(rope_parameters={"full_attention": {"rope_theta": 9.0}}, global_rope_theta=50.0),
        ),
        ("gpt2", {}, dict(num_attention_heads=4, num_hidden_layers=1)),
        ("gptj", {}, dict(num_attention_heads=4)),
        (
            "llama",
            {},
            dict(rope_scaling=LLAMA3 | {"original_max_position_embeddings": 16}, rope_theta=500.0)
            | dict(original_max_position_embeddings=48),
        ),
        ("qwen2", {}, dict(sliding_window=4)),
    ],
)
def test_a_setting_is_followed(model_type, built, edited, transformers, tmp_path):
    torch, family = importlib.import_module("torch"), TRANSFORMERS[model_type]
    auto, module = {
        "clm": (transformers.AutoModelForCausalLM, models.Decoder),
        "mlm": (transformers.AutoModelForMaskedLM, models.BertMaskedLM),
    }[family.tasks[0]]

    def their_logits(folder):
        return auto.from_pretrained(folder).requires_grad_(False)(torch.tensor(TOKENS)).logits.numpy()

    torch.manual_seed(0)
    sizes = SIZES | OWN_SIZES.get(model_type, dict(intermediate_size=12))
    theirs = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes | built))
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edited))
    expected = their_logits(tmp_path)

    model, batch = module(family.load_config(tmp_path)), {"tokens": TOKENS}
    params = family.load_params(tmp_path, jax.eval_shape(model.init, jax.random.key(0), batch)["params"])
    np.testing.assert_allclose(jax.jit(model.apply)({"params": params}, batch), expected, atol=2e-4)
    family.save(tmp_path / "ours", model.config, params)
    np.testing.assert_allclose(their_logits(tmp_path / "ours"), expected, atol=1e-5)


def test_a_published_mpnet_gives_the_same_states(transformers):
    name, texts = (
        "sentence-transformers/all-mpnet-base-v2",
        ["The kettle is hot, and the tea is not yet made."],
    )
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state.detach()
    batch, _ = data.encode_texts(data.Tokenizer.load(name), texts, 24)
    model = models.Bert(models.load_bert_config(name))
    params = models.load_bert_params(name, jax.eval_shape(model.init, jax.random.key(0), batch)["params"])
    states = jax.jit(model.apply)({"params": params}, batch)
    np.testing.assert_allclose(states[:, : expected.shape[1]], expected, atol=1e-4)
