"""What a reader of graphs is asked for, and what it says of the parts that it left."""

import dataclasses
import functools
from collections.abc import Collection, Container, Sequence
from pathlib import Path

from ipujax.data.files import listed, note
from ipujax.data.graphs.dataset import Task
from ipujax.data.graphs.formats.edge_tables import USUAL_ENDS, Ends
from ipujax.reading import DataError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The arguments of `read_graphs`, as the reader of each format gets them."""

    task: Task | None
    labelled: bool
    label_column: str | None = None
    split: int | str | None = None
    features: Collection[str] = ()
    known_ids: Container[str] = ()
    time_column: str | None = None
    ends: Ends = USUAL_ENDS
    every_edge: bool = False
    edge_features: bool = False
    smiles_column: str | None = None
    feature_columns: Sequence[str] = ()  #: those of a table of molecules that their atoms get as features
    cutoff: float = 6.0
    #: Readers add the arrays and files that they do not understand. A note or a refusal then lists them.
    unread: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def trained_columns(self) -> set[str]:
        """The columns behind `features`, where a one-hot feature is named "column=category"."""
        return {name.partition("=")[0] for name in self.features}

    @functools.cached_property
    def one_hot_columns(self) -> set[str]:
        """The columns behind the one-hot `features`."""
        return {name.partition("=")[0] for name in self.features if "=" in name}

    def choose_split(self, path: Path, names: Sequence[str]) -> int:
        """Return the index of the wanted one among the files' ways to divide the data."""
        if self.split is None:
            if len(names) > 1 and self.labelled:
                note(
                    path, f"has {len(names)} splits ({listed(names)}); the first is used unless split is set"
                )
            return 0
        if str(self.split) not in names:
            raise DataError(path, f"has no split {str(self.split)!r}; it has {listed(names) or 'none'}")
        return names.index(str(self.split))
