"""Times measured on real IPUs, as programs that can be planned. docs/accuracy.md has the columns."""

import functools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.analysis.validation.published import HEADS, Encoder, halves_of
from ipujax.data.cells import to_number
from ipujax.data.files import list_files
from ipujax.data.tables import Table, read_table
from ipujax.plan import Plan

_OPTIMIZERS = {
    "adam": optax.adam,
    "adamw": optax.adamw,
    "lamb": optax.lamb,
    "sgd": functools.partial(optax.sgd, momentum=0.9),
}


class Case(NamedTuple):
    table: str
    label: str
    seconds: float  # measured
    plan: Callable[..., Plan]  # takes fields of a System to change
    family: str  # rows that resemble each other, which cross-validation holds out together


def read_cases(folder: str | os.PathLike[str]) -> list[Case]:
    """The rows of whichever of matmul.csv, gather_scatter.csv and transformers.csv a folder has."""
    readers = {"matmul": _matmul, "gather_scatter": _gather_scatter, "transformers": _transformer}
    files = list_files(Path(folder), [".csv"])
    paths = [(name, path) for name in readers for path in files if path.stem.lower() == name]
    if not paths:
        raise ValueError(f"{folder} holds none of {', '.join(f'{name}.csv' for name in readers)}")
    tables = [(name, read_table(path, ["value"])) for name, path in paths]
    return [
        Case(name, *readers[name](_Row(table, i))) for name, table in tables for i in range(len(table.lines))
    ]


class _Row(NamedTuple):
    table: Table
    row: int

    def text(self, column: str, allowed: tuple[str, ...] = ()) -> str:
        cell = self.table.columns[self.table.require([column])][self.row].strip()
        if allowed and cell.lower() not in allowed:
            raise self.table.error(self.row, f"{column!r} is {cell!r}, not one of {', '.join(allowed)}")
        return cell.lower() if allowed else cell

    def positive(self, column: str) -> float:
        cell = self.text(column)
        if "," in cell:
            self.table.numbers(column)  # refuses a comma that could mark thousands
        if not 0 < to_number(cell) < math.inf:
            raise self.table.error(self.row, f"{column!r} is {cell!r}, not a positive number like 1234.5")
        return to_number(cell)

    def counts(self, column: str, least: int = 1) -> tuple[int, ...]:
        words = self.text(column).split()  # 2.000 may be two thousand
        numbers = [math.nan if re.search(r",|\.\d{3}$", word) else to_number(word) for word in words]
        if not numbers or not all(number.is_integer() and number >= least for number in numbers):
            raise self.table.error(
                self.row, f"{column!r} is {self.text(column)!r}, not a whole number from {least} up"
            )
        return tuple(map(int, numbers))

    def count(self, column: str, least: int = 1) -> int:
        first, *more = self.counts(column, least)
        if more:
            raise self.table.error(self.row, f"{column!r} is {self.text(column)!r}, not one number")
        return first

    def system(self) -> ipujax.System:
        try:
            return ipujax.system(self.text("system") if "system" in self.table.columns else "bow")
        except ValueError as error:
            raise self.table.error(self.row, str(error)) from None


def _planner(row: _Row, transform: Callable[..., Any], *arguments: Any) -> Callable[..., Plan]:
    system = row.system()
    return lambda **fields: transform(system=system.replace(**fields)).plan(*arguments)


def _matmul(row: _Row) -> tuple[str, float, Callable[..., Plan], str]:
    """`value` is in TFLOP/s."""
    dtype = {"fp16": "float16", "fp32": "float32"}[row.text("dtype", ("fp16", "fp32"))]
    m, k, n = map(row.count, "mkn")
    operands = jax.ShapeDtypeStruct((m, k), dtype), jax.ShapeDtypeStruct((k, n), dtype)
    plan = _planner(row, functools.partial(ipujax.jit, jnp.matmul, partials=dtype), *operands)
    return f"{dtype} {m}x{k}x{n}", 2 * m * k * n / row.positive("value") / 1e12, plan, f"{dtype} {m}"


def _take(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices]


def _gather_scatter(row: _Row) -> tuple[str, float, Callable[..., Plan], str]:
    """`value` is in cycles."""
    operation = row.text("op", ("gather", "scatter_add"))
    inputs, width, outputs = map(row.count, ("num_inputs", "num_features", "num_outputs"))
    fn = _take if operation == "gather" else functools.partial(jax.ops.segment_sum, num_segments=outputs)
    indices = jax.ShapeDtypeStruct((outputs if operation == "gather" else inputs,), jnp.int32)
    plan = _planner(
        row, functools.partial(ipujax.jit, fn), jax.ShapeDtypeStruct((inputs, width), jnp.float32), indices
    )
    return (
        f"{operation} {inputs}x{width} to {outputs}",
        row.positive("value") / row.system().clock_hz,
        plan,
        f"{inputs} rows",
    )


def _transformer(row: _Row) -> tuple[str, float, Callable[..., Plan], str]:
    """`value` is in sequences a second."""
    sizes = row.count("hidden"), row.count("heads"), row.count("vocab", 0), row.count("seq_len")
    model = Encoder(
        halves_of(row.counts("layers_per_ipu", 0)),
        *sizes,
        row.text("head", HEADS),
        row.count("predictions", 0),
    )
    optimizer = _OPTIMIZERS[row.text("optimizer", tuple(_OPTIMIZERS))](1e-3)
    rows, micro_batches, replicas = map(row.count, ("micro_batch", "micro_batches", "replicas"))
    step = functools.partial(
        ipujax.train_step,
        model.loss,
        optimizer,
        micro_batches=micro_batches,
        replicas=replicas,
        offload="optimizer" if row.text("optimizer_state", ("streaming", "onchip")) == "streaming" else None,
        memory_proportion=row.positive("memory_proportion"),
        partials="float16",
    )
    sequences = rows * micro_batches * replicas
    plan = _planner(row, step, *model.arguments(optimizer, sequences))
    family = f"{row.text('model')}, length {model.seq_len}"
    return f"{family}, on {row.text('system')}", sequences / row.positive("value"), plan, family
