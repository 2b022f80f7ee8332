"""The task `embedding`: the modules of sentence-transformers, the loss on pairs, and its scores."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import special
from train.samples import TINY_BERT, assert_resumes_exactly, small_system
from train.test_text_tasks import publish, table

from ipujax import data, models
from ipujax.analysis.tuning import tune_config
from ipujax.cli import main
from ipujax.models.text.pooling import POOLINGS
from ipujax.train import RunConfig, estimate, predict, train
from ipujax.train.loading import load
from ipujax.train.objective import Objective

TEXTS = ["hot tea", "the kettle is hot the tea is hot the kettle is hot", "tea", "kettle"]
WORDS = "red green blue cat dog fox sea sky oak elm tin ore".split()  # noqa: SIM905


def add_modules(folder, **modules):
    """List the modules of sentence-transformers after an encoder, each with its settings."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, settings in modules.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
    (folder / "modules.json").write_text(json.dumps(listed))


def pairs_config(folder, pairs, **keys):
    path = table(folder / "pairs.csv", ("anchor", "positive"), pairs)
    return RunConfig(data=path, holdout=0, **TINY_BERT).replace(**keys)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("cls", lambda x: x[0]),
        ("max", lambda x: x.max(0)),
        ("mean", lambda x: x.mean(0)),
        ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
        ("weightedmean", lambda x: np.average(x, 0, np.arange(len(x)) + 1)),
        ("lasttoken", lambda x: x[-1]),
    ],
)
def test_a_pooling_sees_only_its_own_sequence(name, pool):
    x = np.random.default_rng(0).normal(size=(1, 7, 4)).astype(np.float32)
    batch = {"segments": np.array([[1, 1, 2, 2, 2, 0, 0]])}
    starts = {"starts": np.array([[0, 2]])}
    alone, packed = jax.jit(lambda x, *batches: [POOLINGS[name](x, each) for each in batches])(
        x, batch, batch | starts
    )
    np.testing.assert_allclose(alone, [pool(x[0, :2])], atol=1e-6)
    np.testing.assert_allclose(packed, [[pool(x[0, :2]), pool(x[0, 2:5])]], atol=1e-6)


def test_a_checkpoint_is_embedded_by_its_own_modules_and_saved_as_an_array(tmp_path, capsys):
    states_of = publish(tmp_path, models.Bert)
    add_modules(tmp_path, Pooling={"pooling_mode": ["mean", "cls"]}, Dense={"out_features": 3}, Normalize={})
    weight, bias = np.random.default_rng(0).normal(0, 0.3, (3, 16)), np.arange(3.0) / 4
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "Dense/model.safetensors")
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (tmp_path / "new.txt").write_text("\n".join([*TEXTS[:3], "", TEXTS[3]]))

    small = ["--system", "{base: bow, tiles: 8}", "--execution", "fused"]
    assert (
        main(["predict", str(tmp_path), str(tmp_path / "new.txt"), "--save", str(tmp_path / "a.npy"), *small])
        == 0
    )
    assert "1 of 5 texts lose their end to sequence_length 8" in capsys.readouterr().err
    tokenizer = data.Tokenizer.load(tmp_path)
    cut = [ids[:6] for ids in tokenizer.encode(f"the {text}" for text in TEXTS)]
    states = np.asarray(states_of(list(map(tokenizer.decode, cut))))
    pooled = np.array([np.r_[x[: len(ids) + 2].mean(0), x[0]] for x, ids in zip(states, cut)])
    want = np.insert(unit(np.tanh(pooled @ weight.T + bias)), 3, 0, axis=0)
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), want, atol=1e-5)


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ({"Pooling": {}, "LayerNorm": {}}, "modules.json: lists Transformer, Pooling, LayerNorm, and the"),
        ({}, "lists Transformer, and the"),
        ({"Pooling": {"pooling_mode": "median"}}, "config.json: pooling_mode is 'median'"),
        ({"Pooling": {}, "Dense": {"out_features": 2, "activation_function": "os.abort"}}, "'os.abort', and"),
        ({"Pooling": {}, "Dense": {"out_features": 2, "use_residual": True}}, "use_residual is True"),
        ({"Pooling": {}, "Dense": {}}, "out_features must be a positive integer"),
    ],
)
def test_modules_that_would_not_be_followed_are_refused(modules, cause, tmp_path):
    add_modules(tmp_path, **modules)
    with pytest.raises(data.DataError, match=cause):
        models.load_sentence_head(tmp_path)


