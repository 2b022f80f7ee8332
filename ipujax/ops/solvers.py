"""The time of factorisations and solves lies in steps that each wait for the last.

Cholesky, triangular solves and QR follow PopLibs (poplin/Cholesky.cpp, TriangularSolve.cpp,
QRFactorization.cpp and poplinCycleEstimators.cpp). It has no pivoted LU, eigenvalues or SVD, so those are
the textbook's parallel methods at the rates of its elementwise kernels. None has been checked on hardware.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ipujax.graph.ir import Node, Value
from ipujax.hardware import System
from ipujax.ops.dimensions import from_rule
from ipujax.ops.operation_counts import operation_count, real_per_complex
from ipujax.ops.product_kernels import DOT_SETUP_SLOTS
from ipujax.ops.registry import register
from ipujax.ops.rule import Group, Rule, Traffic, worker_slots
from ipujax.ops.tensor import Tensor
from ipujax.timing import Count, Work, ceil_div

_SOLVE_BLOCK = 64  # PopLibs' default
_CHOLESKY_BLOCK = 16  # as in PopLibs' own benchmarks; its default was 64 in 2021, and 8 in 2023
_SCALED_ADD_SLOTS = 3 / 2  # for each multiply-add of an elementwise kernel
_REFLECTION_SLOTS = 7 / 2  # the same in QR's update of a column
_SCALAR_STEP_SLOTS = 20  # [assumed] for one step of a scalar recurrence


class SolverSteps(NamedTuple):
    """This counts what one matrix takes in all."""

    supersteps: int = 0  # each is an exchange and a kernel
    products: int = 0  # each also has its operands rearranged, and its result joined, subtracted and stored
    worker_slots: float = 0  # of kernels that run on a single worker
    spread_slots: float = 0  # of kernels that the matrix's tiles share
    product_macs: float = 0  # likewise
    broadcast_elements: float = 0  # that the busiest tile receives, however many share the matrix
    spread_elements: float = 0  # that its tiles receive between them
    most_tiles: float = math.inf  # that can share the kernels
    distinct_kernels: int = 4  # that have code of their own


@dataclass(frozen=True)
class Solver(Rule):
    """A solver's groups are the matrices of a batch, and the two axes of each."""

    steps: SolverSteps = SolverSteps()
    operations: int = 0

    kernel: ClassVar[str] = "solver"
    coupling: ClassVar[str] = "all_to_all"

    def may_stay(self, operand: int) -> bool:
        return False

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        steps, matrices = self.steps, block[0]
        share = matrices / np.minimum(cuts[1], steps.most_tiles)
        alone_slots = worker_slots(matrices, system) * steps.worker_slots
        setup_slots = steps.products * system.workers * DOT_SETUP_SLOTS
        return Work(
            launches=steps.supersteps + 3 * steps.products,
            exchanges=steps.supersteps + 4 * steps.products,
            products=steps.products,
            rearrangements=steps.products,
            vector_slots=alone_slots + setup_slots + share * steps.spread_slots,
            float32_macs=share * steps.product_macs,
        )

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        received = self.steps.broadcast_elements + self.steps.spread_elements / cuts[1]
        return Traffic(np.where(cuts[1] > 1, block[0] * received * self.operands[0].itemsize, 0))

    def distinct_kernels(self, launches: float) -> float:
        return min(launches, self.steps.distinct_kernels)

    def flops(self) -> int:
        return self.operations


def _cholesky(node: Node, rows: int, columns: int, macs: float) -> SolverSteps:
    """One worker factorises each block of the diagonal and inverts it, and two products update the rest."""
    blocks = ceil_div(rows, _CHOLESKY_BLOCK)
    last = rows - (blocks - 1) * _CHOLESKY_BLOCK

    def factorising(n: int) -> int:
        return n**3 + 102 * n**2 + 101 * n + 102

    def inverting(n: int) -> int:  # as it was until 2022
        return 6 * n**3 + 264 * n**2 + 78 * n - 120

    slots = (blocks - 1) * (factorising(_CHOLESKY_BLOCK) + inverting(_CHOLESKY_BLOCK)) + factorising(last)
    return SolverSteps(
        supersteps=2 * blocks,
        products=2 * (blocks - 1),
        worker_slots=slots * real_per_complex(node),
        product_macs=2 * macs,  # the update covers both triangles
        broadcast_elements=2 * rows * min(rows, _CHOLESKY_BLOCK),
        spread_elements=blocks * rows**2 / 3,
        distinct_kernels=8 * blocks,
    )


