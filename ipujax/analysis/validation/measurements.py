"""Times measured on real IPUs, as programs that can be planned. docs/accuracy.md has the columns."""

import functools
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.analysis.validation import rebuilt, served
from ipujax.analysis.validation.cells import Row, read_rows
from ipujax.analysis.validation.products import MOST_CELLS, Product
from ipujax.analysis.validation.published import HEADS, Encoder, Training, halves_of
from ipujax.analysis.validation.rebuilt import Run
from ipujax.plan import Plan

_DTYPES = {"fp8": "float8_e4m3fnuz", "fp16": "float16", "fp32": "float32"}
_INDEXING_FOLDS = 4  # one benchmark has all the gathers, so they are left out by the table's length
_shape = jax.ShapeDtypeStruct


class Case(NamedTuple):
    table: str
    label: str
    family: str  # cross-validation leaves out all the rows of one family, whatever their table
    seconds: float  # measured
    run: Run

    @property
    def is_model(self) -> bool:
        """Whether it is a whole model, as opposed to one operation."""
        return TABLES[self.table] not in (_matmul, _sparse_matmul, _gather_scatter)

    def plan(self, **fields: float) -> Plan:
        """With some fields of its system changed."""
        return self.run.plan(**fields)


Timed = tuple[str, str, float, Run]  # a case without its table


def read_cases(folder: str | os.PathLike[str], tables: Collection[str] = ()) -> list[Case]:
    """The rows of these tables, or of all `TABLES`, as far as the folder has them."""
    found = ((name, TABLES[name](row)) for name in tables or TABLES for row in read_rows(folder, name))
    return [Case(name, *timed) for name, timed in found if timed]


def _family(row: Row) -> str:
    """BERT-Base and BERT-Large are one family, and so are GPT-2 small and GPT-2 XL."""
    return re.split(r"[- /]", row.name("model"))[0].upper()


def _product(row: Row) -> Product:
    dtype = _DTYPES[row.choice("dtype", ("fp16", "fp32"))]
    partials = _DTYPES[row.choice("partials", ("fp16", "fp32"))] if row.has("partials") else dtype
    return Product(row.system(), dtype, partials, *map(row.count, "mkn"))


def _matmul(row: Row) -> Timed:
    """`value` is in TFLOP/s."""
    product = _product(row)
    seconds = 2e-12 * product.m * product.k * product.n / row.positive("value")
    return str(product), f"{product.dtype} products on {product.system.name}", seconds, product.dense()


def _sparse_matmul(row: Row) -> Timed:
    """`value` is in TFLOP/s of non-zero work, or is a speed-up over the modeled dense product."""
    product = _product(row)
    side = row.count("block")
    if product.m % side or product.k % side:
        raise row.error("block", "a divisor of m and k")
    if product.m * product.k > MOST_CELLS * side**2:
        raise row.error("block", f"large enough to leave at most {MOST_CELLS:,} blocks in the matrix")
    density = row.positive("density")
    if density > 1:
        raise row.error("density", "a share like 0.125")
    run = product.sparse(side, density)
    if not run.args[0].size:
        raise row.error("density", "enough to leave at least one block")
    if row.choice("unit", ("speed-up", "tflop/s")) == "speed-up":
        seconds = product.dense().plan().step_seconds() / row.positive("value")
    else:
        seconds = 2e-12 * run.args[0].size * product.n / row.positive("value")
    label = f"{product}, {density:g} of blocks of {side}"
    return label, f"sparse products of {product.m} rows", seconds, run


def _take(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices]


def _gather_scatter(row: Row) -> Timed:
    """`value` is in cycles."""
    operation = row.choice("op", ("gather", "scatter_add"))
    inputs, width, outputs = map(row.count, ("num_inputs", "num_features", "num_outputs"))
    fn = _take if operation == "gather" else functools.partial(jax.ops.segment_sum, num_segments=outputs)
    indices = _shape((outputs if operation == "gather" else inputs,), jnp.int32)
    run = Run(row.system(), functools.partial(ipujax.jit, fn), (_shape((inputs, width), "float32"), indices))
    seconds = row.positive("value") / run.system.clock_hz
    family = f"indexing, fold {inputs.bit_length() % _INDEXING_FOLDS}"
    return f"{operation} {inputs}x{width} to {outputs}", family, seconds, run


def _optimizer(row: Row) -> optax.GradientTransformation:
    name = row.choice("optimizer", ("adam", "adamw", "lamb", "sgd"))
    moment = row.choice("moment_dtype", ("float16", "float32")) if row.has("moment_dtype") else None
    if name == "sgd":
        return optax.sgd(1e-3, momentum=0.9, accumulator_dtype=moment)
    if name == "lamb":
        return rebuilt.lamb(moment)
    return {"adam": optax.adam, "adamw": optax.adamw}[name](1e-3, mu_dtype=moment)


def _offload(row: Row) -> str | None:
    return (
        "optimizer" if row.choice("optimizer_state", ("streaming", "onchip", "sram")) == "streaming" else None
    )


def _transformer(row: Row) -> Timed:
    """`value` is in sequences a second."""
    model = Encoder(
        half_ipus=halves_of(row.counts("layers_per_ipu", 0)),
        hidden=row.count("hidden"),
        heads=row.count("heads"),
        vocab=row.count("vocab", 0),
        seq_len=row.count("seq_len"),
        head=row.choice("head", HEADS),
        predictions=row.count("predictions", 0),
        settings=row.settings(Training),
    )
    optimizer = _optimizer(row)
    rows, micro_batches, replicas = map(row.count, ("micro_batch", "micro_batches", "replicas"))
    transform = functools.partial(
        ipujax.train_step,
        model.loss,
        optimizer,
        micro_batches=micro_batches,
        replicas=replicas,
        offload=_offload(row),
        memory_proportion=row.proportions("memory_proportion"),
        partials="float16",
    )
    sequences = rows * micro_batches * replicas
    run = Run(row.system(), transform, model.arguments(optimizer, sequences))
    label = f"{row.name('model')}, length {model.seq_len}, {rows} x {micro_batches} x {replicas}"
    return label, _family(row), sequences / row.positive("value"), run


