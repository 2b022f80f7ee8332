"""One of our own models, as a run's configuration describes it."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ipujax
from ipujax.models import family_of
from ipujax.schedules import SCHEDULES
from ipujax.train import relevance
from ipujax.train.config import RunConfig
from ipujax.train.inference.decoders import decoding
from ipujax.train.objective import Objective
from ipujax.train.targets.target import Target
from ipujax.train.tasks.registry import resolve, task_of
from ipujax.train.workloads import Inference, Workload, placement_options, with_config, workload


class Configured(Target):
    """A decoder's forward pass is one token for every sequence. With a `cache_length`, so is its report."""

    def training(self) -> Workload:
        return workload(self.config)

    def inference(self) -> Inference:
        if task_of(self.config).generates:
            step = decoding(self.config)
            return Inference(step.fn, step.params, step.state, step.batch, step.options, step.batch_size)
        config = resolve(self._served().replace(lora_rank=None))  # an export has its adapters merged in
        objective, options = Objective(config), placement_options(config)
        # A file may hold values that only training can use. One that was asked for is refused later.
        if SCHEDULES[config.schedule].serves or "schedule" in self.changed:
            options["schedule"] = config.schedule
        if config.offload == "auto" or "offload" in self.changed:
            options["offload"] = config.offload
        params, rows = objective.param_shapes(), config.need("batch_size")
        if (state := objective.state_shapes) is None:
            return Inference(objective.infer, params, None, objective.batch_shapes, options, rows)
        options |= self.fixed_settings(inference=True)
        rows //= config.need("micro_batches")
        fn = objective.infer_with_state
        return Inference(fn, params, lambda _: state, objective.batch_shapes, options, rows)

    def report(self, inference: bool = False, saved: Mapping[str, Any] | None = None) -> "ipujax.Report":
        if saved is not None:
            raise ValueError(
                "saved options go with a function or an imported model; for a configuration, estimate the "
                "saved file"
            )
        is_forward = inference or (self.config.cache_length and task_of(self.config).generates)
        work = self.inference() if is_forward else self._shared_training()
        config = self._served() if is_forward else self.config
        return with_config(work.report(), resolve(config.with_defaults(batch_size=work.batch_size)))

    def _served(self) -> RunConfig:
        return task_of(self.config).for_inference(self.config)

    def unused_keys(self) -> Collection[str]:
        return relevance.unused_keys(self.config)

    def refuse_unused_flags(self) -> None:
        relevance.refuse_unused_flags(self.config, self.changed)

    def rows_together(self, counts: Mapping[str, Any]) -> int:
        return task_of(self.config).rows_together(self.config.replace(**counts))

    @property
    def run(self) -> RunConfig:
        return self.config

    def fixed_settings(self, inference: bool) -> dict[str, Any]:
        if not family_of(self.config).carries_state:
            return {}
        return {"replicas": 1, "micro_batches": 1} if inference else {"replicas": 1}

    def variants(self, open_keys: Mapping[str, Any], inference: bool) -> Sequence[Target]:
        if inference:
            return [dataclasses.replace(self, config=self._served().replace(**open_keys))]
        # The usual batch depends on the task and the fan-out, and a file may give it as a product of counts.
        batch_size = self.config.batch_size or resolve(self.config).batch_size
        config = self.config.replace(**{**open_keys, "batch_size": batch_size, "micro_batches": 1})
        switches = [key for key in family_of(config).searched_keys if key not in self.changed]
        choices = (
            dict(zip(switches, each)) for each in itertools.product((False, True), repeat=len(switches))
        )
        return [dataclasses.replace(self, config=config.replace(**each)) for each in choices]
