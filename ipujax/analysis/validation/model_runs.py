"""The runs of other models than transformers, and the tables that mix both."""

import functools
import itertools
import re
from typing import Any

import jax
import optax
from jax import ShapeDtypeStruct

import ipujax
from ipujax.analysis.validation import transformer_runs
from ipujax.analysis.validation.cells import Row
from ipujax.analysis.validation.networks import dlrm, graphs, resnet, vision
from ipujax.analysis.validation.networks.layers import Network
from ipujax.analysis.validation.networks.transformer import activation_dtype
from ipujax.analysis.validation.runs import DTYPES, RebuiltRun, Timed, family_of, offload_of, pod_of

NETWORKS: dict[str, type[Network]] = {
    "cluster_gcn": graphs.ClusterGCN,
    "dlrm": dlrm.DLRM,
    "efficientnet": vision.EfficientNet,
    "schnet": graphs.PackedSchNet,
    "swin": vision.Swin,
    "unet": vision.UNet,
}
_FLOATS = "float16", "float32"
_RESNET_GROUP_STARTS = 0, 3, 7, 13


def open_model(row: Row) -> Timed:
    """Rebuild one step of a family of `NETWORKS`. Each replica holds the optimizer's whole state."""
    row = row.with_pairs("settings")
    network = NETWORKS[row.choice("family", NETWORKS)](row, row.choice("dtype", _FLOATS))
    rows, micro_batches, replicas = map(row.count, ("micro_batch", "micro_batches", "replicas"))
    samples, key = rows * micro_batches * replicas, jax.random.key(0)
    params = jax.eval_shape(network.init, key, *network.batch(rows))["params"]
    count = sum(weight.size for weight in jax.tree.leaves(params))
    if row.has("parameters") and count != row.count("parameters"):
        raise row.error("parameters", f"the {count} of the rebuilt network")

    system = row.system(io_tiles=row.count("io_tiles", 0))
    if row.choice("data", ("host", "none")) == "none":  # synthetic data, which is never copied
        system = system.replace(host_bytes_per_second=1e30, host_server_bytes_per_second=1e30)
    options: dict[str, Any] = {
        "micro_batches": micro_batches,
        "replicas": replicas,
        "stages": "auto" if row.has("stage_starts") else [],
        "memory_proportion": row.proportions("memory_proportion"),
        "partials": row.choice("partials", _FLOATS),
        "device_iterations": row.count("device_iterations"),
    }

    def apply(params: Any, batch: Any, key: Any = None) -> Any:
        return network.apply({"params": params}, *batch, rngs=None if key is None else {"dropout": key})

    if (task := row.choice("task", ("train", "inference"))) == "inference":
        transform = functools.partial(ipujax.pipeline, apply, **options)
        run = RebuiltRun(system, transform, (params, network.batch(samples)))
    else:
        options.update(
            optimizer_dtype="float32" if row.has("loss_scale") else network.optimizer_dtype,
            has_aux=network.has_metrics,
            recompute=row.choice("recompute", ("yes", "no")) == "yes",
            loss_scale=row.positive("loss_scale") if row.has("loss_scale") else None,
            shard_optimizer=False,
        )
        run = RebuiltRun.update(
            system, apply, network.optimizer, params, network.batch(samples), key, **options
        )
    label = f"{row.name('id')} {network.title}, {task}, {rows} x {micro_batches} x {replicas}"
    return Timed(label, network.title, _step_seconds(row, samples), run)


def _step_seconds(row: Row, samples: int) -> float:
    unit = row.text("unit").lower()
    if unit == "ms per update":
        return row.positive("value") / 1e3
    if not unit.endswith("/s"):
        raise row.error("unit", "ms per update, or a rate like images/s")
    items = row.positive("items_per_sample") if row.has("items_per_sample") else 1
    return samples * items / row.positive("value")


def inference_run(row: Row) -> tuple[str, RebuiltRun]:
    """Return a label and a call on one IPU. The host's copies are left out."""
    precision, rows = row.choice("dtype", DTYPES), row.count("batch")
    label = f"{row.name('model')}, {precision}, batch {rows}"
    if row.name("model").lower().startswith("resnet-50"):
        dtype = activation_dtype(DTYPES[precision])
        fn, params = resnet.inference(dtype, DTYPES[precision])
        args = params, ShapeDtypeStruct((rows, *resnet.IMAGE_SHAPE), dtype)
    else:
        fn, args = transformer_runs.encoder(row)
        label += f", length {row.count('seq_len')}"
    partials = "float32" if precision == "fp32" else "float16"
    proportion = row.proportions("memory_proportion") if row.has("memory_proportion") else None
    system = row.system(io_tiles=row.count("io_tiles", 0) if row.has("io_tiles") else 0)
    return label, RebuiltRun.call(system, fn, *args, partials=partials, memory_proportion=proportion)


