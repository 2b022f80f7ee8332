"""Published runs whose tables give a configuration but no program, rebuilt from the cells of their rows.

What a row leaves open is assumed here, once and for every row, and listed in docs/benchmarks.md.
"""

import bisect
import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.analysis.validation.cells import Row
from ipujax.analysis.validation.published import Encoder, Training, halves_of
from ipujax.models import ResNet50
from ipujax.plan import Plan
from ipujax.timing import Work

T = TypeVar("T")
Cells = Mapping[str, str]
_shape = jax.ShapeDtypeStruct
_xent = optax.softmax_cross_entropy_with_integer_labels

_RESNET_GROUP_STARTS, _RESNET_BLOCKS = (0, 3, 7, 13), 16
# graphcore-research/hydronet-gnn pads each molecule to so many atoms, each with so many neighbours.
_ATOMS, _NEIGHBOURS, _ELEMENTS = 32, 28, 100
_GAUSSIANS, _CUTOFF = 25, 6.0


class Run(NamedTuple):
    """A transformed function that still lacks its system, and the shapes of its arguments."""

    system: ipujax.System
    transform: Callable[..., Any]
    args: tuple[Any, ...]
    updates_per_call: float = 1  # the run's device iterations, which share the cost of a call

    def plan(self, **fields: float) -> Plan:
        plan = self.transform(system=self.system.replace(**fields)).plan(*self.args)
        counts = plan.counts.copy()
        counts[..., Work._fields.index("host_calls")] /= self.updates_per_call
        return dataclasses.replace(plan, counts=counts)


def from_cells(row: Row, rebuild: Callable[[Cells], T]) -> T:
    """Whatever is wrong with the cells becomes an error that names the row's line."""
    try:
        return rebuild({name: row.text(name) for name in row.table.columns})
    except KeyError as error:
        raise row.table.error(row.row, f"{error} is missing, or is not a value that is known") from error
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise row.table.error(row.row, f"this row cannot be rebuilt: {error}") from error


def lamb(moment_dtype: str | None = None) -> optax.GradientTransformation:
    """LAMB, with a type for its first moment."""
    adam = optax.scale_by_adam(eps=1e-4, mu_dtype=moment_dtype)
    return optax.chain(
        adam, optax.add_decayed_weights(0.01), optax.scale_by_trust_ratio(), optax.scale(-1e-3)
    )


def extras(cells: Cells) -> dict[str, str]:
    """The `key=value` pairs of `config_extra`."""
    return {
        key: value for key, _, value in (pair.partition("=") for pair in cells["config_extra"].split(";"))
    }


def _system(cells: Cells) -> ipujax.System:
    ipus, pods = int(cells["n_ipus"]), {"Bow": "bow-pod", "GC200": "pod", "Mk2": "pod"}[cells["chip"]]
    return ipujax.system(f"{pods}{max(4, 1 << (ipus - 1).bit_length())}", ipus=ipus)


def _counts(cells: Cells) -> tuple[int, int, int]:
    return int(cells["micro_batch"]), int(cells["grad_accum"]), int(cells["replicas"])


def packed_bert(cells: Cells) -> tuple[Run, float] | None:
    """One update, and its sequences. None unless the row says how many fill a pack."""
    options, (rows, micro_batches, replicas) = extras(cells), _counts(cells)
    if "avg_seq_per_pack" not in options:
        return None
    if "att_ffn_placement" in options:
        placement = json.loads(options["att_ffn_placement"])
        half_ipus = tuple(ipu for ipu, halves in placement for _ in range(sum(halves)))
    else:
        half_ipus = halves_of([0] * int(options["encoder_start_ipu"]) + json.loads(cells["layers_per_ipu"]))
    hidden, heads, vocab, length, predictions = (
        int(cells[name]) for name in ("hidden", "heads", "vocab", "seq_len", "mask_tokens")
    )
    settings = Training(attention_dropout=options["no_attn_dropout"] == "False")
    model = Encoder(half_ipus, hidden, heads, vocab, length, "tied", predictions, settings)
    optimizer = lamb(options.get("lamb_m_dtype", "").lower() or None)
    packs = rows * micro_batches * replicas
    transform = functools.partial(
        ipujax.train_step,
        model.loss,
        optimizer,
        micro_batches=micro_batches,
        replicas=replicas,
        offload="optimizer" if cells["optimizer_state"] == "offchip" else None,
        memory_proportion=json.loads(cells["amp"]),
        partials="float16",
    )
    arguments = model.arguments(optimizer, packs, options.get("lamb_accl_dtype", "float32").lower())
    return Run(_system(cells), transform, arguments), packs * float(options["avg_seq_per_pack"])