def _triangular_solve(node: Node, rows: int, columns: int, macs: float) -> SolverSteps:
    """Both the matrix and the right-hand sides are halved until a block is left, to be substituted.

    One worker solves a block for a single column. For several, each row is a product of its own.
    """
    side, sides = (rows, columns) if node.params["left_side"] else (columns, rows)
    block = min(side, _SOLVE_BLOCK)
    blocks, updates = 1, 0
    for _ in range(math.ceil(math.log2(side / block))):
        halves = min(sides, 2)
        updates += blocks * halves
        blocks *= 2 * halves
        sides = ceil_div(sides, 2)
    common = SolverSteps(supersteps=3, products=updates, product_macs=macs, spread_elements=macs / block)
    if sides > 1:
        return common._replace(
            products=updates + blocks * (block - 1),
            spread_slots=blocks * sides * block * (block / 4 + _SCALAR_STEP_SLOTS),
            spread_elements=common.spread_elements + blocks * sides * block**2 / 2,
            distinct_kernels=4 * block,
        )
    is_forward = node.params["lower"] ^ node.params["transpose_a"] == node.params["left_side"]
    slots = 3 * block**2 / 2 + 180 * block - 126 if is_forward else 27 * block**2 / 4 + 327 * block / 2 + 54
    return common._replace(
        supersteps=3 + blocks,
        worker_slots=blocks * slots * real_per_complex(node),
        broadcast_elements=blocks * block**2,
    )


def _reflections(node: Node, rows: int, columns: int, macs: float) -> SolverSteps:
    """Each column is copied, squared, summed in two stages and made a reflection, which all others get."""
    count = min(rows, columns)
    return SolverSteps(
        supersteps=6 * count,
        spread_slots=macs * _REFLECTION_SLOTS,
        broadcast_elements=count * (rows - count / 2),
        most_tiles=columns,
    )


def _lu(node: Node, rows: int, columns: int, macs: float) -> SolverSteps:
    """Each column's pivot is found in two stages, its row swapped, and the rest of the matrix updated."""
    count = min(rows, columns)
    return SolverSteps(
        supersteps=4 * count,
        spread_slots=macs * _SCALED_ADD_SLOTS,
        broadcast_elements=count * (rows - count / 2),
        most_tiles=columns,
    )


def _jacobi(node: Node, rows: int, columns: int, macs: float) -> SolverSteps:
    """Each round pairs off the columns, finds an angle for each pair, rotates it, and passes it on.

    A sweep meets every pair, and about log2(n) sweeps are needed (Golub and Van Loan, "Matrix Computations").
    """
    side, length = sorted((rows, columns))
    rounds = (side - 1) * (math.ceil(math.log2(side)) + 1)
    wants_vectors = len(node.outputs) > 1
    rotated = side * (length + side if wants_vectors else length)
    return SolverSteps(
        supersteps=3 * rounds,
        spread_slots=rounds * 2 * (side * length + rotated) * _SCALED_ADD_SLOTS * real_per_complex(node),
        spread_elements=rounds * rotated,
        most_tiles=side,
    )


def _recurrence(node: Node, rows: int, columns: int, macs: float) -> SolverSteps:
    """One worker goes along the rows, and other workers take other columns."""
    return SolverSteps(
        supersteps=1, worker_slots=rows * _SCALAR_STEP_SLOTS, spread_slots=macs * _SCALED_ADD_SLOTS
    )


class Stepwise(NamedTuple):
    """This makes the rule of an operation with these steps, over the axes of the operand at `matrix`."""

    steps: Callable[[Node, int, int, float], SolverSteps]  # from a matrix's rows, columns and multiply-adds
    matrix: int = 0

    def __call__(self, node: Node, system: System, partials: str) -> Rule:
        sizes = node.inputs[self.matrix].shape
        *batch, rows, columns = sizes
        operations = operation_count(node)

        def tensor(value: Value) -> Tensor:
            return Tensor.of(value, [axis if size > 1 else None for axis, size in enumerate(value.shape)])

        within = (len(batch), len(batch) + 1)
        return Solver(
            sizes=sizes,
            operands=tuple(map(tensor, node.inputs)),
            results=tuple(map(tensor, node.outputs)),
            groups=(Group(tuple(range(len(batch)))), Group(within)),
            coupled=within,
            steps=self.steps(node, rows, columns, operations / 2 / math.prod(batch)),
            operations=operations,
        )


_register = functools.partial(register, dimensions=from_rule)
_register("cholesky", rule=Stepwise(_cholesky))
_register("triangular_solve", rule=Stepwise(_triangular_solve, matrix=1))
_register("lu", rule=Stepwise(_lu))
_register("geqp3 geqrf hessenberg householder_product qr tridiagonal", rule=Stepwise(_reflections))
_register("ormqr", rule=Stepwise(_reflections, matrix=2))
_register("eigh svd", rule=Stepwise(_jacobi))
_register("tridiagonal_solve", rule=Stepwise(_recurrence, matrix=3))
