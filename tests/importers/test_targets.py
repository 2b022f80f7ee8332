"""Imported models under `estimate` and `tune`."""

import contextvars
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from ipujax.cli import main
from ipujax.plan.jobs.pipeline import layered_flow
from ipujax.plan.stages.cut_names import cut_names
from ipujax.train import estimate
from ipujax.train.targets import open_target
from ipujax.train.targets.imported import hub_target

WIDTH = 64


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(inputs, first="h0 = Identity(x)", layers=2, output="logits"):
    """Write a stack of square layers, and delete its weights, which no estimate may need."""
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17]> net ({inputs}) => ({output}) '
        f"{{ {first} {nodes} {output} = Tanh(h{layers}) }}"
    )
    for i, node in enumerate(node for node in model.graph.node if node.op_type == "MatMul"):
        node.input[1] = f"net.layers.{i}.weight"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(WIDTH, dtype="f4"), node.input[1]))
    onnx.save(model, "net.onnx", save_as_external_data=True, location="weights.bin")
    Path("weights.bin").unlink()


@pytest.fixture
def command(capsys):
    def run(line):
        contextvars.copy_context().run(main, [*line.split(), "--json"])
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    return run


def product_flops(rows, layers=2):
    return pytest.approx(2 * rows * layers * WIDTH**2, rel=0.05)


def test_open_sizes_are_asked_for_by_name(command):
    save(f"float[batch, tokens, {WIDTH}] x")
    assert "add --sizes tokens=N" in command("estimate net.onnx")
    assert "no size 'token' open" in command("estimate net.onnx --sizes token=3")
    assert "--batch-size sets it" in command("estimate net.onnx --sizes batch=3")
    assert "layers cannot apply to net.onnx" in command("estimate net.onnx --layers 3")
    assert "bert is none" in command("estimate bert --sizes tokens=3")
    report = command("estimate net.onnx --inference --sizes tokens=5 --batch-size 6 --micro-batches 2")
    assert report["flops"] == product_flops(30)


def test_a_fixed_batch_is_the_default_and_is_repeated():
    save(f"float[4, {WIDTH}] x")
    assert estimate("net.onnx", inference=True).flops == product_flops(4)
    assert estimate("net.onnx", inference=True, batch_size=12).flops == product_flops(12)
    with pytest.raises(ValueError, match="fixes its batch at 4"):
        estimate("net.onnx", inference=True, batch_size=6)


def test_a_graph_is_one_sample():
    save(f"float[nodes, {WIDTH}] x, int64[edges] senders", "h0 = Gather(x, senders)")
    report = estimate("net.onnx", inference=True, sizes={"nodes": 5, "edges": 20})
    assert report.flops == product_flops(20) and "one whole call" in report.notes[0]


@pytest.mark.parametrize(
    ("output", "loss"), [("logits", "cross-entropy of logits"), ("y", "mean square of y")]
)
def test_a_training_step_names_its_loss(output, loss):
    save(f"float[batch, {WIDTH}] x", output=output)
    report = estimate("net.onnx", optimizer="sgd", precision="float16")
    assert f"{loss}, and the optimizer is sgd" in str(report)
    assert {str(value.dtype) for value in report.plan.update.program.graph.inputs[:2]} == {"float16"}


@pytest.mark.parametrize("flags", ["--batch-size 16", "--inference --batch-size 16"])
def test_what_is_tuned_and_saved_is_estimated_again(command, flags):
    save(f"float[4, {WIDTH}] x")
    fixed = "--system m2000 --replicas 1 --shards 1 --stages net.layers.1 --precision mixed --keep 1 --quiet"
    [best] = command(f"tune net.onnx {flags} {fixed} --save tuned.yaml")["configurations"]
    assert best["micro_batch_size"] == 4
    assert command("estimate net.onnx --options tuned.yaml")["step_seconds"] == best["step_seconds"]


def test_the_tuner_cuts_at_pytorchs_modules():
    save(f"float[batch, {WIDTH}] x", layers=3)
    work = open_target("net.onnx").training()
    step = work.step()
    function = step.job(*work.arguments(step)).function
    names = cut_names(layered_flow(function.top_level("auto", 1), function.states))
    assert list(names.values())[-2:] == ["net.layers.1", "net.layers.2"]


def test_inference_is_the_forward_pass_of_a_configuration_or_a_function():
    Path("mine.py").write_text(
        "import jax.numpy as jnp, optax\n"
        f"w, x = jnp.eye({WIDTH}), jnp.ones((8, {WIDTH}))\n"
        "def build(): return lambda w, x: (x @ w).sum(), optax.sgd(1.0), w, x"
    )
    assert estimate("mine.py:build", inference=True).flops == product_flops(8, layers=1)
    forward, step = (estimate("bert", layers=1, inference=each) for each in (True, False))
    assert forward.plan.update is None and forward.flops == pytest.approx(step.flops / 3, rel=0.15)


@pytest.mark.transformers
def test_an_architecture_is_built_from_its_configuration_alone():
    Path("config.json").write_text(
        json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}})
    )
    Path("mine.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="own code is never run"):
        estimate("./")
    Path("config.json").write_text(json.dumps({"model_type": ["mine"]}))
    with pytest.raises(ValueError, match="cannot build"):
        estimate("./")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "num_hidden_layers": 1}
    settings = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "vocab_size": 999}
    Path("config.json").write_text(json.dumps(settings | sizes))
    changes = {"sequence_length": 64, "batch_size": 16}
    ours = open_target("./").replace(task="classification", outputs=2, packing=False, **changes).report()
    imported = hub_target("./").replace(**changes).report()
    assert imported.seconds["compute"] == pytest.approx(ours.seconds["compute"], rel=0.1)
    assert imported.peak_bytes.max() == pytest.approx(ours.peak_bytes.max(), rel=0.1)