def resnet(cells: Cells) -> tuple[Run, int]:
    """One update, and its images. As in the runs, the stages share an IPU and are recomputed."""
    rows, micro_batches, replicas = _counts(cells)
    loss, variables = _resnet_loss(_stage_ends(extras(cells).get("pipeline_splits")))
    optimizer = optax.lars(0.1) if cells["optimizer"] == "LARS" else optax.sgd(0.1, 0.9)
    transform = functools.partial(
        ipujax.train_step,
        loss,
        optimizer,
        has_state=True,
        micro_batches=micro_batches,
        replicas=replicas,
        schedule="sequential",
        recompute=True,
        shard_optimizer=False,
        memory_proportion=json.loads(cells["amp"]),
        partials="float16",
    )
    images, params = rows * micro_batches * replicas, variables["params"]
    batch = _shape((images, 224, 224, 3), jnp.uint8), _shape((images,), jnp.int32)
    args = params, variables["batch_stats"], jax.eval_shape(optimizer.init, params), batch
    is_looped = cells.get("framework", "").startswith("TF")  # TensorFlow stays on the IPUs for many updates
    return Run(_system(cells), transform, args, math.inf if is_looped else 1), images


def _stage_ends(splits: str | None) -> tuple[int, ...]:
    """The blocks after which a stage ends: `b2/0/relu` and `stage2/unit1/relu` both name block 3."""
    if splits is None:
        return tuple(range(_RESNET_BLOCKS - 1))
    places = [(*map(int, re.findall(r"\d+", name)), "unit" in name) for name in json.loads(splits)]
    return tuple(_RESNET_GROUP_STARTS[group - 1] + block - from_one for group, block, from_one in places)


@functools.cache  # the same function is traced once, however many rows use it
def _resnet_loss(stage_ends: tuple[int, ...]) -> tuple[Callable[..., Any], Any]:
    model = ResNet50(dtype="float16", param_dtype="float16")
    stages = {f"layer_{block}": bisect.bisect_left(stage_ends, block) for block in range(_RESNET_BLOCKS)}
    stages |= {"stem": 0, "head": len(stage_ends)}

    def marked(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.BatchNorm):  # Flax would widen it; the runs were all float16
            object.__setattr__(context.module, "force_float32_reductions", False)
        if context.module.name not in stages:
            return method(*args, **kwargs)
        with ipujax.virtual_graph(0), ipujax.pipeline_stage(stages[context.module.name]):
            return method(*args, **kwargs)

    def loss(params: Any, state: Any, batch: Any) -> Any:
        variables, images = {"params": params, "batch_stats": state}, batch[0].astype(jnp.float16) / 255
        with nn.intercept_methods(marked):
            logits, changed = model.apply(variables, images, train=True, mutable=["batch_stats"])
        return _xent(logits.astype(jnp.float32), batch[1]).mean(), changed["batch_stats"]

    return loss, jax.eval_shape(model.init, jax.random.key(0), _shape((1, 224, 224, 3), jnp.float16))


