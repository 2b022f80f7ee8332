"""ONNX files against onnx's own evaluator, and files that are damaged or ask for too much."""

import flax.linen
import jax
import numpy as np
import onnx
import optax
import pytest
from onnx.reference import ReferenceEvaluator

import ipujax
from ipujax import extras

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def model_of(text, opset=23, producer="", **stored):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "lab": 1], producer_name: "{producer}">'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()
    )
    return model


@pytest.fixture
def imported(tmp_path):
    def load(model, **options):
        onnx.save(model, tmp_path / "net.onnx", **options)
        return ipujax.from_onnx(tmp_path / "net.onnx")

    return load


def integers(*values):
    return np.array(values, np.int64)


# Each is an opset, the shape of x, nodes that give y, and the tensors that they read.
CASES = {
    "shapes": (23, (3, 4, 6), """
        s = Shape<end=1>(x)  t = Concat<axis=0>(s, rest)  r = Reshape(x, t)
        a, b = Split<axis=2, num_outputs=2>(r)  c = Slice(a, last, least, one, last)
        p = Pad<mode="reflect">(c, pads)
        n = Squeeze(s)  i = Range(zero, n, step)  f = Cast<to=1>(i)  u = Unsqueeze(f, axes)  y = Mul(p, u)""",
        {"rest": integers(-1, 8), "last": integers(-1), "least": integers(-(2**63) + 1), "one": integers(1),
         "pads": integers(0, 1, 0, 0, 0, 2), "zero": np.int64(0), "step": np.int64(1),
         "axes": integers(1, 2)}),
    "old attributes": (9, (2, 3, 4), """
        a = Slice<starts=[1], ends=[9], axes=[2]>(x)  b = Pad<pads=[0, 0, 1, 0, 0, 0], value=2.0>(a)
        c = Clip<min=-0.5, max=1.5>(b)  d = ReduceSum<axes=[1], keepdims=0>(c)
        y = Unsqueeze<axes=[0]>(d)""", {}),
    "convolutions": (23, (2, 4, 7, 6), """
        a = Conv<group=2, strides=[2, 1], auto_pad="SAME_LOWER">(x, w, b)
        n = BatchNormalization(a, b, b, b, variance)
        m = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(n)
        t = ConvTranspose<strides=[2, 2], pads=[1, 0, 0, 0], output_padding=[1, 0]>(m, w)
        y = AveragePool<kernel_shape=[2, 3], pads=[1, 1, 0, 1]>(t)""",
        {"w": normal(6, 2, 2, 3), "b": normal(6), "variance": np.full(6, 2, np.float32)}),
    "resizing": (23, (1, 2, 5, 4), """
        a = Resize<mode="cubic">(x, , up)  b = Resize<mode="linear", antialias=1>(a, , , sizes)
        y = Resize(b, , up)""", {"up": np.float32([1, 1, 2, 1.5]), "sizes": integers(1, 2, 3, 4)}),
    "attention": (23, (2, 5, 8), """
        n = LayerNormalization(x, g, g)  k = MatMul(n, w)
        a = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(n, k, k, mask)  y = Gelu(a)""",
        {"g": normal(8), "w": normal(8, 4), "mask": np.arange(25).reshape(5, 5) % 3 > 0}),
    "recurrence": (23, (4, 2, 3), """
        s, h = GRU<hidden_size=3, linear_before_reset=1>(x, w3, w3)  t = Squeeze(s, one)
        y = LSTM<hidden_size=3>(t, w4, w4, b)""",
        {"w3": normal(1, 9, 3), "w4": normal(1, 12, 3), "b": normal(1, 24), "one": integers(1)}),
    "messages": (23, (4, 3), """
        m = Gather(x, senders)  s = Shape(m)  e = Expand(receivers, s)
        a = ScatterElements<reduction="add">(x, e, m)  b = ScatterElements<axis=1, reduction="max">(a, own, x)
        v, i = TopK(b, two)  y = GatherElements<axis=1>(x, i)""",
        {"senders": integers(0, -1, 2, 2, 1), "receivers": integers([1], [1], [0], [3], [1]),
         "own": RNG.integers(3, size=(4, 3)), "two": integers(2)}),
    "control": (23, (4, 3), """
        t = ReduceSum<keepdims=0>(x)  p = Greater(t, zero)
        a = If(p) <then_branch = up () => (float[4, 3] u) { u = Exp(x) },
                   else_branch = down () => (float[4, 3] d) { d = Neg(x) }>
        h, rows = Scan(w, a) <num_scan_inputs = 1, body = step (float[3] old, float[3] row) =>
            (float[3] new, float[3] out) { m = Mul(old, w)  new = Add(m, row)  out = Tanh(new) }>
        y = Loop(three, yes, rows) <body = again (int64 i, bool go, float[4, 3] z) =>
            (bool on, float[4, 3] next) { on = Identity(go)  next = Mul(z, h) }>""",
        {"zero": np.float32(0), "w": normal(3), "three": np.int64(3), "yes": np.True_}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_operators_agree_with_the_reference_and_are_planned(imported, name):
    opset, shape, nodes, stored = CASES[name]
    proto = model_of(f"net (float[{', '.join('?' * len(shape))}] x) => (y) {{ {nodes} }}", opset, **stored)
    model, x = imported(proto), normal(*shape)
    [want] = ReferenceEvaluator(proto).run(None, {"x": x})
    np.testing.assert_allclose(jax.jit(model.apply)(model.params, x), want, atol=1e-4, rtol=1e-4)
    assert jax.eval_shape(model.half().apply, model.params, x).dtype == np.float16
    gradient = jax.grad(lambda params, x: model.apply(params, x).sum(), (0, 1))
    assert not ipujax.jit(gradient).report(model.params, x).rough_ops


def test_softmax_before_opset_13_takes_all_later_axes(imported):
    x = normal(2, 3, 4)
    old, new = (
        imported(model_of("net (float[2, 3, 4] x) => (y) { y = Softmax<axis=1>(x) }", n)) for n in (11, 13)
    )
    np.testing.assert_allclose(old.apply({}, x), jax.nn.softmax(x, (1, 2)), rtol=1e-5)
    np.testing.assert_allclose(new.apply({}, x), jax.nn.softmax(x, 1), rtol=1e-5)


@pytest.mark.parametrize(("producer", "last"), [("", 0.5), ("pytorch", 1)])
def test_a_partial_window_is_averaged_as_its_exporter_means(imported, producer, last):
    pool = "AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>"
    model = imported(model_of(f"net (float[1, 1, 3] x) => (y) {{ y = {pool}(x) }}", producer=producer))
    assert model.apply({}, np.ones((1, 1, 3))).ravel().tolist() == [1, last]


def test_a_float16_batch_norm_takes_the_memory_of_flaxs(imported):
    ones = np.ones(32, np.float32)
    norms = " ".join(
        f"c{i} = Conv(x{i}, w)  n{i}, m{i}, v{i} = BatchNormalization<training_mode=1>(c{i}, s, s, u, u) "
        f"x{i + 1} = Relu(n{i})"
        for i in range(4)
    )
    text = f"net (float16[n, 32, 64, 64] x0) => (x4) {{ {norms} }}"
    model = imported(model_of(text, w=normal(32, 32, 1, 1), s=ones, u=ones)).half()

    def with_flax(params, x):
        variables = {
            "params": dict.fromkeys(["scale", "bias"], params["s"]),
            "batch_stats": {"mean": ones, "var": ones},
        }
        for _ in range(4):
            x = jax.lax.conv(x, params["w"].astype(x.dtype), (1, 1), "VALID")
            norm = flax.linen.BatchNorm(False, axis=1, dtype=x.dtype)
            x = jax.nn.relu(norm.apply(variables, x, mutable=True)[0])
        return x

    def peak(fn):
        gradient = ipujax.jit(jax.grad(lambda *args: fn(*args).mean()))
        return gradient.report(
            model.params, jax.ShapeDtypeStruct((64, 32, 64, 64), np.float16)
        ).peak_bytes.max()

    assert peak(model.apply) == pytest.approx(peak(with_flax), rel=0.03)


def test_a_float16_model_narrows_the_constants_that_start_a_loop_or_end_a_branch(imported):
    text = """net (float[3] x, bool p) => (y) {
        s = Shape(x)  zeros = ConstantOfShape(s)
        total = Loop(three, , zeros) <body = again (int64 i, bool go, float[3] z) =>
            (bool on, float[3] next) { on = Identity(go)  next = Add(z, x) }>
        y = If(p) <then_branch = up () => (float[3] u) { u = Identity(total) },
                   else_branch = down () => (float[3] d) { d = Identity(zeros) }> }"""
    model = imported(model_of(text, three=np.int64(3))).half()
    assert model.apply({}, np.float32([1, 2, 3]), True).tolist() == [3, 6, 9]
    assert model.apply({}, np.float32([1, 2, 3]), False).tolist() == [0, 0, 0]


@pytest.mark.parametrize("least", [np.finfo(np.float32).min, np.float32(-1e9)])
def test_a_mask_times_a_huge_negative_number_still_masks_in_float16(imported, least):
    text = (
        "net (float[3] x, float[3] hidden) => (y) { m = Mul(hidden, least)  s = Add(x, m)  y = Softmax(s) }"
    )
    model = imported(model_of(text, least=least)).half()
    assert model.apply({}, np.ones(3), np.float32([0, 0, 1])).tolist() == [0.5, 0.5, 0]


def test_a_float16_loss_is_summed_in_float32(imported):
    text = "net (float[n, 2] x, int64[n] labels) => (y) { y = NegativeLogLikelihoodLoss(x, labels) }"
    loss = imported(model_of(text)).half().apply({}, np.full((8192, 2), -10.0), np.zeros(8192, int))
    assert loss == 10 and loss.dtype == np.float16


def test_an_expanded_zero_is_no_bias(imported):
    text = "net (float[1, 2, 3] x) => (y) { b = Expand(zero, two)  y = Conv(x, w, b) }"
    model = imported(model_of(text, zero=np.float32(0), two=integers(2), w=normal(2, 2, 1)))
    assert "add" not in {
        eqn.primitive.name for eqn in jax.make_jaxpr(model.apply)(model.params, normal(1, 2, 3)).eqns
    }


def test_edges_are_scattered_by_rows(imported):
    model = imported(model_of("""net (float[4, 3] x, int64[4, 1] to) => (y) {
        s = Shape(x)  e = Expand(to, s)  y = ScatterElements<reduction="add">(x, e, x) }"""))  # fmt: skip
    jaxpr = jax.make_jaxpr(model.apply)({}, normal(4, 3), np.zeros((4, 1), int))
    [scatter] = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scatter-add")
    assert scatter.invars[1].aval.size == 4


def test_only_weights_are_params(imported):
    text = """net (float[n, 2, 3] x) => (y) {
        a = BatchNormalization(x, scale, bias, mean, variance)  b = Mul(a, half)
        twice = Add(zoom, zoom)  y = Resize(b, , twice) }"""
    stored = dict.fromkeys(["scale", "bias", "mean", "variance"], np.ones(2, np.float32))
    model = imported(model_of(text, half=np.float32(0.5), zoom=np.float32([0.5, 0.5, 1]), **stored))
    assert set(model.params) == {"scale", "bias"}
    assert jax.eval_shape(model.apply, model.params, normal(5, 2, 3)).shape == (5, 2, 6)


def test_a_tied_embedding_returns_to_its_ipu(imported):
    proto = model_of(
        """net (int64[n] ids) => (y) {
        x = Gather(table, ids)  h = MatMul(x, w)  y = Gemm<transB=1>(h, table) }""",
        11,
        table=normal(10, 8),
        w=normal(8, 8),
    )
    for stage, (node, ipu) in enumerate(zip(proto.graph.node, (0, 1, 0))):
        places = {"__ipu_number": ipu, "__pipeline_stage": stage, "__execution_context": "Normal"}
        node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in places.items())
    model = imported(proto)
    step = ipujax.train_step(
        lambda *args: model.apply(*args).mean(), optax.sgd(1), system="bow-pod4", micro_batches=6
    )
    assert step.report(model.params, step.init(model.params), np.zeros(6, int)).stage_ipus == (0, 1, 0)


def linear():
    return model_of("net (float[n, 4] x) => (y) { y = MatMul(x, w) }", w=np.eye(4, dtype=np.float32))


def test_external_weights_are_read_from_the_models_folder_alone(imported, tmp_path):
    model = imported(linear(), save_as_external_data=True, location="w.bin", size_threshold=0)
    np.testing.assert_array_equal(model.params["w"], np.eye(4))
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "w.bin")
    (inner / "short.bin").write_bytes(b"1234")
    causes = dict.fromkeys(["../w.bin", str(tmp_path / "w.bin"), "link.bin"], "outside the model's folder")
    for location, cause in (
        causes | dict.fromkeys(["absent.bin", "short.bin"], "'w' cannot be read")
    ).items():
        proto = onnx.load(tmp_path / "net.onnx", load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        (inner / "net.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(ValueError, match=cause):
            ipujax.from_onnx(inner / "net.onnx")


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "no graph"),
        (linear().SerializeToString()[:-30], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04", "PyTorch checkpoint"),
        (model_of("net (float x) => (y) { y = Add(x, w) }").SerializeToString(), "reads 'w', which no"),
        (model_of("net (float x) => (y) { y = Add(x) }").SerializeToString(), "Add 'y' is malformed"),
        (model_of("net (string x) => (y) { y = Identity(x) }").SerializeToString(), "STRING"),
        (model_of("net (float x) => (y) { y = Abs(x) }", 999).SerializeToString(), "opset 999"),
        (
            model_of("""net (bool x) => (y) { a = lab.Stir(x)  b = Relu<sharp=1>(a)  y = If(b) <
                then_branch = t () => (u) { u = lab.Boil(x) }, else_branch = e () => (v) { v = Abs(x) }> }
            """).SerializeToString(),
            "lacks: Relu with sharp, lab.Boil, lab.Stir",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, raw, cause):
    (tmp_path / "net.onnx").write_bytes(raw)
    with pytest.raises(ValueError, match=f"net.onnx: .*{cause}"):
        ipujax.from_onnx(tmp_path / "net.onnx")


def test_bad_arguments_are_named(imported):
    model = imported(linear())
    with pytest.raises(ValueError, match=r"x: float32\[n, 4\].*\[2, 5\]"):
        model.apply(model.params, normal(2, 5))
    with pytest.raises(ValueError, match="differs in 'v'"):
        model.apply({"v": normal(4, 4)}, normal(2, 4))
    model = imported(model_of("net (float[n] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    with pytest.raises(ValueError, match=r"Reshape 'y'.*'s' depends on the data"):
        jax.jit(model.apply)({}, normal(4), integers(2, 2))


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install 'ipujax\[onnx\]'"):
        ipujax.from_onnx("net.onnx")
