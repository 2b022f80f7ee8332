"""A plan's choices as settings of PopTorch, Graphcore's PyTorch front end (github.com/graphcore/poptorch).

The text follows PopTorch 3's interface. It has not been run, since that needs the Poplar SDK.
"""

from ipujax.plan import Plan
from ipujax.report.advice import notes


def settings(plan: Plan) -> str:
    assert plan.pipeline is not None
    batching, options, ipus = plan.pipeline.batching, plan.options, plan.memory.ipus
    proportions = ", ".join(f'"IPU{ipu}": {share}' for ipu, share in enumerate(plan.proportions))
    lines = [
        "opts = poptorch.Options()",
        f"opts.replicationFactor({batching.replicas})",
        f"opts.Training.gradientAccumulation({batching.micro_batches})",
        "opts.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)",
        f"opts.setAvailableMemoryProportion({{{proportions}}})",
        f"opts.Precision.setPartialsType(torch.{options.partials})",
        f"location = poptorch.TensorLocationSettings().useOnChipStorage({options.offload is None})",
        f"location.useReplicatedTensorSharding({batching.replicas > 1})",
        "opts.TensorLocations.setOptimizerLocation(location)",
    ]
    if options.offload == "auto":
        lines += [
            "# ipujax streams only the weights that do not fit. PopTorch needs phased execution for this.",
            "opts.TensorLocations.setWeightLocation(location)",
        ]
    if len(plan.stage_ipus) > 1:
        lines += _pipeline(plan)
    lines += [f"# {note}" for note in notes(plan) if "would refuse" in note]
    if ipus & (ipus - 1):
        reserved = 1 << ipus.bit_length()
        warning = f", which is more than {plan.system.name} has" * (
            reserved * plan.replicas > plan.system.ipus
        )
        lines += [f"opts.autoRoundNumIPUs(True)  # reserves {reserved} IPUs for each replica{warning}"]
    return "\n".join([*lines, f"loader = poptorch.DataLoader(opts, dataset, batch_size={batching.rows})"])


def _pipeline(plan: Plan) -> list[str]:
    assert plan.pipeline is not None
    batching, names = plan.pipeline.batching, plan.options.stages
    strategy = "Sharded" if batching.schedule == "sequential" else "Pipelined"
    lines = [f"opts.setExecutionStrategy(poptorch.{strategy}Execution(poptorch.AutoStage.AutoIncrement))"]
    if batching.schedule == "interleaved":
        lines += ["# PopTorch has no interleaved schedule (TensorFlow has), and will stash twice as much."]
    if strategy == "Pipelined":
        mode = "Pipeline" if batching.recompute else "NoRecompute"
        lines += [f'opts._Popart.set("autoRecomputation", int(popart.RecomputationType.{mode}))']
    if any(node.scope.recomputed for slot in plan.pipeline.slots for node in slot.graph.nodes):
        lines += [
            "# For each jax.checkpoint: use RecomputationType.Pipeline, and pass the layer's output through",
            "# poptorch.recomputationCheckpoint.",
        ]
    lines += ["# Modules have their JAX names here."] * bool(names and names != "auto")
    for stage, ipu in enumerate(plan.stage_ipus):
        if stage and names != "auto" and stage <= len(names):
            module = names[stage - 1].replace("/", ".")
            lines += [f"poptorch.BeginBlock(model.get_submodule({module!r}), ipu_id={ipu})"]
        elif stage:
            first = _first_parameter(plan, stage)
            lines += [
                f"# Begin a block with ipu_id={ipu} at stage {stage}{f', which uses {first}' * bool(first)}."
            ]
    return lines


def _first_parameter(plan: Plan, stage: int) -> str:
    assert plan.pipeline is not None
    slot = plan.pipeline.slots[stage]
    weights = {value for value, port in zip(slot.graph.inputs, slot.reads) if port.kind == "parameter"}
    used = (value.name for node in slot.graph.nodes for value in node.inputs if value in weights)
    return repr(next(used)) if weights else ""
