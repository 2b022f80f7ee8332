"""Families are found by name or by checkpoint, and one from outside the package is used like ours."""

import json
import stat
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ipujax import models
from ipujax.models import registry
from ipujax.train import RunConfig, estimate, predict, train


class Linear(models.Family):
    def build(self, config):
        return nn.Dense(config.hidden)


def linear(**fields):
    return Linear(
        **dict(name="linear", inputs="graph", tasks=("node",), presets={"linear": {"hidden": 3}}) | fields
    )


@pytest.fixture(autouse=True)
def only_our_families():
    ours = dict(registry.FAMILIES)
    yield
    registry.FAMILIES.clear()
    registry.FAMILIES.update(ours)


def test_a_name_belongs_to_one_family():
    models.register(linear())
    again = models.register(linear())
    assert models.family_named("linear") is again and "linear" in models.model_names()
    with pytest.raises(ValueError, match="'gcn' already names a model of family GCN"):
        models.register(linear(presets={"gcn": {}}))
    with pytest.raises(ValueError, match="'llama' already names a model of family Llama"):
        models.register(linear(model_type="llama"))
    with pytest.raises(ValueError, match="Did you mean 'bert-large'"):
        models.family_named("bert-lage")


def test_a_family_refuses_the_tasks_and_names_the_keys_that_are_not_its_own():
    family = linear(keys=("dropout",))
    assert family.task_of(RunConfig()) == "node"
    with pytest.raises(ValueError, match="must be node, not mlm"):
        family.task_of(RunConfig(task="mlm"))
    assert registry.MODEL_KEYS - family.unused_keys() == {"hidden", "dropout"}


def test_an_installed_package_can_register_a_family(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[ipujax.plugins]\nlinear = a_plugin\n")
    (tmp_path / "a_plugin.py").write_text(
        f"import sys\nhere = sys.modules[{__name__!r}]\nhere.models.register(here.linear())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert models.family_named("linear").name == "linear"
    del sys.modules["a_plugin"]


def test_a_checkpoint_decides_the_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 64}))
    config = RunConfig(pretrained=str(tmp_path), task="clm")
    family = models.family_of(config)
    assert family.name == "Llama" and family.resolve(config).model == "decoder"
    with pytest.raises(ValueError, match="model is bert-base, but the pretrained model is a Llama"):
        family.resolve(config.replace(model="bert-base"))
    with pytest.raises(ValueError, match="not to model gcn"):
        models.family_of(config.replace(model="gcn"))


def test_an_export_comes_back_and_can_be_read_by_whoever_reads_other_files(tmp_path):
    params = {"layer_0": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T}, "gain": np.float32(2)}
    linear().export(tmp_path, RunConfig(), params)
    jax.tree.map(np.testing.assert_array_equal, linear().load_params(tmp_path, params), params)
    (tmp_path / "other").touch()
    assert len({stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("name", "millions"), [("mpnet-base", 109), ("modernbert-base", 149), ("modernbert-large", 395)]
)
def test_a_preset_has_its_published_number_of_parameters(name, millions):
    def parameters(layers):
        model = models.Bert(config.replace(layers=layers))
        shapes = jax.eval_shape(model.init, jax.random.key(0), {"tokens": np.zeros((1, 8), np.int32)})
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    config = models.family_named(name).preset(name)
    one = parameters(1)
    assert round((one + (parameters(2) - one) * (config.layers - 1)) / 1e6) == millions


class BagOfWords(nn.Module):
    vocab_size: int
    outputs: int

    @nn.compact
    def __call__(self, batch, train=False):
        scores = nn.Embed(self.vocab_size, self.outputs)(batch["tokens"])
        if "starts" not in batch:
            return (scores * batch["segments"][..., None]).sum(1)
        owners = jnp.take_along_axis(batch["segments"], batch["starts"], 1)
        return (owners[:, :, None] == batch["segments"][:, None]).astype(scores.dtype) @ scores


class BagFamily(models.Family):
    def build(self, config):
        return BagOfWords(config.vocab_size, config.outputs)


def test_a_text_family_needs_no_rate_or_vocabulary_of_its_own():
    models.register(BagFamily(name="bag", inputs="text", tasks=("classification",), presets={"bag": {}}))
    assert estimate(RunConfig(model="bag")).fits


@pytest.mark.slow
def test_a_text_family_from_outside_trains_and_predicts(tmp_path):
    models.register(BagFamily(name="bag", inputs="text", tasks=("classification",), presets={"bag": {}}))
    (tmp_path / "a.csv").write_text("text,label\nred fox,warm\nblue fox,cold\nred sea,warm\nblue sea,cold\n")
    config = RunConfig(
        model="bag", data=tmp_path / "a.csv", steps=40, learning_rate=0.1, holdout=0, batch_size=2
    )
    train(config, tmp_path / "run", progress=False)
    assert [answer["label"] for answer in predict(tmp_path / "run", ["red", "blue"])] == ["warm", "cold"]


class OneTextInARow(nn.Module):
    vocab_size: int

    @nn.compact
    def __call__(self, batch, train=False):
        return (nn.Embed(self.vocab_size, 1)(batch["tokens"]) * batch["segments"][..., None]).sum(1)


class UnpackedFamily(models.Family):
    def build(self, config):
        return OneTextInARow(config.vocab_size)


def test_a_family_that_cannot_part_a_rows_texts_is_refused_or_predicts_without_packing(tmp_path):
    models.register(UnpackedFamily(name="one", inputs="text", tasks=("regression",), presets={"one": {}}))
    (tmp_path / "a.csv").write_text(
        "text,label\nred fox,150.5\nblue fox,50.5\nred sea,150.5\nblue sea,50.5\n"
    )
    config = RunConfig(
        model="one", data=tmp_path / "a.csv", steps=60, learning_rate=0.1, holdout=0, batch_size=4
    )
    with pytest.raises(ValueError, match=r"for each of the batch's 'starts'.* set packing to false"):
        train(config.replace(pack_texts=2, sequence_length=16), tmp_path / "packed", progress=False)
    train(config.replace(packing=False), tmp_path / "run", progress=False)
    scores = [answer["score"] for answer in predict(tmp_path / "run", ["red fox", "blue sea"] * 2)]
    assert scores == pytest.approx([150.5, 50.5] * 2, abs=5)
