"""The runs of transformers, from the rows of their tables. docs/accuracy.md lists columns and assumptions."""

import functools
from typing import Any

import jax
import optax

import ipujax
from ipujax.analysis.validation.cells import Row
from ipujax.analysis.validation.networks import transformer_programs as programs
from ipujax.analysis.validation.networks.transformer import Settings, Transformer
from ipujax.analysis.validation.runs import DTYPES, RebuiltRun, Timed, family_of, offload_of, pod_of

_PRETRAINING = Settings(checkpoint=True, norm_after=True, fused_qkv=True, mask="padding", dropout=True)
_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def pipelined(row: Row) -> Timed:
    """Rebuild a training run whose `value` is in sequences a second."""
    program = programs.Pipelined(
        model=_trained(row, row.settings(_PRETRAINING)),
        branch_ipus=programs.branch_ipus(row.counts("layers_per_ipu", 0)),
        length=row.count("seq_len"),
        head=row.choice("head", programs.HEADS),
        predictions=row.count("predictions", 0),
    )
    name = row.choice("optimizer", ("adam", "adamw", "lamb", "sgd"))
    optimizer = _optimizer(name, _dtype(row, "moment_dtype"))
    counts = tuple(map(row.count, ("micro_batch", "micro_batches", "replicas")))
    options = {"offload": offload_of(row), "memory_proportion": row.proportions("memory_proportion")}
    run, sequences = _training(row.system(), program, optimizer, counts, optimizer_dtype="float32", **options)
    label = f"{row.name('model')}, length {program.length}, {' x '.join(map(str, counts))}"
    return Timed(label, family_of(row), sequences / row.positive("value"), run)


def packed_bert(row: Row) -> tuple[RebuiltRun, float] | None:
    """Return one update and its sequences, or None unless the row says how many fill a pack."""
    if not row.has("avg_seq_per_pack"):
        return None
    if row.has("att_ffn_placement"):
        placement = row.json("att_ffn_placement", list[tuple[int, tuple[int, int]]])
        ipus = tuple(ipu for ipu, branches in placement for _ in range(sum(branches)))
    else:
        ipus = programs.branch_ipus(
            [0] * row.count("encoder_start_ipu", 0) + row.json("layers_per_ipu", list[int])
        )
    has_dropout = row.choice("no_attn_dropout", ("true", "false")) == "false"
    model = _trained(row, _PRETRAINING.replace(attention_dropout=has_dropout))
    run, packs = _training(
        pod_of(row),
        programs.Pipelined(model, ipus, row.count("seq_len"), "tied", row.count("mask_tokens")),
        _optimizer("lamb", _dtype(row, "lamb_m_dtype")),
        tuple(map(row.count, ("micro_batch", "grad_accum", "replicas"))),
        offload=offload_of(row),
        memory_proportion=row.json("amp", float | list[float]),
        optimizer_dtype=_dtype(row, "lamb_accl_dtype") or "float32",
    )
    return run, packs * row.positive("avg_seq_per_pack")


def encoder(row: Row) -> programs.Call:
    return programs.encoder(_served(row), *map(row.count, ("layers", "batch", "seq_len")))


def decoding(row: Row) -> Timed:
    """Rebuild a decoder whose `value` is in milliseconds a token."""
    layers, rows, length = row.counts("layers_per_ipu", 0), row.count("batch"), row.count("cache_len")
    fn, args = programs.cached_decoder(_served(row), layers, rows, length)
    run = RebuiltRun.call(row.system(ipus=len(layers)), fn, *args)
    label = f"{row.name('model')}, batch {rows}, on {run.system.name}"
    return Timed(label, family_of(row), length * row.positive("value") / 1e3, run)


