"""The one migration of what ipujax 0.1 and 0.2 stored. No other module knows how those releases differed.

They learned a vocabulary and scales from the whole training split, held items out of it afterwards with no
regard for duplicates, and stored neither. So when such a run is first resumed, `Migration` works out what it
learned and held out, and the run keeps that as `migration.json`. Its further steps follow today's rules.

Their checkpoints have format 1. Those of 0.1 have no digests, and are taken as they are.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ipujax.data import DataError, WordPiece
from ipujax.data.tables.labels import sorted_classes
from ipujax.data.tables.records import read_json_object
from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.loop.checkpoints import Checkpoints, Damaged, Position
from ipujax.train.loop.storage import write_json
from ipujax.train.tasks.datasets import Batches, Dataset, Fitted, Names, Source
from ipujax.train.tasks.graph.names import concealed
from ipujax.train.tasks.holdout import Splits, is_split_at_random, partition
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.text.base import TextTask, padded_wordpiece
from ipujax.train.tasks.text.documents import DocumentParts, DocumentTask, SequenceData
from ipujax.train.tasks.text.packed import PackedData, PackedTask
from ipujax.train.tasks.text.tagging import Sentences

FILE = "migration.json"
_RELEASED_FORMAT = 1
_KEYS_WITHOUT_DIGESTS = {"version", "config", "data", "position", "loss"}
_UNCHECKED = (
    "An earlier release began this run, and its data now gives other rows, as corrected readers may. "
    "The files are no newer than the checkpoint, so they are taken to be the same."
)
# The releases stripped each line of a plain text, and each cell of a table.
_STRIPPINGS: tuple[Callable[[str], str], ...] = (
    lambda document: "\n".join(map(str.strip, document.split("\n"))),
    str.strip,
)


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of any export with all that today's have. Today's come back unchanged."""
    config, names = manifest["config"], manifest["names"]
    if config.get("task") == "classification":  # 0.1 read one column even of a table of pairs
        config = {"pairs": False} | config
    if "node_features" in names:
        names = concealed(names)
    return {"position": None, "weights_digest": None} | manifest | {"config": config, "names": names}