class _SchNet(nn.Module):
    """Padded molecules to energies. The neighbours are found on the IPU, and every slot is an edge."""

    layers: int
    hidden: int

    @nn.compact
    def __call__(self, elements: jax.Array, positions: jax.Array) -> jax.Array:
        molecules, atoms = len(elements), elements.size
        squared = jnp.square(positions[:, :, None] - positions[:, None]).sum(-1)
        nearest, neighbours = jax.lax.top_k(-squared, _NEIGHBOURS)
        senders = (neighbours + _ATOMS * jnp.arange(molecules)[:, None, None]).ravel()
        receivers = jnp.repeat(jnp.arange(atoms), _NEIGHBOURS)
        distance = jnp.sqrt(-nearest).reshape(-1, 1)
        basis = jnp.exp(-8 * jnp.square(distance - jnp.linspace(0, _CUTOFF, _GAUSSIANS)))
        envelope = 0.5 + 0.5 * jnp.cos(distance * (jnp.pi / _CUTOFF))

        def two_layers(x: jax.Array, inner: int = self.hidden, outputs: int = self.hidden) -> jax.Array:
            x = nn.Dense(inner)(x)
            return nn.Dense(outputs)(jnp.log1p(jnp.exp(-abs(x))) + nn.relu(x) - 0.693)  # shifted softplus

        x = nn.Embed(_ELEMENTS, self.hidden)(elements.ravel())
        for _ in range(self.layers):
            messages = nn.Dense(self.hidden, use_bias=False)(x)[senders] * (two_layers(basis) * envelope)
            x += two_layers(jax.ops.segment_sum(messages, receivers, atoms))
        return two_layers(x, self.hidden // 2, 1).reshape(molecules, -1).sum(1)


def schnet(cells: Cells) -> tuple[Run, int]:
    """One update, and its graphs. The data was synthetic, and one call ran `device_iterations` updates."""
    rows, micro_batches, replicas = _counts(cells)
    graphs, model = rows * micro_batches * replicas, _SchNet(int(cells["layers"]), int(cells["hidden"]))
    inputs = _shape((graphs, _ATOMS), jnp.int32), _shape((graphs, _ATOMS, 3), jnp.float32)
    params, optimizer = jax.eval_shape(model.init, jax.random.key(0), *inputs), optax.adam(1e-3)

    def loss(params: Any, batch: Any) -> jax.Array:
        return optax.squared_error(jnp.asarray(model.apply(params, *batch[0])), batch[1]).mean()

    transform = functools.partial(
        ipujax.train_step,
        loss,
        optimizer,
        micro_batches=micro_batches,
        replicas=replicas,
        shard_optimizer=False,
    )
    system = _system(cells).replace(host_bytes_per_second=1e30, host_server_bytes_per_second=1e30)
    args = params, jax.eval_shape(optimizer.init, params), (inputs, _shape((graphs,), jnp.float32))
    return Run(system, transform, args, int(cells.get("device_iterations") or 1)), graphs


def mlp(widths: Sequence[int], samples: int, **options: Any) -> Run:
    """One update of a float32 classifier on GC200s, with GELU, and Adam's first moment in float16."""
    params = [(_shape(pair, "float32"), _shape(pair[1:], "float32")) for pair in itertools.pairwise(widths)]
    optimizer = optax.adam(1e-3, mu_dtype="float16")

    def loss(params: Any, batch: Any) -> jax.Array:
        x, labels = batch
        for weight, bias in params[:-1]:
            x = nn.gelu(x @ weight + bias)
        return _xent(x @ params[-1][0] + params[-1][1], labels).mean()

    batch = _shape((samples, widths[0]), "float32"), _shape((samples,), "int32")
    transform = functools.partial(ipujax.train_step, loss, optimizer, **options)
    args = params, jax.eval_shape(optimizer.init, params), batch
    return Run(ipujax.system("gc200", ipus=options["replicas"]), transform, args)


def matmuls(cells: Cells, shapes: list[tuple[int, ...]]) -> Run:
    """A product of matrices from left to right. Float16 uses float16 partial sums, as its timings did."""
    dtype = {"fp16": "float16", "fp32": "float32"}[cells["precision"]]
    transform = functools.partial(ipujax.jit, lambda *xs: functools.reduce(jnp.matmul, xs), partials=dtype)
    return Run(_system(cells), transform, tuple(_shape(shape, dtype) for shape in shapes))


class _NanoGPT(nn.Module):
    """GPT-2's architecture, with the whole attention matrix in memory."""

    layers: int
    hidden: int
    heads: int
    vocab: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words, length = nn.Embed(self.vocab, self.hidden), tokens.shape[1]
        x = words(tokens) + self.param("places", nn.initializers.zeros, (1, length, self.hidden))
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens[:1]))
            x += nn.Dense(self.hidden)(nn.gelu(nn.Dense(4 * self.hidden)(nn.LayerNorm()(x))))
        return words.attend(nn.LayerNorm()(x))


def nanogpt(cells: Cells) -> Run:
    """One float32 AdamW update, without accumulation, recomputation or sharding."""
    model = _NanoGPT(*(int(cells[name]) for name in ("layers", "hidden", "heads", "vocab")))
    replicas, optimizer = int(cells["replicas"]), optax.adamw(1e-3)
    tokens = _shape((int(cells["micro_batch"]) * replicas, int(cells["seq_len"])), jnp.int32)
    transform = functools.partial(
        ipujax.train_step,
        lambda params, batch: _xent(jnp.asarray(model.apply(params, batch[0])), batch[1]).mean(),
        optimizer,
        replicas=replicas,
        shard_optimizer=False,
        memory_proportion=float(cells["amp"]),
    )
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    return Run(_system(cells), transform, (params, jax.eval_shape(optimizer.init, params), (tokens, tokens)))