def streamed(row: Row) -> Timed:
    """Rebuild a run that streams a layer at a time. Its `value` is in seconds for an update or a token.

    These runs share one design, whatever their model, so they are one family.
    """
    encoder_layers = row.count("encoder_layers", 0) if row.has("encoder_layers") else 0
    model = _served(row, Settings(checkpoint=True))
    logits, params = programs.language_model(model, row.count("layers"), encoder_layers)
    shards, micro_batches = row.count("shards"), row.count("micro_batches")
    tokens = jax.ShapeDtypeStruct((micro_batches * row.count("micro_batch"), row.count("seq_len")), "int32")
    options: dict[str, Any] = dict(
        micro_batches=micro_batches, shards=shards, schedule="phased", partials="float16"
    )
    system = row.system(ipus=shards)

    def last_logits(params: Any, tokens: jax.Array) -> jax.Array:
        return logits(params, tokens)[:, -1]

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        return _cross_entropy(logits(params, tokens), tokens).mean()

    if (task := row.choice("task", ("finetune", "generate"))) == "generate":
        run = RebuiltRun(system, functools.partial(ipujax.pipeline, last_logits, **options), (params, tokens))
    else:
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
        run = RebuiltRun.update(system, loss, optimizer, params, tokens, optimizer_dtype="float32", **options)
    return Timed(
        f"{row.name('model')}, {task}, {shards} shards", "Streamed decoders", row.positive("value"), run
    )


def nanogpt(row: Row) -> RebuiltRun:
    """Rebuild one float32 AdamW update, without accumulation, recomputation or sharding."""
    model, length = _trained(row, Settings())._replace(dtype="float32"), row.count("seq_len")
    logits, params = programs.language_model(model, row.count("layers"), tied_places=length)
    replicas, optimizer = row.count("replicas"), optax.adamw(1e-3)
    tokens = jax.ShapeDtypeStruct((row.count("micro_batch") * replicas, length), "int32")

    def loss(params: Any, batch: Any) -> jax.Array:
        return _cross_entropy(logits(params, batch[0]), batch[1]).mean()

    options: dict[str, Any] = dict(
        replicas=replicas, shard_optimizer=False, memory_proportion=row.proportions("amp")
    )
    return RebuiltRun.update(pod_of(row), loss, optimizer, params, (tokens, tokens), **options)


def _training(
    system: ipujax.System,
    program: programs.Pipelined,
    optimizer: optax.GradientTransformation,
    counts: tuple[int, ...],
    **options: Any,
) -> tuple[RebuiltRun, int]:
    """Return one update and its sequences. The `counts` are of rows, micro-batches and replicas."""
    rows, micro_batches, replicas = counts
    sequences = rows * micro_batches * replicas
    args = program.parameters(), program.batch(sequences), jax.random.key(0)
    options.update(micro_batches=micro_batches, replicas=replicas, partials="float16")
    return RebuiltRun.update(system, program.loss, optimizer, *args, **options), sequences


def _trained(row: Row, settings: Settings) -> Transformer:
    hidden = row.count("hidden")
    return Transformer(hidden, row.count("heads"), 4 * hidden, row.count("vocab", 0), "float16", settings)


def _served(row: Row, defaults: Settings = Settings()) -> Transformer:  # noqa: B008
    return Transformer(
        hidden=row.count("hidden"),
        heads=row.count("heads"),
        ffn=row.count("ffn"),
        vocab=row.count("vocab", 0),
        dtype=DTYPES[row.choice("dtype", DTYPES)],
        settings=row.settings(defaults),
    )


def _dtype(row: Row, column: str) -> str | None:
    return row.choice(column, ("float16", "float32")) if row.has(column) else None


def _optimizer(name: str, moment_dtype: str | None) -> optax.GradientTransformation:
    if name == "sgd":
        return optax.sgd(1e-3, momentum=0.9, accumulator_dtype=moment_dtype)
    if name == "lamb":  # Optax's own takes no type for its first moment
        adam = optax.scale_by_adam(eps=1e-4, mu_dtype=moment_dtype)
        decay = optax.add_decayed_weights(0.01)
        return optax.chain(adam, decay, optax.scale_by_trust_ratio(), optax.scale(-1e-3))
    return {"adam": optax.adam, "adamw": optax.adamw}[name](1e-3, mu_dtype=moment_dtype)
