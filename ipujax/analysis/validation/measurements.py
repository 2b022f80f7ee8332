"""Times measured on real IPUs, as programs that can be planned. docs/accuracy.md has the columns."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ipujax.analysis.validation import model_runs, operations, transformer_runs
from ipujax.analysis.validation.cells import Row, read_rows
from ipujax.analysis.validation.runs import RebuiltRun, Timed
from ipujax.reading import PathLike

Rebuild = Callable[[Row], Timed | None]

OPERATION_TABLES: dict[str, Rebuild] = {
    "matmul": operations.matmul,
    "matmul_chips": operations.matmul,
    "sparse_matmul": operations.sparse_matmul,
    "gather_scatter": operations.gather_scatter,
}
TABLES: dict[str, Rebuild] = OPERATION_TABLES | {
    "transformers": transformer_runs.pipelined,
    "transformers_other": transformer_runs.pipelined,
    "inference": model_runs.inference,
    "decoding": transformer_runs.decoding,
    "large_models": transformer_runs.streamed,
    "mlp_offload": model_runs.mlp,
    "end_to_end": model_runs.end_to_end,
    "open_models": model_runs.open_model,
}
_NO_PART_OF_A_RUN = "id", "value", "source", "config_source", "notes"


class Case(NamedTuple):
    """One measurement. Those of the same configuration share their `run`."""

    table: str
    label: str
    family: str
    seconds: float
    run: RebuiltRun

    @property
    def is_model(self) -> bool:
        """Whether it is a whole model, as opposed to one operation."""
        return self.table not in OPERATION_TABLES


def read_cases(folders: Sequence[PathLike], tables: Collection[str] = ()) -> list[Case]:
    """Return the rows of these tables, or of all `TABLES`, each table from the first folder that has it."""
    cases, runs, families = [], {}, {}
    for table in tables or TABLES:
        for row in read_rows(folders, table):
            if timed := TABLES[table](row):
                cells = (
                    (name, row.text(name)) for name in row.table.columns if name not in _NO_PART_OF_A_RUN
                )
                run = runs.setdefault((table, *cells), timed.run)
                family = families.setdefault(timed.family.casefold(), timed.family)
                cases.append(Case(table, timed.label, family, timed.seconds, run))
    return cases
