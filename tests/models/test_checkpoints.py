"""Each family goes out and comes back, from files as they are published, and a head keeps its meaning."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ipujax import data, models

CONFIG = models.BertConfig(vocab_size=23, layers=1, hidden=8, heads=2, intermediate=12, max_positions=16)
BATCH = {"tokens": np.random.default_rng(0).integers(5, 23, (2, 7), dtype=np.int32)}


def shapes(model, batch=BATCH):
    return jax.eval_shape(model.init, jax.random.key(0), batch)["params"]


def random_params(model, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes(model))


def exported(folder, model, classes=()):
    params = random_params(model)
    models.export_bert(folder, model.config, params, classes)
    return params


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_equal(got, expected):
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"])
@pytest.mark.parametrize(
    ("task", "build"),
    [
        (None, models.Bert),
        ("mlm", models.BertMaskedLM),
        ("classification", lambda config: models.BertClassifier(config, 3)),
        ("regression", lambda config: models.BertClassifier(config, 1)),
        ("tagging", lambda config: models.BertTagger(config, 3)),
        ("span", models.BertSpanPredictor),
    ],
)
def test_every_family_and_head_comes_back(family, task, build, tmp_path):
    model = build(CONFIG.replace(family=family, pad_id=1, activation="gelu_tanh"))
    params = exported(tmp_path, model)
    assert models.load_bert_config(tmp_path) == model.config and models.load_head(tmp_path).task == task
    assert_equal(models.load_bert_params(tmp_path, shapes(model)), params)


def test_roberta_starts_its_positions_after_the_padding_id():
    model = models.Bert(CONFIG.replace(family="roberta", pad_id=1))
    params = random_params(model)
    shifted = params["embeddings"] | {"position": np.roll(params["embeddings"]["position"], -2, 0)}
    expected = models.Bert(CONFIG).apply({"params": params | {"embeddings": shifted}}, BATCH)
    np.testing.assert_allclose(model.apply({"params": params}, BATCH), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"15 tokens are longer than max_positions allows \(14\)"):
        shapes(model, {"tokens": np.zeros((1, 15), np.int32)})


def test_the_vendors_options_compute_the_same_and_share_checkpoints(tmp_path):
    plain = models.Bert(CONFIG)
    params = exported(tmp_path, plain)
    fused = models.Bert(CONFIG.replace(fused_qkv=True, float32_norms=False, activation="gelu_tanh"))
    loaded = models.load_bert_params(tmp_path, shapes(fused))
    expected = plain.apply({"params": params}, BATCH)
    np.testing.assert_allclose(fused.apply({"params": loaded}, BATCH), expected, atol=2e-3)
    models.export_bert(tmp_path, fused.config, loaded)
    assert_equal(models.load_bert_params(tmp_path, shapes(plain)), params)


def test_float16_norms_survive_a_constant_row():
    model = models.Bert(CONFIG.replace(float32_norms=False, dtype="float16", param_dtype="float16"))
    zeros = jax.tree.map(np.zeros_like, random_params(model))
    assert np.isfinite(model.apply({"params": zeros}, BATCH)).all()


def test_shards_in_bfloat16_that_keep_the_other_of_two_tied_tensors(tmp_path):
    model = models.BertMaskedLM(CONFIG)
    params = exported(tmp_path, model)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    tensors["cls.predictions.decoder.weight"] = tensors.pop("bert.embeddings.word_embeddings.weight")
    places = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file(
            {n: t.astype(jnp.bfloat16) for n, t in tensors.items() if places[n] == shard}, tmp_path / shard
        )
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), params)
    assert_equal(models.load_bert_params(tmp_path, shapes(model)), rounded)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(data.DataError, match=r"has no model-1\.safetensors"):
        models.load_bert_params(tmp_path, params)
    index.write_text(json.dumps({"weight_map": {"a": "../model-0.safetensors"}}))
    with pytest.raises(data.DataError, match="a file in the same folder"):
        models.load_bert_params(tmp_path, params)


@pytest.mark.filterwarnings("ignore:.*no values for the head")
@pytest.mark.parametrize(
    ("stored", "classes", "outputs"),
    [
        (["warm", "hot", "cold"], ["cold", "hot", "warm"], [2, 1, 0]),
        (["NEG", "MID", "POS"], ["new", "pos"], [None, 2]),
        ([], ["0", "1", "2"], [0, 1, 2]),
        ([], ["a", "b", "c"], [None] * 3),
        (["NEG", "MID", "POS"], ["0", "1", "2"], [None] * 3),
        (["a", "b", "c"], ["A", "a"], [None, 0]),
    ],
)
def test_each_class_takes_the_output_of_its_name_or_stays_fresh(stored, classes, outputs, tmp_path):
    old = exported(tmp_path, models.BertClassifier(CONFIG, 3), stored)["classifier"]
    fresh = random_params(models.BertClassifier(CONFIG, len(classes)), seed=1)
    new = models.load_bert_params(tmp_path, fresh, classes)["classifier"]
    for index, output in enumerate(outputs):
        source, column = (fresh["classifier"], index) if output is None else (old, output)
        assert_equal([leaf[..., index] for leaf in new.values()], [source[k][..., column] for k in new])


def test_a_tagger_is_not_taken_for_a_classifier(tmp_path):
    exported(tmp_path, models.BertTagger(CONFIG, 3))
    model = models.BertClassifier(CONFIG, 3)
    fresh = random_params(model, seed=1)
    with pytest.warns(UserWarning, match="no values for the head's classifier, pooler"):
        assert_equal(models.load_bert_params(tmp_path, fresh)["classifier"], fresh["classifier"])
    with pytest.raises(data.DataError, match=r"classifier\.bias is missing"):
        models.load_bert_params(tmp_path, shapes(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "mish"}, "hidden_act is 'mish', and those that work are gelu"),
        ({"position_embedding_type": "relative_key"}, "only 'absolute' is supported"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"is_causal": True}, "is_causal is True"),
        ({"pruned_heads": {"0": [1]}}, "has a pruned_heads"),
        ({"transformers_weights": "other.safetensors"}, "has a transformers_weights"),
        (
            {"model_type": "mpnet", "relative_attention_num_buckets": 64},
            "relative_attention_num_buckets is 64",
        ),
        ({"model_type": "modernbert", "decoder_bias": False}, "decoder_bias is False"),
        ({"model_type": "modernbert", "layer_types": ["full_attention"] * 2}, "layer_types must be"),
        (
            {"model_type": "modernbert", "rope_parameters": {"full_attention": {"rope_type": "yarn"}}},
            "rope_parameters is",
        ),
        ({"pad_token_id": -1}, "pad_id must be an integer from 0"),
    ],
)
def test_what_the_encoder_does_not_compute_is_refused(changes, cause, tmp_path):
    exported(tmp_path, models.Bert(CONFIG))
    change_config(tmp_path, **changes)
    with pytest.raises(data.DataError, match=cause):
        models.load_bert_config(tmp_path)


def test_a_tagger_of_two_classes_is_not_taken_for_a_span_predictor_of_the_same_tensors(tmp_path):
    config = models.family_named("modernbert-base").preset(
        "modernbert-base", vocab_size=23, layers=1, hidden=8, heads=2
    )
    exported(tmp_path, models.BertTagger(config, 2))
    with pytest.raises(data.DataError, match=r"classifier\.bias is missing"):
        models.load_bert_params(tmp_path, shapes(models.BertSpanPredictor(config)))


def test_tied_tensors_that_differ_are_followed_or_refused(tmp_path):
    model, file = models.BertMaskedLM(CONFIG), tmp_path / "model.safetensors"
    words = exported(tmp_path, model)["bert"]["embeddings"]["word"]
    bias = np.arange(23, dtype=np.float32)
    save_file(
        load_file(file) | {"cls.predictions.decoder.bias": bias, "cls.predictions.decoder.weight": words},
        file,
    )
    assert_equal(models.load_bert_params(tmp_path, shapes(model))["vocab_bias"], bias)
    save_file(load_file(file) | {"cls.predictions.decoder.weight": -words}, file)
    with pytest.raises(
        data.DataError, match=r"tie_word_embeddings is true, but cls\.predictions\.decoder\.weight"
    ):
        models.load_bert_params(tmp_path, shapes(model))
    models.load_bert_params(tmp_path, shapes(models.Bert(CONFIG)))  # it has no use for that matrix


@pytest.mark.parametrize(
    ("family", "key", "build"),
    [
        ("bert", "classifier_dropout", lambda config: models.BertTagger(config, 2)),
        ("distilbert", "seq_classif_dropout", lambda config: models.BertClassifier(config, 2)),
        ("distilbert", "qa_dropout", models.BertSpanPredictor),
    ],
)
def test_a_heads_own_dropout_is_followed_until_the_run_sets_another(family, key, build, tmp_path):
    def draws(config):
        model = build(config)
        forward = jax.make_jaxpr(
            lambda p, key: model.apply({"params": p}, BATCH, True, rngs={"dropout": key})
        )
        return str(forward(shapes(model), jax.random.key(0))).count("name=_bernoulli")

    exported(tmp_path, build(CONFIG.replace(family=family, hidden_dropout=0.0, attention_dropout=0.0)))
    assert draws(models.load_bert_config(tmp_path)) == 0
    change_config(tmp_path, **{key: 0.5})
    config = models.load_bert_config(tmp_path)
    assert draws(config) == 1 and draws(config.replace(hidden_dropout=0.1).with_dropouts(0.0, 0.0)) == 0


def test_labels_that_contradict_their_count_are_refused(tmp_path):
    exported(tmp_path, models.BertClassifier(CONFIG, 3))
    change_config(tmp_path, num_labels=2)
    with pytest.raises(data.DataError, match="num_labels is 2, but id2label has 3 names"):
        models.load_head(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": "BertForTokenClassification"}, "architectures must be a list"),
        ({"architectures": 3}, "architectures must be a list"),
        ({"num_labels": "3"}, "num_labels must be a positive integer"),
        ({"num_labels": 0}, "num_labels must be a positive integer"),
    ],
)
def test_a_head_that_is_described_wrongly_is_refused(tmp_path, settings, cause):
    usual = {"architectures": ["BertForSequenceClassification"], "num_labels": None}
    (tmp_path / "config.json").write_text(json.dumps(usual))
    assert models.load_head(tmp_path).classes == ("LABEL_0", "LABEL_1")
    change_config(tmp_path, **settings)
    with pytest.raises(data.DataError, match=cause):
        models.load_head(tmp_path)
