"""A model with its settings, which gives its training step and its forward pass as shapes."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

import ipujax
from ipujax.options import Transform
from ipujax.train.config import KEYS, RunConfig
from ipujax.train.workloads import Inference, Workload, option_keys, step_options

# These keys change how a loss is planned, and never the loss or its optimizer.
_PLANNING_KEYS = (
    "system", "stages", "schedule", "recompute", "offload", "memory_proportion", "memory_margin",
    "batch_size", "micro_batch_size", "micro_batches", "replicas", "device_iterations",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    """One kind of target is one subclass. Copies from `replace` share whatever was costly to build."""

    name: str
    config: RunConfig = RunConfig()
    changed: tuple[str, ...] = ()  #: the keys that were given to `replace`
    #: the loss and optimizer of each copy, under its configuration without the `_PLANNING_KEYS`
    functions: dict[RunConfig, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    is_users_code: ClassVar[bool] = False  #: whether advice may suggest changing the code

    @abc.abstractmethod
    def training(self) -> Workload:
        """Return the training step."""

    @abc.abstractmethod
    def inference(self) -> Inference:
        """Return the forward pass."""

    @abc.abstractmethod
    def unused_keys(self) -> Collection[str]:
        """Return the keys of a configuration that mean nothing here."""

    def report(self, inference: bool = False, saved: Mapping[str, Any] | None = None) -> "ipujax.Report":
        """Plan the training step or the forward pass. `saved` are the tuner's options, which changes beat."""
        work = self.inference() if inference else self._shared_training()
        return work.report(**{key: value for key, value in (saved or {}).items() if key not in self.changed})

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these keys of its configuration changed."""
        changed = tuple(dict.fromkeys([*self.changed, *changes]))
        return dataclasses.replace(self, config=self.config.replace(**changes), changed=changed)

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        """Return a copy whose inputs have these sizes."""
        raise ValueError(f"sizes apply to an imported model, and {self.name} is none")

    def refuse_unused_flags(self) -> None:
        """Raise an error if a key that was changed has no effect."""
        self._refuse_all_but(set(KEYS).difference(self.unused_keys()))

    def notes(self, inference: bool) -> tuple[str, ...]:
        """Return what was assumed about the model."""
        return ()

    # For the tuner

    @property
    def run(self) -> RunConfig | None:
        """The configuration, if it describes the whole run and so can be saved and trained."""
        return None

    def variants(self, open_keys: Mapping[str, Any], inference: bool) -> Sequence["Target"]:
        """Return each equivalent way to write the model, with what a file says of `open_keys` reset."""
        return [self]

    def fixed_settings(self, inference: bool) -> dict[str, Any]:
        """Return the settings that the model leaves no choice in."""
        return {}

    def rows_together(self, counts: Mapping[str, Any]) -> int:
        """Return the rows that no micro-batch may part, if the batch is cut by these fixed `counts`."""
        return 1

    def _shared_training(self) -> Workload:
        """Return the training step with an earlier copy's functions, by which `shared_traces` knows it."""
        work = self.training()
        model = dataclasses.replace(self.config, **{key: getattr(RunConfig, key) for key in _PLANNING_KEYS})
        loss_fn, optimizer = self.functions.setdefault(model, (work.loss_fn, work.optimizer))
        return work._replace(loss_fn=loss_fn, optimizer=optimizer)

    def _refuse_all_but(self, keys: Collection[str]) -> None:
        if unused := [key for key in self.changed if key not in keys]:
            raise ValueError(f"{', '.join(unused)} cannot apply to {self._subject()}")

    def _subject(self) -> str:
        return self.name

    def _options(self, transform: Transform, *other_keys: str) -> dict[str, Any]:
        """Return the transform's options that were changed, and refuse any change but those and these."""
        self._refuse_all_but({*option_keys(transform), *other_keys})
        options = step_options(self.config, transform)
        return {key: value for key, value in options.items() if key in self.changed}


def in_precision(fn: Callable[..., Any], params: Any, precision: str) -> tuple[Callable[..., Any], Any]:
    """Put a float32 function under `autocast`, and narrow its parameters unless the precision is `mixed`."""
    if precision == "float32":
        return fn, params
    narrows = precision != "mixed" and any(map(_is_wide, jax.tree.leaves(params)))
    return ipujax.autocast(fn, narrow_params=narrows), narrowed(params) if narrows else params


def narrowed(params: Any) -> Any:
    """Return the parameters with shapes of float16 in place of those that are float32."""
    return jax.tree.map(_narrowed, params)


def _is_wide(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.float32


def _narrowed(x: Any) -> Any:
    if not _is_wide(x):
        return x
    return jax.ShapeDtypeStruct(x.shape, jnp.float16, sharding=getattr(x, "sharding", None))