def _served(row: Row) -> served.Transformer:
    return served.Transformer(
        hidden=row.count("hidden"),
        heads=row.count("heads"),
        ffn=row.count("ffn"),
        vocab=row.count("vocab", 0),
        dtype=_DTYPES[row.choice("dtype", _DTYPES)],
        settings=row.settings(served.Serving),
    )


def inference_run(row: Row) -> tuple[str, Run]:
    """A label and a call on one IPU. Its I/O tiles compute nothing, and the host's copies are left out."""
    precision, rows = row.choice("dtype", _DTYPES), row.count("batch")
    label = f"{row.name('model')}, {precision}, batch {rows}"
    if row.name("model").lower().startswith("resnet-50"):
        fn, args = served.resnet50(_DTYPES[precision], rows)
    else:
        fn, args = _served(row).encoder(row.count("layers"), rows, row.count("seq_len"))
        label += f", length {row.count('seq_len')}"
    transform = functools.partial(
        ipujax.jit,
        fn,
        partials="float32" if precision == "fp32" else "float16",
        memory_proportion=row.proportions("memory_proportion") if row.has("memory_proportion") else None,
    )
    io_tiles = row.count("io_tiles", 0) if row.has("io_tiles") else 0
    return label, Run(row.system(io_tiles=io_tiles), transform, args)


def _inference(row: Row) -> Timed:
    """`value` is in samples a second."""
    label, run = inference_run(row)
    return label, _family(row), row.count("batch") / row.positive("value"), run


def _decoding(row: Row) -> Timed:
    """`value` is in milliseconds a token."""
    layers, rows, length = row.counts("layers_per_ipu", 0), row.count("batch"), row.count("cache_len")
    fn, args = _served(row).decoder(layers, rows, length)
    run = Run(row.system(ipus=len(layers)), functools.partial(ipujax.jit, fn), args)
    label = f"{row.name('model')}, batch {rows}, on {run.system.name}"
    return label, _family(row), length * row.positive("value") / 1e3, run


def _large_model(row: Row) -> Timed:
    """`value` is in seconds for an update or a token. Weights are streamed a layer at a time, in phases."""
    if row.has("encoder_layers") and row.count("encoder_layers", 0):
        raise ValueError(f"{row.name('model')} has an encoder, and only decoders can be rebuilt")
    logits, params = _served(row).uncached_decoder(row.count("layers"))
    shards, micro_batches = row.count("shards"), row.count("micro_batches")
    tokens = _shape((micro_batches * row.count("micro_batch"), row.count("seq_len")), jnp.int32)
    options = {"micro_batches": micro_batches, "shards": shards, "schedule": "phased", "partials": "float16"}

    def last_logits(params: Any, tokens: jax.Array) -> jax.Array:
        return logits(params, tokens)[:, -1]

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens), tokens).mean()

    if (task := row.choice("task", ("finetune", "generate"))) == "generate":
        transform = functools.partial(ipujax.pipeline, last_logits, **options)
        arguments = params, tokens
    else:
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
        transform = functools.partial(ipujax.train_step, loss, optimizer, **options)
        wide = jax.tree.map(lambda weight: _shape(weight.shape, jnp.float32), params)
        arguments = params, jax.eval_shape(optimizer.init, wide), tokens
    run = Run(row.system(ipus=shards), transform, arguments)
    return f"{row.name('model')}, {task}, {shards} shards", "streamed decoders", row.positive("value"), run


def _mlp_offload(row: Row) -> Timed | None:
    """`value` is in samples a second. Rows that shard only some of the large tensors are left out."""
    sharded = row.name("sharded").lower()
    if sharded != "none" and not sharded.startswith("all"):
        return None
    counts = {name: row.count(name) for name in ("micro_batches", "replicas")}
    samples = row.count("micro_batch") * counts["micro_batches"] * counts["replicas"]
    run = rebuilt.mlp(
        row.counts("widths"), samples, offload=_offload(row), shard_optimizer=sharded != "none", **counts
    )
    label = f"MLP, state in {row.text('optimizer_state')}, sharded: {sharded}"
    return label, "MLP", samples / row.positive("value"), run


def _end_to_end(row: Row) -> Timed | None:
    """`value` is in samples a second. Rows of other models than these are left out."""
    rebuilders = {"BERT-Large": rebuilt.packed_bert, "ResNet-50": rebuilt.resnet, "SchNet": rebuilt.schnet}
    rebuild = next((rebuilders[name] for name in rebuilders if row.name("model").startswith(name)), None)
    if rebuild is None or not (found := rebuilt.from_cells(row, rebuild)):
        return None
    run, samples = found
    batch = " x ".join(map(row.text, ("micro_batch", "grad_accum", "replicas")))
    label = f"{row.name('id')} {row.name('model')} on {row.name('chip')}, {batch}"
    return label, _family(row), samples / row.positive("value"), run


TABLES: dict[str, Callable[[Row], Any]] = {
    "matmul": _matmul,
    "matmul_chips": _matmul,
    "sparse_matmul": _sparse_matmul,
    "gather_scatter": _gather_scatter,
    "transformers": _transformer,
    "transformers_other": _transformer,
    "inference": _inference,
    "decoding": _decoding,
    "large_models": _large_model,
    "mlp_offload": _mlp_offload,
    "end_to_end": _end_to_end,
}