@dataclasses.dataclass(frozen=True)
class Migration:
    """What a release's run learned from its data and held out."""

    names: Names
    vocabulary: list[str] | None  #: of an uncased WordPiece, if the run built one
    held_out: list[list[int]]  #: the test items of each fold; empty if the files give the splits
    settings: dict[str, Any]  #: for the keys that the release lacked, or chose otherwise
    old_length: int | None  #: the `sequence_length` that `settings` may replace
    digests: list[str]  #: of each fold's training data as it is read today
    notes: list[str]

    @classmethod
    def of(cls, path: Path, config: RunConfig, flags: Collection[str] = ()) -> Self | None:
        """Return the migration of the run in `path`, or None if no release began it. Nothing is written."""
        if (path / FILE).is_file():
            try:
                return cls(**read_json_object(path / FILE))
            except TypeError:
                raise DataError(path / FILE, "is damaged; restore a copy") from None
        folds = sorted(path.glob("fold-[0-9]*"), key=lambda fold: (len(fold.name), fold.name)) or [path]
        records = [_newest_record(fold) for fold in folds]
        if records[0] is None or any(record and record["version"] != _RELEASED_FORMAT for record in records):
            return None
        stored = RunConfig.from_dict(records[0]["config"])
        length = {key: value for key in ("steps", "epochs") if (value := getattr(config, key))}
        is_finished = len(folds) == (stored.folds or 1) and all(
            record and Position(**record["position"]).has_finished(stored.replace(**length))
            for record in records
        )
        stored = stored.replace(data=config.data, pretrained=stored.pretrained and config.pretrained)
        stored = stored.with_defaults(encoding=config.encoding, label_column=config.label_column)
        may_lengthen = not is_finished and "sequence_length" not in flags
        return cls._worked_out(folds[0], stored, records[0], may_lengthen)

    @classmethod
    def _worked_out(cls, path: Path, stored: RunConfig, record: Any, may_lengthen: bool) -> Self:
        """Read the data as the run is configured. `path` and `record` are those of its first model."""
        task = task_of(stored)
        stored = stored.with_defaults(
            pairs=False if "pairs" in task.keys else None, pack_texts=1 if "pack_texts" in task.keys else None
        )
        old_reading = {"paragraphs": True} if isinstance(task, DocumentTask) else {}
        if stored.task == "link":  # They read neither the label nor the split of an edge.
            old_reading["every_edge"] = True
        if "edge_weights" not in family_of(stored).unused_keys():  # Only SchNet read what the edges hold.
            stored = stored.replace(edge_features=0, edge_weights=False)
        exported = _exported(path, has_vocabulary=isinstance(task, TextTask) and stored.pretrained is None)
        source = _read(stored, (exported.names if exported else {}) | old_reading)
        fitted = _fitted(source, exported)
        fitted = fitted._replace(names=fitted.names | old_reading)
        held_out, is_same = _held_out(source, fitted, record["data"])
        if not is_same and not _are_the_same_files(stored.data, path, record):
            raise ValueError(
                f"cannot resume {path}: the training data differs from {record['config'].get('data')} as "
                "it was at the checkpoint. If it was only copied, keep its name and its times (cp -p)"
            )
        config = _uncut(source, fitted) if may_lengthen and isinstance(task, PackedTask) else source.config
        built = fitted.tokenizer if stored.pretrained is None else None
        migration = cls(
            names=fitted.names,
            vocabulary=None if built is None else list(built.vocab),
            held_out=held_out,
            settings={},
            old_length=stored.sequence_length,
            digests=[],
            notes=[] if is_same else [_UNCHECKED],
        )
        datasets = migration._prepared(dataclasses.replace(source, config=config))
        keys = "task", "pairs", "pack_texts", "sequence_length", "encoding", "batch_on_chip"
        keys += "edge_features", "edge_weights", "model", "hidden", "learning_rate", "epochs"
        return dataclasses.replace(
            migration,
            settings={key: getattr(datasets[0].config, key) for key in keys},
            digests=[dataset.epoch(0).digest() for dataset in datasets],
        )

    def save(self, path: Path) -> None:
        """Record the migration in the run's directory, before any step is trained under it."""
        write_json(path / FILE, dataclasses.asdict(self))

    def upgraded(self, config: RunConfig) -> RunConfig:
        """Return a configuration of the run with the settings that it goes on with."""
        if config.sequence_length == self.old_length:
            config = config.replace(sequence_length=None)
        if config.model == "gnn":  # It may stand for another network today.
            config = config.replace(model=self.settings.get("model", "gnn"))
        return config.with_defaults(**self.settings | ({"epochs": None} if config.steps else {}))

    def load(self, config: RunConfig) -> list[Dataset]:
        """Do as `loading.load` does, but with what the run learned and held out."""
        config = self.upgraded(config)
        source = task_of(config).read(config, self.names)
        datasets = self._prepared(source)
        datasets[0].notes += source.notes + self.notes
        return datasets

    def checkpoints(self, directory: Path, fold: int) -> Checkpoints:
        """Return a fold's checkpoints, with the release's records in today's form."""
        return _UpgradedCheckpoints(directory, self, self.digests[fold])

    def _prepared(self, source: Source) -> list[Dataset]:
        task = task_of(source.config)
        tokenizer = WordPiece(self.vocabulary, lowercase=True) if self.vocabulary else None
        if isinstance(task, TextTask) and tokenizer is None:
            tokenizer = task.fit(source, source.splits["train"]).tokenizer
        dataset = task.prepare(source, source.splits, Fitted(self.names, tokenizer))
        pool = dataset.splits["train"]
        if not all(np.isin(test, pool).all() for test in self.held_out):
            raise ValueError(
                "cannot resume: the training data differs, and lacks items that the run held out"
            )
        partitions = [{"train": np.setdiff1d(pool, test), "test": np.array(test)} for test in self.held_out]
        return [dataclasses.replace(dataset, splits=splits) for splits in partitions] or [dataset]


