"""Published runs that no constant was fitted to, rebuilt from the cells of their rows.

What a row leaves open is assumed here, once and for every row, and listed in docs/benchmarks.md.
"""

import bisect
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.analysis.validation.published import Encoder, halves_of
from ipujax.models import ResNet50
from ipujax.train import RunConfig, workload

Cells = Mapping[str, str]
_shape = jax.ShapeDtypeStruct
_xent = optax.softmax_cross_entropy_with_integer_labels

_RESNET_GROUP_STARTS, _RESNET_BLOCKS = (0, 3, 7, 13), 16
_QM9_ATOMS, _QM9_ELEMENTS = 18, 5  # of a mean molecule; at 6 Å nearly every pair of its atoms is an edge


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


def packed_bert(cells: Cells) -> tuple[ipujax.Report, float] | None:
    """One update's report, and its sequences. None unless the row says how many fill a pack."""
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
    dropout = options["no_attn_dropout"] == "False"
    model = Encoder(half_ipus, hidden, heads, vocab, length, "tied", predictions, dropout)
    optimizer, packs = optax.lamb(1e-3, eps=1e-4), rows * micro_batches * replicas
    step = ipujax.train_step(
        model.loss,
        optimizer,
        micro_batches=micro_batches,
        replicas=replicas,
        system=_system(cells),
        offload="optimizer" if cells["optimizer_state"] == "offchip" else None,
        memory_proportion=json.loads(cells["amp"]),
        partials="float16",
    )
    arguments = model.arguments(optimizer, packs, options.get("lamb_accl_dtype", "float32").lower())
    return step.report(*arguments), packs * float(options["avg_seq_per_pack"])


def resnet(cells: Cells) -> tuple[ipujax.Report, int]:
    """One update's report, and its images. As in the runs, the stages share an IPU and are recomputed."""
    rows, micro_batches, replicas = _counts(cells)
    loss, variables = _resnet_loss(_stage_ends(extras(cells).get("pipeline_splits")))
    optimizer = optax.lars(0.1) if cells["optimizer"] == "LARS" else optax.sgd(0.1, 0.9)
    step = ipujax.train_step(
        loss,
        optimizer,
        has_state=True,
        micro_batches=micro_batches,
        replicas=replicas,
        system=_system(cells),
        schedule="sequential",
        recompute=True,
        memory_proportion=json.loads(cells["amp"]),
        partials="float16",
    )
    images, params = rows * micro_batches * replicas, variables["params"]
    batch = _shape((images, 224, 224, 3), jnp.uint8), _shape((images,), jnp.int32)
    return step.report(params, variables["batch_stats"], jax.eval_shape(step.init, params), batch), images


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


def schnet(cells: Cells) -> tuple[ipujax.Report, int]:
    """One update's report, and its graphs. The runs used synthetic data, so the host costs nothing."""
    graphs, micro_batches, replicas = _counts(cells)
    config = RunConfig(
        model="schnet", layers=int(cells["layers"]), hidden=int(cells["hidden"]), outputs=1, optimizer="adam",
        node_features=_QM9_ELEMENTS, pack_graphs=graphs, pack_nodes=graphs * _QM9_ATOMS,
        pack_edges=graphs * _QM9_ATOMS * (_QM9_ATOMS - 1),
        micro_batch_size=1, micro_batches=micro_batches, replicas=replicas,
    )  # fmt: skip
    system = _system(cells).replace(
        host_bytes_per_second=1e30, host_server_bytes_per_second=1e30, host_round_trip_seconds=0
    )
    return workload(config).report(system=system, stages=()), graphs * micro_batches * replicas


def matmuls(cells: Cells, shapes: list[tuple[int, ...]]) -> ipujax.Report:
    """A product of matrices from left to right. Float16 uses float16 partial sums, as its timings did."""
    dtype = {"fp16": "float16", "fp32": "float32"}[cells["precision"]]
    product = ipujax.jit(lambda *xs: functools.reduce(jnp.matmul, xs), system=_system(cells), partials=dtype)
    return product.report(*(_shape(shape, dtype) for shape in shapes))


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


def nanogpt(cells: Cells) -> ipujax.Report:
    """One float32 AdamW update, without accumulation or recomputation."""
    model = _NanoGPT(*(int(cells[name]) for name in ("layers", "hidden", "heads", "vocab")))
    replicas = int(cells["replicas"])
    tokens = _shape((int(cells["micro_batch"]) * replicas, int(cells["seq_len"])), jnp.int32)
    step = ipujax.train_step(
        lambda params, batch: _xent(jnp.asarray(model.apply(params, batch[0])), batch[1]).mean(),
        optax.adamw(1e-3), replicas=replicas, system=_system(cells), memory_proportion=float(cells["amp"]),
    )  # fmt: skip
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    return step.report(params, jax.eval_shape(step.init, params), (tokens, tokens))
