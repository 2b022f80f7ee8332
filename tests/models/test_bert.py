"""BERT against a float64 NumPy forward pass that reads Hugging Face's files and shares no code with it."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from ipujax import data, models
from ipujax.graph.build import build_graph

CONFIG = models.BertConfig(vocab_size=23, layers=2, hidden=8, heads=2, intermediate=12, max_positions=16)
TOKENS = np.random.default_rng(0).integers(5, 23, (2, 7), dtype=np.int32)
BATCH = {"tokens": TOKENS, "types": np.int32(np.arange(14).reshape(2, 7) % 7 > 3)}


class Reference:
    def __init__(self, config_file, weights_file):
        self.config = json.loads(config_file.read_text())
        stored = load_file(weights_file)
        self.w = {k.replace(".gamma", ".weight").replace(".beta", ".bias"): v for k, v in stored.items()}

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w[f"{name}.bias"]

    def norm(self, x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * self.w[f"{name}.LayerNorm.weight"] + self.w[f"{name}.LayerNorm.bias"]

    def gelu(self, x):
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    def encode(self, tokens, types):
        tables = {"word": tokens, "position": np.arange(len(tokens)), "token_type": types}
        x = sum(np.float64(self.w[f"bert.embeddings.{k}_embeddings.weight"][i]) for k, i in tables.items())
        x = self.norm(x, "bert.embeddings")
        for i in range(self.config["num_hidden_layers"]):
            layer, heads = f"bert.encoder.layer.{i}", []
            parts = [self.linear(x, f"{layer}.attention.self.{name}") for name in ("query", "key", "value")]
            for q, k, v in zip(*(np.split(p, self.config["num_attention_heads"], 1) for p in parts)):
                scores = np.exp(q @ k.T / math.sqrt(q.shape[1]))
                heads.append(scores / scores.sum(1, keepdims=True) @ v)
            attended = self.linear(np.hstack(heads), f"{layer}.attention.output.dense")
            x = self.norm(x + attended, f"{layer}.attention.output")
            wide = self.gelu(self.linear(x, f"{layer}.intermediate.dense"))
            x = self.norm(x + self.linear(wide, f"{layer}.output.dense"), f"{layer}.output")
        return x

    def words(self, x):
        x = self.norm(
            self.gelu(self.linear(x, "cls.predictions.transform.dense")), "cls.predictions.transform"
        )
        return x @ self.w["bert.embeddings.word_embeddings.weight"].T + self.w["cls.predictions.bias"]

    def classes(self, x):
        return self.linear(np.tanh(self.linear(x[0], "bert.pooler.dense")), "classifier")

    def spans(self, x):
        return self.linear(x, "qa_outputs").T


def shapes(model, batch=BATCH):
    return jax.eval_shape(model.init, jax.random.key(0), batch)["params"]


def random_params(model, seed=0):
    """Large values everywhere: initial biases are zero and would hide a wrong name."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes(model))


def run(model, params, batch=BATCH):
    return jax.tree.map(np.asarray, jax.jit(model.apply)({"params": params}, batch))


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (models.Bert(CONFIG), lambda _, x: x),
        (models.BertMaskedLM(CONFIG), Reference.words),
        (models.BertClassifier(CONFIG, 3), Reference.classes),
        (models.BertSpanPredictor(CONFIG), Reference.spans),
    ],
)
def test_an_export_computes_what_the_model_does_and_loads_back(model, head, tmp_path):
    params = random_params(model)
    models.export_bert(tmp_path, CONFIG, params)
    reference = Reference(tmp_path / "config.json", tmp_path / "model.safetensors")
    expected = [head(reference, reference.encode(*row)) for row in zip(TOKENS, BATCH["types"])]
    outputs = run(model, params)
    np.testing.assert_allclose(
        np.stack(outputs, 1) if isinstance(outputs, tuple) else outputs, expected, atol=1e-4
    )
    assert models.load_bert_config(tmp_path) == CONFIG
    jax.tree.map(np.testing.assert_array_equal, models.load_bert_params(tmp_path, shapes(model)), params)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "size"),
    [("google/bert_uncased_L-2_H-128_A-2", "tiny"), ("google-bert/bert-base-uncased", "base")],
)
def test_pretrained_outputs(name, size):
    config = models.load_bert_config(name)
    assert config == models.BertConfig.preset(size)
    batch, _ = data.encode_texts(data.WordPiece.load(name), ["The capital of France is [MASK]."], 12)
    tokens = [101, 1996, 3007, 1997, 2605, 2003, 103, 1012, 102]
    assert batch["tokens"][0].tolist() == [*tokens, 0, 0, 0]
    model = models.BertMaskedLM(config)
    logits = run(model, models.load_bert_params(name, shapes(model, batch)), batch)
    reference = Reference(
        *(Path(hf_hub_download(name, file)) for file in ("config.json", "model.safetensors"))
    )
    np.testing.assert_allclose(logits[0, :9], reference.words(reference.encode(tokens, [0] * 9)), atol=1e-3)


