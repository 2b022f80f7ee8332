"""Imported modules against PyTorch itself."""

import copy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import ipujax

pytestmark = pytest.mark.transformers


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def assert_same_gradients(model, module, *inputs):
    """Compare the first output, and each weight's gradient of a random projection of it."""
    import torch

    def first(outputs):
        return outputs if hasattr(outputs, "shape") else outputs[0]

    want = first(module(*inputs))
    direction = torch.randn(want.shape)
    (want * direction).sum().backward()

    def projected(params):
        got = first(model.apply(params, *(x.numpy() for x in inputs)))
        return (got * direction.numpy()).sum(), got

    gradients, got = jax.jit(jax.grad(projected, has_aux=True))(model.params)
    np.testing.assert_allclose(got, want.detach(), atol=1e-4)
    assert set(gradients) == {name for name, weight in module.named_parameters() if weight.requires_grad}
    for name, gradient in gradients.items():
        expected = module.get_parameter(name).grad
        np.testing.assert_allclose(gradient, 0 if expected is None else expected, atol=2e-4, err_msg=name)


def test_gradients_stop_where_pytorch_stops_them(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(5, 4, padding_idx=1)
            self.teacher, self.detached, self.frozen = (torch.nn.Linear(4, 4) for _ in range(3))
            self.frozen.requires_grad_(False)
            self.head = torch.nn.Linear(4, 5, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids):
            x = self.table(ids)
            with torch.no_grad():
                taught = self.teacher(x)
            return self.head(self.frozen(x) + taught + self.detached(x).detach())

    module = Net()
    model = ipujax.from_torch(module, torch.tensor([[0, 1, 2]]))
    assert_same_gradients(model, module, torch.tensor([[0, 1, 2], [1, 1, 4], [3, 2, 0]]))
    assert model.state == {}
    module.load_state_dict(model.state_dict(jax.tree.map(lambda x: x * 0 + 7, model.params)))
    assert (module.head.weight == 7).all() and not (module.frozen.weight == 7).any()


def test_a_pipeline_trains_batch_norm_as_pytorch_does_and_loads_back(torch):
    nn = torch.nn
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 3),
        nn.BatchNorm1d(3).eval(),
    )
    model = ipujax.from_torch(module, torch.randn(2, 2, 5, 5))
    assert set(model.state) == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    x, trained = torch.randn(8, 2, 5, 5), copy.deepcopy(module)
    for rows in x.chunk(2):
        (module(rows).square().mean() / 2).backward()
    torch.optim.SGD(module.parameters(), 0.5).step()

    def loss_fn(params, state, x):
        y, state = model.apply_with_state(params, state, x)
        return (y**2).mean(), state

    options = {"system": "bow-pod4", "micro_batches": 2, "stages": ["4"], "has_state": True}
    step = ipujax.train_step(loss_fn, optax.sgd(0.5), **options)
    params, state, _, _ = step(model.params, model.state, step.init(model.params), x.numpy())
    with pytest.raises(ValueError, match="needs the state"):
        model.state_dict(params)
    trained.load_state_dict(model.state_dict(params, state))
    torch.testing.assert_close(trained.state_dict(), module.state_dict(), atol=1e-5, rtol=1e-4)


def test_a_float16_model_keeps_the_types_of_its_state(torch):
    model = ipujax.from_torch(torch.nn.BatchNorm1d(3), torch.randn(4, 3)).half()
    y, state = jax.eval_shape(model.apply_with_state, model.params, model.state, np.ones((4, 3)))
    assert y.dtype == np.float16
    assert jax.tree.map(lambda x: x.dtype, state) == jax.tree.map(lambda x: x.dtype, model.state)


def test_nested_outputs_are_named_by_their_paths(torch):
    class Net(torch.nn.Module):
        def forward(self, x):
            return {"last": x + 1, "states": (x + 2, x + 3)}

    assert ipujax.from_torch(Net(), torch.randn(2, 3)).output_names == ("last", "states.0", "states.1")


def test_dropout_follows_the_modules_mode_and_needs_a_key(torch):
    class Net(torch.nn.Module):
        def forward(self, x):
            functional, ratio = torch.nn.functional, 0.25 * self.training
            attended = functional.scaled_dot_product_attention(
                x[..., :1, :], x[..., :1, :], x[..., :1, :], None, ratio
            )
            return functional.dropout(x, 0.25, self.training), attended

    module, x = Net(), np.ones((2000, 1, 2, 2), np.float32)
    model = ipujax.from_torch(module, x[:2])
    with pytest.raises(ValueError, match=r"needs key=.*eval\(\)"):
        model.apply({}, x)
    for y in jax.jit(model.apply)({}, x, key=jax.random.key(0)):
        np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
        assert y.mean() == pytest.approx(1, abs=0.05)
    resting = ipujax.from_torch(module.eval(), x[:2])
    assert all((y == 1).all() for y in jax.jit(resting.apply)({}, x))


