"""A tuned run as settings of PopTorch, Graphcore's PyTorch front end (github.com/graphcore/poptorch).

Every setting is carried over, or named in a comment. The text follows PopTorch 3's interface. It has not been
run, since that needs the Poplar SDK.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ipujax.graph.ir import Value
from ipujax.plan import Plan
from ipujax.plan.ports import Gradient, Parameter
from ipujax.plan.sections import SectionSpec
from ipujax.train import RunConfig
from ipujax.train.loop.optimizers import EPSILONS, SGD_MOMENTUM
from ipujax.train.tasks.registry import resolve

_IPUS_PER_PROCESS = 64
_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "lamb": "LAMB", "sgd": "SGD"}
_CARRIED = frozenset({
    "system", "replicas", "micro_batches", "stages", "schedule", "recompute", "memory_proportion", "offload",
    "partials", "overflow", "loss_scale", "weight", "shard_optimizer", "shards",
})  # fmt: skip
_NOT_ON_IPUS = frozenset({"execution", "mesh", "has_aux"})  # they say how the emulator is called


def settings(plan: Plan, options: Mapping[str, Any], run: RunConfig | None) -> str:
    """`options` are those of `train_step`, and `run` is the run that they belong to, if any."""
    assert plan.pipeline is not None
    run = run and resolve(run)
    lines = [
        f"# Tuned for the system {plan.system.name!r}.",
        "opts = poptorch.Options()",
        *_batch(plan, options),
        *_memory(plan),
        *_precision(plan, options, run),
        *_pipeline(plan),
        *_recomputation(plan),
        *_reservation(plan),
        *_optimizer(plan, options, run),
        *_left_over(options),
        f"loader = poptorch.DataLoader(opts, dataset, batch_size={plan.pipeline.rows})",
    ]
    return "\n".join(lines)


def _batch(plan: Plan, options: Mapping[str, Any]) -> Iterator[str]:
    assert plan.pipeline is not None
    batching = plan.pipeline.options
    yield f"opts.replicationFactor({batching.replicas})"
    yield f"opts.Training.gradientAccumulation({batching.micro_batches})"
    yield "opts.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)"
    if options.get("weight") and batching.micro_batches * batching.replicas > 1:
        yield "# That mean counts micro-batches alike, whatever their weight. Scale each one's loss to match."


def _memory(plan: Plan) -> Iterator[str]:
    assert plan.pipeline is not None
    offload = plan.options.offload
    proportions = ", ".join(f'"IPU{ipu}": {share}' for ipu, share in enumerate(plan.proportions))
    yield f"opts.setAvailableMemoryProportion({{{proportions}}})"
    yield f"location = poptorch.TensorLocationSettings().useOnChipStorage({offload is None})"
    yield f"location.useReplicatedTensorSharding({plan.pipeline.options.update_shards > 1})"
    yield "opts.TensorLocations.setOptimizerLocation(location)"
    if plan.system.io_tiles:
        yield f"opts.TensorLocations.numIOTiles({plan.system.io_tiles})"
        yield "# Copies overlap compute only for inputs that go through poptorch.set_overlap_for_input."
    if offload == "auto":
        yield "# ipujax streams only the weights that do not fit. PopTorch needs phased execution for this."
        yield "opts.TensorLocations.setWeightLocation(location)"


def _precision(plan: Plan, options: Mapping[str, Any], run: RunConfig | None) -> Iterator[str]:
    assert plan.pipeline is not None
    slots = plan.pipeline.tasks
    weights = {str(value.dtype) for slot in slots for value in _parameters(slot)}
    weights = {dtype for dtype in weights if "float" in dtype}
    computed = {str(value.dtype) for slot in slots for node in slot.graph.nodes for value in node.outputs}
    yield f"opts.Precision.setPartialsType(torch.{plan.options.partials})"
    if weights == {"float16"}:
        yield "model = model.half()"
    elif "float16" in weights:
        yield "# Only some weights are float16: call .half() on those modules."
    elif "float16" in computed:
        yield "# The weights are not float16, but activations are: cast with .half() in the model's forward."
    for dtype in sorted(weights | computed):
        if dtype.startswith(("bfloat16", "float8")):
            yield f"# PopTorch has no {dtype}; use float16."
    if run and run.precision == "float16-sr":
        yield "opts.Precision.enableStochasticRounding(True)"
    elif not run and "float16" in weights | computed:
        yield "# If you call the step with rounding_key: opts.Precision.enableStochasticRounding(True)"
    if options.get("loss_scale") == "auto":
        yield "opts.Training.setAutomaticLossScaling(True)"
    if (overflow := options.get("overflow", "inf")) != "inf":
        yield f"# overflow={overflow!r} is not carried over. Poplar's NaN-on-overflow mode decides it."


def _is_pipelined(plan: Plan) -> bool:
    assert plan.pipeline is not None
    return len(plan.stage_ipus) > 1 and plan.pipeline.options.schedule in ("grouped", "interleaved")


def _pipeline(plan: Plan) -> Iterator[str]:
    assert plan.pipeline is not None
    batching = plan.pipeline.options
    stages = len(plan.stage_ipus)
    if plan.meshing.ipus > 1:
        yield f"# shards={plan.meshing.ipus} is not carried over. The vendor cuts tensors over IPUs in PopXL."
    if batching.schedule == "phased":
        yield "# schedule='phased' is not carried over. See poptorch.SerialPhasedExecution."
        return
    if stages == 1:
        return
    strategy = "Pipelined" if _is_pipelined(plan) else "Sharded"
    yield f"opts.setExecutionStrategy(poptorch.{strategy}Execution(poptorch.AutoStage.AutoIncrement))"
    if batching.schedule == "interleaved":
        yield "# PopTorch has no interleaved schedule (TensorFlow has), and will stash twice as much."
    least = 2 * stages - 1  # its last forward stage is fused with its backward one
    if _is_pipelined(plan) and batching.micro_batches < least:
        yield (
            f"# PopTorch needs at least {least} micro-batches for {stages} stages, "
            f"and would refuse gradientAccumulation({batching.micro_batches})."
        )
    yield from _blocks(plan)


def _blocks(plan: Plan) -> Iterator[str]:
    names = () if plan.options.stages == "auto" else plan.options.stages
    if names:
        yield "# Modules have their JAX names here."
    for stage, ipu in list(enumerate(plan.stage_ipus))[1:]:
        if stage <= len(names):
            module = names[stage - 1].replace("/", ".")
            yield f"poptorch.BeginBlock(model.get_submodule({module!r}), ipu_id={ipu})"
        else:
            first = _first_parameter(plan, stage)
            uses = f", which uses {first}" if first else ""
            yield f"# Begin a block with ipu_id={ipu} at stage {stage}{uses}."


def _recomputation(plan: Plan) -> Iterator[str]:
    assert plan.pipeline is not None
    of_stages = plan.pipeline.options.recompute and len(plan.stage_ipus) > 1
    of_layers = any(node.scope.recomputed for slot in plan.pipeline.tasks for node in slot.graph.nodes)
    if of_stages or of_layers:
        mode = "Pipeline" if _is_pipelined(plan) else "Standard"
        yield f'opts._Popart.set("autoRecomputation", int(popart.RecomputationType.{mode}))'
    elif _is_pipelined(plan):  # where PopTorch recomputes unless it is told not to
        yield 'opts._Popart.set("autoRecomputation", int(popart.RecomputationType.NoRecompute))'
    if of_layers:
        yield "# Pass the output of each jax.checkpoint through poptorch.recomputationCheckpoint."
    if plan.pipeline.options.recompute and not of_stages:
        yield "# recompute=True applies between stages, so with one stage it has no effect."


def _reservation(plan: Plan) -> Iterator[str]:
    """PopTorch takes the IPUs of all replicas together, and only a power of two of them."""
    used = plan.memory.ipus * plan.replicas
    reserved = 1 << (used - 1).bit_length()
    if reserved > used:
        excess = ", which is more than the system has" if reserved > plan.system.ipus else ""
        yield f"opts.autoRoundNumIPUs(True)  # reserves {reserved} IPUs for the {used} in use{excess}"
    if used <= _IPUS_PER_PROCESS:
        return
    yield f"# PopTorch takes at most {_IPUS_PER_PROCESS} IPUs in a process, and this uses {used}."
    if replicas_each := _IPUS_PER_PROCESS // plan.memory.ipus:
        instances = next(
            n
            for n in range(1, plan.replicas + 1)
            if plan.replicas % n == 0 and plan.replicas <= n * replicas_each
        )
        yield f"# Launch it with poprun --num-instances {instances} --num-replicas {plan.replicas}, and use"
        yield "# popdist.poptorch.Options in place of poptorch.Options and replicationFactor."


def _optimizer(plan: Plan, options: Mapping[str, Any], run: RunConfig | None) -> Iterator[str]:
    """Write the optimizer, with only those arguments that its class in `poptorch.optim` takes."""
    assert plan.pipeline is not None
    gradients = {
        str(value.dtype) for port, value in plan.pipeline.values.items() if isinstance(port, Gradient)
    }
    is_half = gradients and gradients <= {"float16", "bfloat16"}
    arguments = [f"accum_type=torch.{'float16' if is_half else 'float32'}"]
    if (scale := options.get("loss_scale")) not in (None, "auto"):
        arguments.append(f"loss_scaling={float(scale)}")
    if run is None:
        yield f"# Use the optimizer of poptorch.optim that matches yours, with {', '.join(arguments)}."
        yield "# Give it your eps and weight_decay, since its defaults differ from those of Optax."
        return
    name = run.need("optimizer")
    arguments += [f"lr={run.learning_rate}", f"weight_decay={run.weight_decay}"]
    if name == "sgd":
        arguments += [
            f"momentum={SGD_MOMENTUM}",
            "use_combined_accum=False",
            "velocity_accum_type=torch.float32",
        ]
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


def _left_over(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if value and name not in _CARRIED | _NOT_ON_IPUS:
            yield f"# {name}={value!r} is not carried over."


def _parameters(slot: SectionSpec) -> set[Value]:
    return {value for value, port in slot.reads.items() if isinstance(port, Parameter)}


def _first_parameter(plan: Plan, stage: int) -> str:
    assert plan.pipeline is not None
    slot = plan.pipeline.tasks[stage]
    weights = _parameters(slot)
    used = (value.name for node in slot.graph.nodes for value in node.inputs if value in weights)
    return repr(next(used)) if weights else ""
