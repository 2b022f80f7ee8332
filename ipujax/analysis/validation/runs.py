"""`RebuiltRun`, a program that can be planned, and `Timed`, a run with the time that it took on real IPUs."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

import ipujax
from ipujax.analysis.validation.cells import Row
from ipujax.plan import Plan

DTYPES = {"fp8": "float8_e4m3fnuz", "fp16": "float16", "fp32": "float32"}


@dataclasses.dataclass(frozen=True, eq=False)
class RebuiltRun:
    """A transformed function that still lacks its system, and the shapes of its arguments."""

    system: ipujax.System
    transform: Callable[..., Any]
    args: tuple[Any, ...]

    @classmethod
    def call(cls, system: ipujax.System, fn: Callable[..., Any], *args: Any, **options: Any) -> Self:
        """Rebuild one call under `jit`."""
        return cls(system, functools.partial(ipujax.jit, fn, **options), args)

    @classmethod
    def update(
        cls,
        system: ipujax.System,
        loss: Callable[..., Any],
        optimizer: Any,
        params: Any,
        *batch: Any,
        state: tuple[Any, ...] = (),
        optimizer_dtype: str | None = None,
        **options: Any,
    ) -> Self:
        """Rebuild one training step. The optimizer's state has the weights' type, unless one is given."""
        transform = functools.partial(ipujax.train_step, loss, optimizer, **options)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, optimizer_dtype or x.dtype), params)
        return cls(system, transform, (params, *state, jax.eval_shape(optimizer.init, like), *batch))

    def plan(self, **fields: float) -> Plan:
        """Plan it, with some fields of its system changed."""
        return self.transform(system=self.system.replace(**fields)).plan(*self.args)


class Timed(NamedTuple):
    label: str
    family: str  # validation leaves out all the rows of one family, whatever their table
    seconds: float  # measured
    run: RebuiltRun


def family_of(row: Row) -> str:
    """Return the first word of a row's model, so that BERT-Base and BERT-Large are one family."""
    return re.split(r"[- /]", row.name("model"))[0]


def pod_of(row: Row) -> ipujax.System:
    """Return the system of a row that gives a `chip` and `n_ipus`."""
    ipus = row.count("n_ipus")
    prefix = "bow-" if row.choice("chip", ("bow", "gc200", "mk2")) == "bow" else ""
    power_of_two = 1 << (ipus - 1).bit_length()
    return ipujax.system(f"{prefix}pod{min(max(power_of_two, 4), 256)}", ipus=ipus)


def offload_of(row: Row) -> str | None:
    place = row.choice("optimizer_state", ("streaming", "onchip", "sram", "offchip"))
    return "optimizer" if place in ("streaming", "offchip") else None
