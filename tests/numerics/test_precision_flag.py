"""`--precision` for a function of the user's, in `estimate` and `tune`."""

import json

import pytest

from ipujax.cli import main
from ipujax.train import estimate

MODEL = """
import jax, optax

def apply(w, x):
    return jax.lax.conv(x, w, (1, 1), "SAME")  # it refuses operands of two types

w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((256, 256, 3, 3), (8, 256, 32, 32)))
forward = lambda: (apply, (w, x))
training = lambda: (lambda w, x: (apply(w, x) ** 2).mean(), optax.sgd(0.1), w, x)
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path / "model.py"


@pytest.mark.parametrize("builder", ["forward", "training"])
def test_products_get_faster_and_only_float16_narrows_the_weights(model, builder):
    plans = [estimate(f"{model}:{builder}", precision=name).plan for name in ("float32", "mixed", "float16")]
    for plan, weights, products in zip(
        plans, ["float32", "float32", "float16"], ["float32", *["float16"] * 2]
    ):
        nodes = [node for step in plan.supersteps for node in step.nodes]
        assert {v.dtype.name for n in nodes if n.name.startswith("conv_") for v in n.inputs} == {products}
        given = [
            v for section in plan.sections for v in section.program.graph.inputs if v.shape[:1] == (256,)
        ]
        assert {v.dtype.name for v in given} == {weights}


def test_the_advice_to_use_float16_says_how(model, capsys):
    assert any("ipujax.autocast" in remedy.code for remedy in estimate(f"{model}:forward").remedies)
    main(["estimate", f"{model}:forward"])
    assert "--precision float16" in capsys.readouterr().out


def test_tuned_options_remember_their_precision(model, capsys):
    saved = str(model.with_name("tuned.yaml"))
    main(["tune", f"{model}:training", "--precision", "float16", "--keep", "1", "--save", saved, "--json"])
    (best,) = json.loads(capsys.readouterr().out)["configurations"]
    main(["estimate", f"{model}:training", "--options", saved, "--json"])
    assert json.loads(capsys.readouterr().out)["step_seconds"] == best["step_seconds"]
    assert best["step_seconds"] < estimate(f"{model}:training").step_seconds
