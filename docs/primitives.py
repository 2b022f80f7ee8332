"""Rewrite the table in operations.md from the registry of operations: `python docs/primitives.py`."""

from collections.abc import Callable
from pathlib import Path

from ipujax.graph import build, compat, sparse_formats
from ipujax.ops import (
    OPERATIONS,
    Traits,
    convolution,
    fourier,
    generic,
    indexing,
    kernels,
    matmul,
    ragged,
    sequences,
    solvers,
    sparse,
    windows,
)


def named(test: Callable[[Traits], object]) -> set[str]:
    """Return the registered primitives whose `Traits` pass a test."""
    return {name for name, operation in OPERATIONS.items() if test(operation)}


def ruled_by(*rules: object) -> set[str]:
    return named(lambda operation: operation.rule in rules)


INTERNAL = {"ipujax_call", "running_mean", "with_unit_axes", "all_reduce", "permute"}
SORTS = {"approx_top_k", "sort", "top_k"}
ON_TILES = "tile by tile"
BY_EXCHANGE = "by an exchange"
# How each family is planned, how strict execution runs it, and its primitives.
FAMILIES = [
    ("Elementwise work, fused into chains", ON_TILES, named(lambda op: op.slots) - {"copy", "random_bits"}),
    (
        "Bits from the hardware's random generator, fused in the same way",
        "**whole**, then cut",
        {"random_bits"},
    ),
    ("A view, which costs only the exchange that reads it", BY_EXCHANGE, named(lambda op: op.is_view)),
    (
        "Split over the tiles' matrix units by a search; a convolution's blocks overlap",
        ON_TILES,
        ruled_by(matmul.dot_general, convolution.conv_general_dilated),
    ),
    (
        "The same, and each tile is sent its block of every group's matrix",
        f"{ON_TILES}, but **whole** and roughly priced with a batch of group sizes",
        ruled_by(ragged.ragged_dot_general),
    ),
    (
        "[Blocks in a fixed pattern](#sparse-products), shared out among tiles",
        ON_TILES,
        ruled_by(sparse.sparse_matmul, sparse.sampled_matmul),
    ),
    (
        "[Your own kernel](extending.md#a-kernel), split by its signature",
        ON_TILES,
        ruled_by(kernels.user_kernel),
    ),
    (
        "Gathers, products and scatters, on chunks of the entries",
        "as those operations",
        sparse_formats.PRODUCTS,
    ),
    ("Replaced by JAX's own implementations", "as those operations", sparse_formats.IMPLEMENTED),
    (
        "Reduced on each tile, then across tiles",
        f"{ON_TILES}, but a `reduce` of several arrays **whole**",
        named(lambda op: op.is_reduction),
    ),
    (
        "Pooling and its derivatives, on blocks that overlap",
        ON_TILES,
        ruled_by(windows.pool, windows.pool_gradient),
    ),
    (
        "Split by rows, row width and lookups",
        f"{ON_TILES}, but **whole** with one index, of random keys, or with a combiner of your own",
        ruled_by(indexing.gather, indexing.scatter),
    ),
    ("One window, which is exchanged at run time", "**whole**", {"dynamic_slice", "dynamic_update_slice"}),
    ("Along each block, then carried between blocks", "**whole**", ruled_by(sequences.along_axis) - SORTS),
    ("A bitonic sorting network across tiles", "**whole**", SORTS),
    (
        "Sequential steps, on the tiles of each matrix",
        "**whole**",
        named(lambda op: isinstance(op.rule, solvers.Stepwise)),
    ),
    ("A pass for each prime factor, with transpositions across tiles", "**whole**", ruled_by(fourier.fft)),
    ("The hardware's random generator", "**whole**", named(lambda op: isinstance(op.rule, generic.BySize))),
    ("Bodies planned once, and charged for each trip", "as their bodies", {"cond", *build.BODIES}),
    (
        "Inlined, as is any other call of JAX's whose body has the same signature",
        "as their bodies",
        {"call_hi_primitive", "custom_linear_solve", "run_state", *compat.CALLS},
    ),
    ("Inlined, with the work of all its devices and their collectives", "as its body", {"shard_map"}),
    ("Dropped, since they return their operands", "", build.IDENTITIES),
    ("A round trip to the host", BY_EXCHANGE, named(lambda op: op.is_callback)),
    ("Exchanges, under `tile_map`", BY_EXCHANGE, named(lambda op: op.is_collective)),
]
PAGE = Path(__file__).with_name("operations.md")
HEADER = "| How it is planned | How strict execution runs it | Primitives |"


def table() -> str:
    rows = (
        f"| {family} | {strictly} | {', '.join(f'`{name}`' for name in sorted(set(names) - INTERNAL))} |"
        for family, strictly, names in FAMILIES
    )
    return "\n".join([HEADER, "| --- | --- | --- |", *rows])


def page() -> str:
    """Return the page with its table brought up to date."""
    before, rest = PAGE.read_text("utf-8").split(HEADER)
    _, after = rest.split("\n\n", 1)
    return f"{before}{table()}\n\n{after}"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