class _ReleasedCheckpoints(Checkpoints):
    """Checkpoints that may be of a release's format."""

    def record(self, step: int) -> dict[str, Any]:
        record = self.unchecked_record(step)
        if record["version"] != _RELEASED_FORMAT:
            return super().record(step)
        if record.keys() != _KEYS_WITHOUT_DIGESTS:
            self.check_digest(step, record)
        return {"history": [], "arrays_digest": None} | record


class _UpgradedCheckpoints(_ReleasedCheckpoints):
    def __init__(self, directory: Path, migration: Migration, data_digest: str) -> None:
        super().__init__(directory)
        self._migration, self._data_digest = migration, data_digest

    def record(self, step: int) -> dict[str, Any]:
        record = super().record(step)
        if record["version"] != _RELEASED_FORMAT:
            return record
        config = self._migration.upgraded(RunConfig.from_dict(record["config"]))
        return record | {"config": config.to_dict(), "data": self._data_digest}


def _newest_record(fold: Path) -> dict[str, Any] | None:
    checkpoints = _ReleasedCheckpoints(fold / "checkpoints")
    for step in checkpoints.steps:
        with contextlib.suppress(Damaged):
            return checkpoints.record(step)
    return None


def _read(config: RunConfig, names: Names) -> Source:
    """Read the run's items. If it was killed before its export, it has no `names`."""
    task = task_of(config)
    try:
        source = task.read(config.replace(outputs=None), names)
    except DataError as error:
        if config.encoding or not isinstance(error.__context__, UnicodeDecodeError):
            raise
        return _read(config.replace(encoding="cp1252"), names)  # as the releases guessed
    classes = source.names.get("classes", ())
    if "classes" not in names and abs(len(classes) - (config.outputs or 0)) == 1 and classes:
        # Each release had its own rule for whether -1 is a class.
        return task.read(config, {"classes": sorted_classes(set(classes) ^ {"-1"})})
    return dataclasses.replace(source, config=source.config.with_defaults(outputs=config.outputs))


def _exported(path: Path, *, has_vocabulary: bool) -> Fitted | None:
    """Return what the export holds, or None if the run was killed before it wrote one, or it is damaged."""
    for folder in (path / "export", path / "export.old"):
        with contextlib.suppress(OSError, KeyError, ValueError):
            names = upgraded_manifest(read_json_object(folder / "ipujax.json"))["names"]
            return Fitted(names, WordPiece.load(folder) if has_vocabulary else None)
    return None


def _fitted(source: Source, exported: Fitted | None) -> Fitted:
    """Return what the run learned. Whatever no export holds is learned again, as the releases did it."""
    task, config, items = task_of(source.config), source.config, source.splits["train"]
    if exported and exported.tokenizer is not None:
        return exported
    fitted = task.fit(source, items)
    if exported:
        return fitted._replace(names=exported.names)
    if isinstance(task, TextTask) and config.pretrained is None:
        texts, size = task.texts_of(source, items), config.need("vocab_size")
        return fitted._replace(tokenizer=padded_wordpiece(texts, size, lowercase=True))
    fitted.names.pop("edge_scales", None)
    if "feature_scale" in fitted.names:  # They divided sparse counts by each node's own sum.
        return Fitted(fitted.names | {"feature_scale": 1, "normalized": source.items.feature_scale() > 1})
    return fitted