def inference(row: Row) -> Timed:
    """Rebuild a call whose `value` is in samples a second."""
    label, run = inference_run(row)
    return Timed(label, family_of(row), row.count("batch") / row.positive("value"), run)


def end_to_end(row: Row) -> Timed | None:
    """Rebuild ResNet-50 or packed BERT-Large, whose `value` is in samples a second. Leave out other rows."""
    rebuilders = {"BERT-Large": transformer_runs.packed_bert, "ResNet-50": _trained_resnet}
    rebuild = next((rebuilders[name] for name in rebuilders if row.name("model").startswith(name)), None)
    if rebuild is None or not (found := rebuild(row.with_pairs("config_extra"))):
        return None
    run, samples = found
    batch = " x ".join(map(row.text, ("micro_batch", "grad_accum", "replicas")))
    label = f"{row.name('id')} {row.name('model')} on {row.name('chip')}, {batch}"
    return Timed(label, family_of(row), samples / row.positive("value"), run)


def _trained_resnet(row: Row) -> tuple[RebuiltRun, int]:
    """Return one update and its images. As in the runs, the stages share an IPU and are recomputed."""
    rows, micro_batches, replicas = map(row.count, ("micro_batch", "grad_accum", "replicas"))
    loss, variables = resnet.training_loss(_stage_ends(row))
    optimizer = optax.lars(0.1) if row.text("optimizer").upper() == "LARS" else optax.sgd(0.1, 0.9)
    images = rows * micro_batches * replicas
    batch = ShapeDtypeStruct((images, *resnet.IMAGE_SHAPE), "uint8"), ShapeDtypeStruct((images,), "int32")
    is_looping = row.has("framework") and row.text("framework").startswith("TF")  # on the IPUs
    options: dict[str, Any] = dict(
        state=(variables["batch_stats"],),
        has_state=True,
        device_iterations=100 if is_looping else 1,  # [assumed]
        micro_batches=micro_batches,
        replicas=replicas,
        schedule="sequential",
        recompute=True,
        shard_optimizer=False,
        memory_proportion=row.json("amp", float | list[float]),
        partials="float16",
    )
    return RebuiltRun.update(pod_of(row), loss, optimizer, variables["params"], batch, **options), images


def _stage_ends(row: Row) -> tuple[int, ...]:
    """Return the blocks after which a stage ends. `b2/0/relu` and `stage2/unit1/relu` both name block 3."""
    if not row.has("pipeline_splits"):
        return tuple(range(resnet.BLOCKS - 1))
    ends = []
    for name in row.json("pipeline_splits", list[str]):
        if not (found := re.match(r"(?:b|stage)([1-4])/(unit)?(\d)/", name)):
            raise row.error("pipeline_splits", 'a list of names like "b2/0/relu"')
        group, unit, block = found.groups()
        ends.append(_RESNET_GROUP_STARTS[int(group) - 1] + int(block) - (1 if unit else 0))
    return tuple(ends)


def mlp(row: Row) -> Timed | None:
    """Rebuild a float32 classifier on GC200s, whose `value` is in samples a second.

    Rows that shard only some of the large tensors are left out.
    """
    sharded = row.name("sharded").lower()
    if sharded != "none" and not sharded.startswith("all"):
        return None
    widths, optimizer = row.counts("widths"), optax.adam(1e-3, mu_dtype="float16")
    rows, micro_batches, replicas = map(row.count, ("micro_batch", "micro_batches", "replicas"))
    samples = rows * micro_batches * replicas

    def loss(params: Any, batch: Any) -> jax.Array:
        x, labels = batch
        for weight, bias in params[:-1]:
            x = jax.nn.gelu(x @ weight + bias)
        weight, bias = params[-1]
        return optax.softmax_cross_entropy_with_integer_labels(x @ weight + bias, labels).mean()

    shapes = itertools.pairwise(widths)
    params = [
        (ShapeDtypeStruct(shape, "float32"), ShapeDtypeStruct(shape[1:], "float32")) for shape in shapes
    ]
    batch = ShapeDtypeStruct((samples, widths[0]), "float32"), ShapeDtypeStruct((samples,), "int32")
    options: dict[str, Any] = {
        "micro_batches": micro_batches,
        "replicas": replicas,
        "offload": offload_of(row),
    }
    system = ipujax.system("gc200", ipus=replicas)
    run = RebuiltRun.update(
        system, loss, optimizer, params, batch, shard_optimizer=sharded != "none", **options
    )
    label = f"MLP, state in {row.text('optimizer_state')}, sharded: {sharded}"
    return Timed(label, "MLP", samples / row.positive("value"), run)
