"""Frozen weights cost no gradient, state or checkpoint, and adapters end as a plain model."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from train.samples import SMALL, assert_same_run, killed_at, saved_arrays, small_system

from ipujax import models
from ipujax.data import WordPiece
from ipujax.models.weights import flattened
from ipujax.plan.ports import Gradient
from ipujax.train import RunConfig, predict, train, workload
from ipujax.train.objective import Objective

THINGS = ["kettle", "train", "garden", "piano"]
BERT = RunConfig(task="mlm", layers=2, hidden=16, vocab_size=32, sequence_length=8, batch_size=8, **SMALL)


def with_state(config):
    """The parameters for which the optimizer keeps a moment."""
    work = workload(config)
    paths = (path for path, _ in jax.tree.leaves_with_path(jax.eval_shape(work.optimizer.init, work.params)))
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path in paths)
    return {name.partition("/mu/")[2] for name in names if "/mu/" in name}, set(flattened(work.params))


def test_a_module_is_named_by_whole_parts_of_its_path():
    trained, every = with_state(BERT.replace(layers=11, freeze="layer_1, layer_0.attention"))
    frozen = {path for path in every if path.startswith(("bert/layer_1/", "bert/layer_0/attention/"))}
    assert trained == every - frozen and "bert/layer_10/expand/kernel" in trained


def test_a_decoder_trains_only_its_adapters_and_none_in_a_frozen_layer():
    trained, every = with_state(
        BERT.replace(model="llama-7b", task="clm", heads=2, lora_rank=2, freeze="layer_0")
    )
    assert trained == {path for path in every if path.startswith("layer_1") and "lora" in path}
    assert len(trained) == 14


@pytest.mark.parametrize(
    ("freeze", "message"),
    [
        ("layer0", "'layer0'.*Did you mean 'layer_0'.*include head, layer_0"),
        ("kernel,bias", "nothing to train"),
    ],
)
def test_a_mistaken_freeze_is_refused(config, freeze, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(config.replace(freeze=freeze), tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()


def test_a_frozen_module_keeps_its_first_weights_even_under_weight_decay(config, tmp_path):
    result = train(config.replace(freeze="layer_0", weight_decay=0.1), tmp_path, progress=False)
    first = flattened(jax.jit(Objective(result.config).init)(jax.random.key(0)), ".")
    last = load_file(tmp_path / "export/model.safetensors")
    assert {name: (last[name] == first[name]).all() for name in first} == {
        name: name.startswith("layer_0") for name in first
    }
    assert any("stay random" in note for note in result.notes)


def test_the_plan_neither_differentiates_nor_updates_nor_sends_a_frozen_weight():
    ipus = {"system": small_system(4), "replicas": 2, "stages": ["layer_1"], "micro_batches": 2}
    work = workload(BERT.replace(lora_rank=2, precision="float16", loss_scale="auto", **ipus))
    step = work.step()
    plan = step.plan(*work.arguments(step))
    paths = [
        jax.tree_util.keystr(p, simple=True, separator="/") for p, _ in jax.tree.leaves_with_path(work.params)
    ]
    trained = {path for path in paths if "lora" in path or not path.startswith("bert/")}
    specs = [section.spec for section in plan.sections]
    gradients = (port for spec in specs for port in spec.writes if isinstance(port, Gradient))
    assert {paths[port.parameter.leaf] for port in gradients} == trained
    assert {
        each.value.name.removeprefix("params/") for spec in specs for each in spec.transfers
    } == trained | {"call"}
    update = plan.update.spec.graph
    assert {path for path, old, new in zip(paths, update.inputs, update.outputs) if old is not new} == trained


@pytest.mark.slow
def test_adapters_in_float16_over_stages_and_replicas_resume_and_export(tmp_path):
    texts = [f"note {i} on the {THINGS[i % 4]}" for i in range(40)]
    (tmp_path / "things.csv").write_text("text,label\n" + "".join(f"{t},{t.split()[-1]}\n" for t in texts))
    tokenizer, base, rng = WordPiece.build(texts, 96), tmp_path / "base", np.random.default_rng(0)
    sizes = models.BertConfig(vocab_size=len(tokenizer), layers=2, hidden=16, heads=1, intermediate=16)
    shapes = jax.eval_shape(models.Bert(sizes).init, jax.random.key(0), {"tokens": np.zeros((1, 4), int)})
    weights = jax.tree.map(
        lambda x: rng.normal(x.ndim == 1, 0.3, x.shape).astype("float16"), shapes["params"]
    )
    models.export_bert(base, sizes, weights)
    tokenizer.save(base)
    config = RunConfig(
        pretrained=base, data=tmp_path / "things.csv", lora_rank=2, steps=6, batch_size=8, packing=False,
        class_weights="balanced",
        dropout=0.1, precision="float16-sr", loss_scale="auto", patience=5, eval_every=2, checkpoint_every=3,
        system=small_system(4), replicas=2, stages=["layer_1"], micro_batches=2, execution="fused",
    )  # fmt: skip
    whole, run = train(config, tmp_path / "whole", progress=False).directory, tmp_path / "run"
    with killed_at(5):
        train(config, run, progress=False)

    before = load_file(base / "model.safetensors")
    changed = shutil.copytree(base, tmp_path / "changed")
    save_file({name: -x for name, x in before.items()}, changed / "model.safetensors")
    with pytest.raises(ValueError, match="not the ones that it was trained on"):
        train(config.replace(pretrained=changed), run, resume=True, progress=False)
    train(config.replace(pretrained=base.rename(tmp_path / "moved")), run, resume=True, progress=False)
    assert_same_run(run, whole)
    assert all("lora" in name for name in saved_arrays(run) if "bert" in name)

    after = load_file(run / "export/model.safetensors")
    assert (whole / "export/model.safetensors").read_bytes() == (
        run / "export/model.safetensors"
    ).read_bytes()
    for name, old in before.items():
        (new,) = (x for key, x in after.items() if key.endswith(name))
        assert (new != old).any() == ("encoder" in name and old.ndim == 2), name
    assert predict(run, ["note 3 on the piano"])[0]["label"] in THINGS
