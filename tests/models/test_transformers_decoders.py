"""Decoders against Hugging Face's `transformers`, both ways. `pytest -m transformers` runs these."""

import importlib

import jax
import numpy as np
import pytest

from ipujax import data, models
from ipujax.data.tokenizers.unigram import build_unigram

pytestmark = pytest.mark.transformers

GPT = dict(n_embd=32, n_head=4, n_layer=2, n_positions=32)
LLAMA = dict(
    hidden_size=32,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_hidden_layers=2,
    intermediate_size=48,
    max_position_embeddings=64,
)
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
CASES = [
    ("gpt2", GPT),
    ("gpt2", GPT | dict(n_inner=40, activation_function="relu", tie_word_embeddings=False)),
    ("gptj", GPT | dict(rotary_dim=4)),
    ("llama", LLAMA),
    ("llama", LLAMA | dict(head_dim=16, rope_parameters=dict(rope_type="llama3", rope_theta=50.0, **LLAMA3))),
    ("llama", LLAMA | dict(rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2.0))),
    ("qwen2", LLAMA | dict(tie_word_embeddings=True)),
]
TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))
TEXTS = ["To make tea,  first", " Schön 🙂 中文 123\n\tx", "a <s> b <|endoftext|>"]


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_logits_agree_both_ways(family, settings, tmp_path):
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.manual_seed(0)
    tokens = dict(vocab_size=50, bos_token_id=1, eos_token_id=2)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **tokens, **settings)
    ).eval()
    theirs.requires_grad_(False)
    for weight in theirs.parameters():  # biases and norms too, which start as constants
        weight.normal_(0, 0.3)
    theirs.save_pretrained(tmp_path / "theirs")
    expected = theirs(torch.tensor(TOKENS)).logits.numpy()

    model = models.Decoder(models.load_decoder_config(tmp_path / "theirs"))
    shapes = jax.eval_shape(model.init, jax.random.key(0), {"tokens": TOKENS})["params"]
    params = models.load_decoder_params(tmp_path / "theirs", shapes)
    np.testing.assert_allclose(
        jax.jit(model.apply)({"params": params}, {"tokens": TOKENS}), expected, atol=1e-4
    )

    models.export_decoder(tmp_path / "ours", model.config, params)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").requires_grad_(False)
    np.testing.assert_allclose(back(torch.tensor(TOKENS)).logits.numpy(), expected, atol=1e-5)
    assert back.config.eos_token_id == 2


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_prompts_ids_agree(name, tmp_path):
    load = importlib.import_module("transformers").AutoTokenizer.from_pretrained
    ours = data.Tokenizer.load(name)
    ours.save(tmp_path)
    ids = [part.tolist() for part in ours.encode_prompts(TEXTS)]
    assert ids == load(name)(TEXTS)["input_ids"] == load(tmp_path)(TEXTS)["input_ids"]


@pytest.mark.parametrize("build", [build_unigram, data.WordPiece.build])
def test_a_built_vocabulary_prompts_alike(build, tmp_path):
    ours = build(TEXTS, 600)
    ours.for_prompts().save(tmp_path)
    theirs = importlib.import_module("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXTS)["input_ids"] == [ids.tolist() for ids in ours.encode_prompts(TEXTS)]
