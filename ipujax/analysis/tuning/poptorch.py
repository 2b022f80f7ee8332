"""A tuned run as settings of PopTorch, Graphcore's PyTorch front end (github.com/graphcore/poptorch).

Every setting is carried over, or named in a comment. The text follows PopTorch 3's interface. It has not been
run, since that needs the Poplar SDK.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ipujax import schedules
from ipujax.graph.ir import Value
from ipujax.options import Options, divisors
from ipujax.plan import Plan
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import Gradient, Parameter
from ipujax.plan.sections import SectionSpec
from ipujax.train import RunConfig
from ipujax.train.loop.optimizers import EPSILONS, SGD_MOMENTUM
from ipujax.train.tasks.registry import resolve

_IPUS_PER_PROCESS = 64
_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "lamb": "LAMB", "sgd": "SGD"}
_NOT_ON_IPUS = "execution", "memory_margin", "mesh", "has_aux"  # they say how ipujax plans or is called

Keywords = dict[str, Any]  # of `train_step`. Each part of the text takes out those that it carries over


def settings(plan: Plan, keywords: Mapping[str, Any], run: RunConfig | None) -> str:
    """Write the settings for a plan of `train_step` with these keywords, and for its run if it has one."""
    assert plan.pipeline is not None
    pipeline, run = plan.pipeline, run and resolve(run)
    left = {**keywords, **vars(plan.options)}
    lines = [
        f"# Tuned for the system {left.pop('system').name!r}.",
        "opts = poptorch.Options()",
        *_batch(left),
        *_memory(plan, left),
        *_precision(pipeline, left, run),
        *_stages(plan, pipeline, left),
        *_recomputation(plan, pipeline, left),
        *_reservation(plan),
        *_optimizer(pipeline, left, run),
    ]
    for name, value in left.items():
        if name not in _NOT_ON_IPUS and value and value != getattr(Options, name, None):
            lines.append(f"# {name}={value!r} is not carried over.")
    return "\n".join([*lines, f"loader = poptorch.DataLoader(opts, dataset, batch_size={pipeline.rows})"])


def _batch(left: Keywords) -> Iterator[str]:
    replicas, micro_batches = left.pop("replicas"), left.pop("micro_batches")
    yield f"opts.deviceIterations({left.pop('device_iterations')})"
    yield f"opts.replicationFactor({replicas})"
    yield f"opts.Training.gradientAccumulation({micro_batches})"
    yield "opts.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)"
    if left.pop("weight", None) and micro_batches * replicas > 1:
        yield "# That mean counts micro-batches alike, whatever their weight. Scale each one's loss to match."
    if left.pop("batch_on_chip"):
        yield "# The batch stays on the chip: make its tensors buffers of the model, with register_buffer."


def _memory(plan: Plan, left: Keywords) -> Iterator[str]:
    del left["memory_proportion"]  # the plan has one for each IPU
    offload, is_sharded = left.pop("offload"), left.pop("shard_optimizer") and plan.replicas > 1
    proportions = ", ".join(f'"IPU{ipu}": {share}' for ipu, share in enumerate(plan.proportions))
    yield f"opts.setAvailableMemoryProportion({{{proportions}}})"
    yield f"location = poptorch.TensorLocationSettings().useOnChipStorage({offload is None})"
    yield f"location.useReplicatedTensorSharding({is_sharded})"
    yield "opts.TensorLocations.setOptimizerLocation(location)"
    if plan.system.io_tiles:
        yield f"opts.TensorLocations.numIOTiles({plan.system.io_tiles})"
        yield "# Copies overlap compute only for inputs that go through poptorch.set_overlap_for_input."
    if offload == "auto":
        yield "# ipujax streams only the weights that do not fit. PopTorch needs phased execution for this."
        yield "opts.TensorLocations.setWeightLocation(location)"


def _precision(pipeline: Pipeline, left: Keywords, run: RunConfig | None) -> Iterator[str]:
    weights = {str(value.dtype) for task in pipeline.tasks for value in _parameters(task)}
    weights = {dtype for dtype in weights if "float" in dtype}
    nodes = (node for task in pipeline.tasks for node in task.graph.nodes)
    dtypes = weights | {str(value.dtype) for node in nodes for value in node.outputs}
    yield f"opts.Precision.setPartialsType(torch.{left.pop('partials')})"
    if weights == {"float16"}:
        yield "model = model.half()"
    elif "float16" in weights:
        yield "# Only some weights are float16: call .half() on those modules."
    elif "float16" in dtypes:
        yield "# The weights are not float16, but activations are: cast with .half() in the model's forward."
    for dtype in sorted(dtypes):
        if dtype.startswith(("bfloat16", "float8")):
            yield f"# PopTorch has no {dtype}; use float16."
    if run and run.precision == "float16-sr":
        yield "opts.Precision.enableStochasticRounding(True)"
    elif not run and "float16" in dtypes:
        yield "# If you call the step with rounding_key: opts.Precision.enableStochasticRounding(True)"
    if (overflow := left.pop("overflow")) != "inf":
        yield f"# overflow={overflow!r} is not carried over. Poplar's NaN-on-overflow mode decides it."


def _is_pipelined(plan: Plan) -> bool:
    return len(plan.stage_ipus) > 1 and plan.options.scheduler.overlaps_stages


def _stages(plan: Plan, pipeline: Pipeline, left: Keywords) -> Iterator[str]:
    schedule, names, stages = left.pop("schedule"), left.pop("stages"), len(plan.stage_ipus)
    del left["shards"]  # the plan also counts those of the function's own shardings
    if plan.meshing.ipus > 1:
        yield f"# shards={plan.meshing.ipus} is not carried over. The vendor cuts tensors over IPUs in PopXL."
    if plan.options.scheduler.is_phased:
        yield f"# schedule={schedule!r} is not carried over. See poptorch.SerialPhasedExecution."
    if plan.options.scheduler.is_phased or stages == 1:
        return
    strategy = "Pipelined" if _is_pipelined(plan) else "Sharded"
    yield f"opts.setExecutionStrategy(poptorch.{strategy}Execution(poptorch.AutoStage.AutoIncrement))"
    if _is_pipelined(plan) and plan.options.scheduler is not schedules.grouped:
        yield f"# PopTorch has no {schedule} schedule. It runs the grouped one, which may stash more."
    least, given = schedules.grouped.least_micro_batches(stages, is_training=True), plan.options.micro_batches
    if _is_pipelined(plan) and given < least:
        yield f"# PopTorch needs at least {least} micro-batches for {stages} stages, so it refuses {given}."
    yield from _blocks(plan, pipeline, () if names == "auto" else names)


def _blocks(plan: Plan, pipeline: Pipeline, names: tuple[str, ...]) -> Iterator[str]:
    if not all("." in name for name in names):  # which are PyTorch's own
        yield "# Modules have their JAX names here."
    for stage, (ipu, task) in list(enumerate(zip(plan.stage_ipus, pipeline.tasks)))[1:]:
        if stage <= len(names):
            module = names[stage - 1].replace("/", ".")
            yield f"poptorch.BeginBlock(model.get_submodule({module!r}), ipu_id={ipu})"
        else:
            weights = _parameters(task)
            used = (value for node in task.graph.nodes for value in node.inputs if value in weights)
            hint = next((f", which uses {value.name!r}" for value in used), "")
            yield f"# Begin a block with ipu_id={ipu} at stage {stage}{hint}."


def _recomputation(plan: Plan, pipeline: Pipeline, left: Keywords) -> Iterator[str]:
    of_stages = left.pop("recompute") and len(plan.stage_ipus) > 1
    of_layers = any(node.scope.recomputed for task in pipeline.tasks for node in task.graph.nodes)
    if of_stages or of_layers:
        mode = "Pipeline" if _is_pipelined(plan) else "Standard"
        yield f'opts._Popart.set("autoRecomputation", int(popart.RecomputationType.{mode}))'
    elif _is_pipelined(plan):  # where PopTorch recomputes unless it is told not to
        yield 'opts._Popart.set("autoRecomputation", int(popart.RecomputationType.NoRecompute))'
    if of_layers:
        yield "# Pass the output of each jax.checkpoint through poptorch.recomputationCheckpoint."


def _reservation(plan: Plan) -> Iterator[str]:
    """Reserve the IPUs. PopTorch takes those of all replicas together, and only a power of two."""
    used = plan.memory.ipus * plan.replicas
    reserved = 1 << (used - 1).bit_length()
    if reserved > used:
        excess = ", which is more than the system has" if reserved > plan.system.ipus else ""
        yield f"opts.autoRoundNumIPUs(True)  # reserves {reserved} IPUs for the {used} in use{excess}"
    if used <= _IPUS_PER_PROCESS:
        return
    yield f"# PopTorch takes at most {_IPUS_PER_PROCESS} IPUs in a process, and this uses {used}."
    if most := _IPUS_PER_PROCESS // plan.memory.ipus:
        instances = next(count for count in divisors(plan.replicas) if plan.replicas <= count * most)
        yield f"# Launch it with poprun --num-instances {instances} --num-replicas {plan.replicas}, and use"
        yield "# popdist.poptorch.Options in place of poptorch.Options and replicationFactor."


def _optimizer(pipeline: Pipeline, left: Keywords, run: RunConfig | None) -> Iterator[str]:
    """Write the optimizer, with only those arguments that its class in `poptorch.optim` takes."""
    sizes = (value.dtype.itemsize for port, value in pipeline.values.items() if isinstance(port, Gradient))
    arguments = [f"accum_type=torch.{'float16' if max(sizes, default=4) <= 2 else 'float32'}"]
    if (scale := left.pop("loss_scale")) == "auto":
        yield "opts.Training.setAutomaticLossScaling(True)"
    elif scale:
        arguments.append(f"loss_scaling={scale}")
    if run is None:
        yield f"# Use the optimizer of poptorch.optim that matches yours, with {', '.join(arguments)}."
        yield "# Give it your eps and weight_decay, since its defaults differ from those of Optax."
        return
    name = run.need("optimizer")
    arguments += [f"lr={run.learning_rate}", f"weight_decay={run.weight_decay}"]
    if name == "sgd":
        arguments += [f"momentum={SGD_MOMENTUM}", "velocity_accum_type=torch.float32"]
    else:
        arguments.append(f"eps={EPSILONS[name]}")
        arguments += [f"{order}_order_momentum_accum_type=torch.float32" for order in ("first", "second")]
    if run.clip_norm and name == "lamb":
        yield f"# clip_norm={run.clip_norm} is not carried over: PopTorch's LAMB cannot clip gradients."
    elif run.clip_norm:
        arguments.append(f"max_grad_norm={run.clip_norm}")
    yield f"opts.randomSeed({run.seed})"
    yield "matrices = [p for p in model.parameters() if p.ndim > 1]"
    yield "vectors = [p for p in model.parameters() if p.ndim <= 1]  # biases and scales do not decay"
    yield f"optimizer = poptorch.optim.{_OPTIMIZERS[name]}("
    yield '    [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}],'
    yield from (f"    {argument}," for argument in arguments)
    yield ")"
    if run.warmup or run.decay != "constant":
        yield f"# That lr is the peak. Schedule it with warmup={run.warmup} and decay={run.decay!r}."


def _parameters(task: SectionSpec) -> set[Value]:
    return {value for value, port in task.reads.items() if isinstance(port, Parameter)}