def test_a_module_that_branches_on_a_size_is_exported_again(torch):
    class Net(torch.nn.Module):
        def forward(self, x, *, shift):
            return x * (2 if x.shape[0] > 4 else 3) + shift + self.training

    module = Net().eval()
    model = ipujax.from_torch(module, torch.ones(2, 3), shift=10)
    module.train()
    assert model.apply({}, np.ones((2, 3))).tolist() == [[13] * 3] * 2
    assert model.apply({}, np.ones((6, 1))).tolist() == [[12]] * 6
    assert module.training


def test_a_backward_of_the_users_own_is_not_replaced_in_silence(torch):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: -gradient)

    class Net(torch.nn.Linear):
        def forward(self, x):
            return Reverse.apply(super().forward(x))

    module, x = Net(2, 2), torch.ones(2, 2)
    model = ipujax.from_torch(module, x)
    np.testing.assert_allclose(model.apply(model.params, x.numpy()), module(x).detach(), atol=1e-6)
    with pytest.raises(ValueError, match="backward of Reverse"):
        jax.grad(lambda params: model.apply(params, x.numpy()).sum())(model.params)


def test_recurrence_and_message_passing(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(3, 2, batch_first=True, bidirectional=True)
            self.gru = torch.nn.GRU(4, 4, batch_first=True)

        def forward(self, x, senders, receivers):
            h = self.gru(self.lstm(x)[0])[0][:, -1]
            messages = h[senders]
            summed = torch.zeros_like(h).scatter_add(0, receivers[:, None].expand_as(messages), messages)
            return summed.index_add(0, senders, h[receivers])

    module, inputs = Net(), (torch.randn(5, 4, 3), torch.tensor([0, 1, 1, 4]), torch.tensor([2, 2, 3, 2]))
    assert_same_gradients(ipujax.from_torch(module, *inputs), module, *inputs)


def test_what_cannot_be_exported_gets_its_cause(torch):
    with pytest.raises(ValueError, match="cannot export Linear"):
        ipujax.from_torch(torch.nn.Linear(3, 2), torch.ones(2, 4))
    with pytest.raises(TypeError, match="example inputs"):
        ipujax.from_torch(torch.nn.Linear(3, 2))


TEXT = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
SPECIAL = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
ARCHITECTURES = {
    "ModernBertForMaskedLM": TEXT
    | SPECIAL
    | {"num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "DebertaV2ForSequenceClassification": TEXT
    | {
        "num_hidden_layers": 1,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 4,
    },
    "ViTForImageClassification": TEXT | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24}
    | {"num_layers": 1, "num_heads": 2, "use_cache": False},
    "WhisperForConditionalGeneration": SPECIAL
    | {"vocab_size": 50, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 5, "use_cache": False}
    | {
        f"{half}_{key}": n
        for half in ("encoder", "decoder")
        for key, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_agree_with_transformers_at_another_batch(torch, name):
    import transformers

    kind = getattr(transformers, name)
    module = kind(kind.config_class(**ARCHITECTURES[name])).eval()
    examples = {
        "input_ids": torch.randint(3, 50, (3, 7)),
        "pixel_values": torch.randn(3, 3, 16, 16),
        "input_features": torch.randn(3, 4, 10),
    }
    inputs = {module.main_input_name: examples[module.main_input_name]}
    if "input_ids" in inputs:
        inputs["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [4], [6]])).long()
    if module.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 50, (3, 5))
    model = ipujax.from_torch(module, **{key: x[:2] for key, x in inputs.items()})
    got = jax.tree.leaves(jax.jit(model.apply)(model.params, *(x.numpy() for x in inputs.values())))[0]
    want = module(**inputs).logits.detach().numpy()
    np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())
    assert model.output_names[0] == "logits"


@pytest.mark.slow
def test_the_manuals_example_trains_the_module(torch):
    page = (Path(__file__).parents[2] / "docs" / "importing.md").read_text(encoding="utf-8")
    names = {}
    exec(page.partition("```python")[2].partition("```")[0], names)
    assert "get_submodule('layers.1')" in names["best"].poptorch
    weight = "layers.1.linear2.weight"
    assert (
        abs(names["module"].get_parameter(weight).detach().numpy() - names["model"].params[weight]).max()
        > 1e-4
    )