def test_packing_and_padding_change_no_output():
    model = models.BertClassifier(CONFIG, 3)
    params = random_params(model)
    packed = data.pack_sequences(list(TOKENS), 16) | {"starts": np.int32([[0, 7]])}
    np.testing.assert_allclose(
        run(model, params, packed)[0], run(model, params, {"tokens": TOKENS}), atol=1e-5
    )


def test_masked_positions_select_logits():
    model, places = models.BertMaskedLM(CONFIG), np.int32([[6, 1], [0, 3]])
    params = random_params(model)
    expected = np.take_along_axis(run(model, params), places[..., None], 1)
    np.testing.assert_allclose(run(model, params, BATCH | {"masked_positions": places}), expected, atol=1e-5)


def test_pure_float16_with_remat_has_the_gradient_of_float32():
    def gradient(config, params):
        def loss(params):
            logits = models.BertMaskedLM(config).apply({"params": params}, batch)
            assert logits.dtype == config.dtype
            return -jax.nn.log_softmax(logits)[..., 1].mean()

        return jax.jit(jax.grad(loss))(params)

    # The second row is all padding.
    batch = BATCH | {"segments": np.int32([[1, 1, 1, 2, 2, 0, 0], [0] * 7])}
    half = CONFIG.replace(layers=1, dtype="float16", param_dtype="float16", remat=True)
    params = random_params(models.BertMaskedLM(half))
    narrow = gradient(half, params)
    wide = gradient(CONFIG.replace(layers=1), jax.tree.map(np.float32, params))
    assert {leaf.dtype for leaf in jax.tree.leaves(narrow)} == {jnp.dtype("float16")}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.01), narrow, wide)


@pytest.mark.parametrize(("hidden", "attention", "draws"), [(0.1, 0.0, 5), (0.0, 0.1, 2), (0.0, 0.0, 0)])
def test_the_two_dropouts_are_separate(hidden, attention, draws):
    model = models.Bert(CONFIG.replace(hidden_dropout=hidden, attention_dropout=attention))
    forward = jax.make_jaxpr(lambda p, key: model.apply({"params": p}, BATCH, True, rngs={"dropout": key}))
    nodes = build_graph(forward(shapes(model), jax.random.key(0))).nodes
    assert sum(node.name == "random_bits" for node in nodes) == draws


@pytest.mark.parametrize(
    ("size", "count"), [("tiny", 4_385_920), ("base", 109_482_240), ("large", 335_141_888)]
)
def test_presets_have_the_published_sizes(size, count):
    config = models.BertConfig.preset(size)
    params = shapes(models.BertClassifier(config, 2))
    assert sum(leaf.size for leaf in jax.tree.leaves([params["bert"], params["pooler"]])) == count
    assert params["bert"].keys() == {"embeddings", *(f"layer_{i}" for i in range(config.layers))}


def test_old_names_load_and_a_missing_head_stays_fresh(tmp_path):
    encoder = random_params(models.Bert(CONFIG))
    models.export_bert(tmp_path, CONFIG, encoder)
    file = tmp_path / "model.safetensors"
    old = {
        name.removeprefix("bert.")
        .replace("Norm.weight", "Norm.gamma")
        .replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(file).items()
    }
    save_file(old | {"classifier.bias": np.zeros(9, np.float32)}, file)
    fresh = random_params(models.BertClassifier(CONFIG, 3), seed=1)
    with pytest.warns(UserWarning, match="no values for the head"):
        loaded = models.load_bert_params(tmp_path, fresh)
    jax.tree.map(np.testing.assert_array_equal, loaded, fresh | {"bert": encoder})


def test_bad_checkpoints_are_refused(tmp_path):
    params = random_params(models.Bert(CONFIG))
    models.export_bert(tmp_path, CONFIG, params)
    with pytest.raises(data.DataError, match=r"layer\.2\..* is missing"):
        models.load_bert_params(tmp_path, shapes(models.Bert(CONFIG.replace(layers=3))))
    with pytest.raises(data.DataError, match=r"has shape \(23, 8\), and the model needs shape \(30, 8\)"):
        models.load_bert_params(tmp_path, shapes(models.Bert(CONFIG.replace(vocab_size=30))))
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(data.DataError, match="not a whole safetensors file"):
        models.load_bert_params(tmp_path, params)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(data.DataError, match="is a pickle"):
        models.load_bert_params(tmp_path, params)
    assert models.load_bert_config(tmp_path, remat=True) == CONFIG.replace(remat=True)
    (tmp_path / "config.json").write_text('{"model_type": "deberta", "hidden_size": 768}')
    with pytest.raises(data.DataError, match=r"model_type is 'deberta'.*BERT.*RoBERTa.*DistilBERT"):
        models.load_bert_config(tmp_path)
    with pytest.raises(data.DataError, match="no such folder"):
        models.load_bert_config(str(tmp_path / "absent"))


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="tiny, mini"):
        models.BertConfig.preset("huge")
    with pytest.raises(ValueError, match=r"hidden \(8\) must be a multiple of heads \(3\)"):
        CONFIG.replace(heads=3)
    with pytest.raises(ValueError, match=r"17 tokens are longer than max_positions allows \(16\)"):
        shapes(models.Bert(CONFIG), {"tokens": np.zeros((1, 17), np.int32)})