def _held_out(source: Source, fitted: Fitted, digest: str) -> tuple[list[list[int]], bool]:
    """Return the test items of each fold, and whether the data gives the rows that the release had."""
    task, config = task_of(source.config), source.config
    if isinstance(task, PackedTask):
        source = dataclasses.replace(source, config=config.replace(packing=False))
    dataset = task.prepare(source, source.splits, fitted)
    partitions = _partitions(dataset, source)
    is_same = _old_digest(dataset, partitions[0]) == digest
    if not is_same and isinstance(task, DocumentTask):
        stripped = _stripped_partitions(task, source, fitted, digest)
        partitions, is_same = stripped or partitions, stripped is not None
    if not is_split_at_random(config, source.splits):
        return [], is_same
    return [splits["test"].tolist() for splits in partitions if "test" in splits], is_same


def _stripped_partitions(
    task: DocumentTask, source: Source, fitted: Fitted, digest: str
) -> list[Splits] | None:
    """Return the partitions of a run whose tokens lacked the indentation, or None if that is not why."""
    documents = task.texts_of(source, source.splits["train"])
    for strip in _STRIPPINGS:
        stripped = list(map(strip, documents))
        parts = dataclasses.replace(source, items=DocumentParts(stripped, np.zeros(len(stripped), bool)))
        old = task.prepare(parts, {"train": np.arange(len(stripped))}, fitted)
        partitions = (
            _partitions(old, source) if is_split_at_random(source.config, source.splits) else [old.splits]
        )
        if _old_digest(old, partitions[0]) == digest:
            new_counts, old_counts = (
                [len([*task.sequences(old.config, fitted.tokenizer, [text])]) for text in texts]
                for texts in (documents, stripped)
            )
            origins = _origins(new_counts, old_counts)
            return [
                {name: np.flatnonzero(np.isin(origins, items)) for name, items in splits.items()}
                for splits in partitions
            ]
    return None


def _partitions(dataset: Dataset, source: Source) -> list[Splits]:
    return partition(dataset.config, dataset.splits, None, source.strata, [])


def _old_digest(dataset: Dataset, splits: Splits) -> str:
    """Return the digest that a release gave this training data. It held all rows of texts as arrays."""
    if isinstance(dataset, SequenceData):
        dataset = dataclasses.replace(dataset, most_held_tokens=np.inf)
    epoch = dataclasses.replace(dataset, splits=splits).epoch(0)
    if isinstance(dataset, PackedData):
        epoch = Batches(epoch.rows.make(epoch.rows.items), epoch.size, epoch.order)
    return epoch.digest()


def _origins(new_counts: Sequence[int], old_counts: Sequence[int]) -> np.ndarray:
    """Return, for each sequence of the documents, the old sequence that lay at the same share of its text."""
    starts = np.cumsum(old_counts) - old_counts
    places = (
        start + (2 * np.arange(new) + 1) * old // (2 * new)
        for start, new, old in zip(starts, new_counts, old_counts)
    )
    return np.concatenate(list(places))


def _uncut(source: Source, fitted: Fitted) -> RunConfig:
    """Return the configuration with rows for whole texts, if it was the release that chose shorter ones."""
    config = source.config
    unshaped = dataclasses.replace(source, config=config.replace(sequence_length=None, pack_texts=None))
    whole: Any = task_of(config).prepare(unshaped, source.splits, fitted)
    sizes, percent = whole.packer.sizes, 95
    if isinstance(whole, Sentences):
        sizes, percent = np.bincount(whole.owners, sizes), 99
    chosen = 8 * np.ceil(np.percentile(sizes[source.splits["train"]], percent) / 8)
    return whole.config if config.sequence_length == chosen < sizes.max() else config


def _are_the_same_files(data: str | None, path: Path, record: dict[str, Any]) -> bool:
    """Return whether the data has the name that the checkpoint gives it, and no file modified since."""
    checkpoint = path / "checkpoints" / str(record["position"]["step"])
    saved = read_json_object(checkpoint / "_CHECKPOINT_METADATA")["commit_timestamp_nsecs"]
    files = [file for file in (Path(data), *Path(data).rglob("*")) if file.is_file()] if data else []
    is_named_alike = Path(data or "").name == Path(record["config"].get("data", "")).name
    return is_named_alike and all(file.stat().st_mtime_ns <= saved for file in files)