def test_the_loss_leaves_out_padding_and_known_matches_however_the_batch_is_cut(tmp_path):
    pairs = [
        ("red", "cat"),
        ("red", "dog"),
        ("Blue", "cat."),
        ("cat", "red"),
        ("sea sky oak", "elm"),
        ("tin", "ore"),
    ]
    [dataset] = load(
        pairs_config(tmp_path, pairs, batch_size=8, negatives=3, sequence_length=24, pack_texts=2)
    )
    objective = Objective(dataset.config)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), objective.param_shapes())
    rows = dataset.rows(np.arange(6), rng)
    assert rows.items.tolist() == [0, 1, 2, 3, 4, 5, -1, -1]
    batch = rows.padded(np.arange(8), 8)
    texts = data.encode_texts(dataset.tokenizer, [half for pair in pairs for half in pair], 24)[0]
    vectors = np.asarray(jax.jit(objective.module.apply)({"params": params}, texts))
    scores = 20 * vectors[::2] @ vectors[1::2].T
    candidates = [[0], [1], [1, 2, 3], [1, 3], [4, 5], [4, 5]]
    want = [special.logsumexp(scores[i, among]) - scores[i, i] for i, among in enumerate(candidates)]
    loss = jax.jit(objective.loss)
    assert loss(params, batch) == pytest.approx(np.mean(want), rel=1e-3)
    assert loss(params, {key: x[4:] for key, x in batch.items()}) == pytest.approx(
        np.mean(want[4:]), rel=1e-3
    )


def test_ranks_are_among_the_whole_split_and_ties_count_against(tmp_path):
    [dataset] = load(pairs_config(tmp_path, zip(WORDS[:6], WORDS[6:]), batch_size=2, packing=False))
    items = np.arange(6)
    rows = dataset.rows(items, np.random.default_rng(0))
    vectors = np.stack([np.eye(6), np.eye(6)], 1)
    vectors[0, 0] = [1, 0, 0, 0, 2, 3]  # nearer to two texts of another group
    metrics = dataset.metrics(items, rows, {"values": vectors, "loss": np.ones(6)})
    assert metrics == pytest.approx({"loss": 1, "mrr": (5 + 1 / 3) / 6, "hits_at_1": 5 / 6, "hits_at_10": 1})
    collapsed = dataset.metrics(items, rows, {"values": np.ones((6, 2, 3)), "loss": np.ones(6)})
    assert (collapsed["hits_at_1"], collapsed["mrr"]) == pytest.approx((0, 1 / 6))


def test_a_micro_batch_holds_whole_groups(tmp_path):
    config = pairs_config(tmp_path, zip(WORDS[:6], WORDS[6:]), batch_size=8, micro_batches=2)
    [dataset] = load(config)
    assert dataset.config.negatives == 3 and "A pair has 3 negatives" in dataset.notes[0]
    with pytest.raises(ValueError, match="whole groups of 4 pairs, and this one holds 2"):
        load(dataset.config.replace(replicas=2, micro_batches=2))
    with pytest.raises(ValueError, match="needs at least 2 pairs"):
        load(config.replace(micro_batches=8))


def test_an_estimate_of_inference_counts_single_texts():
    config = RunConfig(task="embedding", batch_size=1, sequence_length=8, **TINY_BERT)
    single = estimate(config, inference=True, pairs=False)
    assert estimate(config, inference=True, negatives=3).step_seconds == single.step_seconds


@pytest.mark.slow
def test_the_tuner_parts_no_group():
    config = RunConfig(task="embedding", batch_size=8, negatives=3, sequence_length=8, **TINY_BERT)
    tuning = tune_config(
        config.replace(system=small_system(4)), keep=9, progress=False, recompute_layers=False
    )
    assert {each.micro_batch_size for each in tuning.configurations} <= {4, 8} and tuning.configurations


@pytest.mark.slow
def test_pairs_are_learnt_in_float16_over_stages_and_replicas_and_resume_exactly(tmp_path):
    """A text goes with the one that has the word six places on, so that no pair shares a word."""
    pairs = [(f"{WORDS[i]} {j}", f"{WORDS[i + 6]} {j + 8}") for i in range(6) for j in range(8)]
    config = pairs_config(
        tmp_path, pairs, layers=2, stages=["layer_1"], system=small_system(4), batch_size=16
    )
    config = config.replace(precision="float16", replicas=2, micro_batches=2)
    result = train(config.replace(steps=80, checkpoint_every=71), tmp_path / "whole", progress=False)
    vectors = np.array([answer["embedding"] for answer in predict(tmp_path / "whole", [*sum(pairs, ())])])
    nearest = (vectors[::2] @ vectors[1::2].T).argmax(1)
    assert np.mean(nearest // 8 == np.arange(48) // 8) > 0.9
    assert_resumes_exactly(result)
