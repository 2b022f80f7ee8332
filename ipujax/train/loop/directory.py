"""The run directory: who may write to it, and the order of writes that keeps it truthful.

run.json         marks the directory as a run, and gives the version of this layout and of the logs
config.yaml      the resolved configuration
report.txt       the modeled update; also report.json
metrics.jsonl    a line for each step and each evaluation; also tensorboard/
checkpoints/     the last two
export/          the model as safetensors
result.json      final metrics and the report
unfinished.yaml  the configuration of checkpoints that are newer than all of the above
migration.json   what a run that an earlier release began has learned from its data and held out
fold-N/          in cross-validation, each fold's logs, checkpoints and export

Wherever a kill falls, the configuration, reports, result and exports that are there describe one model.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

import ipujax
from ipujax.data.tables.records import read_json_object
from ipujax.train.config import UNFINISHED, RunConfig
from ipujax.train.loop import migration
from ipujax.train.loop.exports import CURRENT, RETIRED
from ipujax.train.loop.storage import remove, write_json
from ipujax.writing import write_text

FORMAT_VERSION = 1
_MARKER = "run.json"
_REPORTS = "report.txt", "report.json"
# In the order of their removal: each goes before what it was made from.
_OURS = (
    "result.json", CURRENT, RETIRED, "checkpoints", "fold-[0-9]*", "metrics.jsonl", "tensorboard", *_REPORTS,
    migration.FILE, UNFINISHED, "config.yaml",
)  # fmt: skip


@dataclasses.dataclass
class RunFiles:
    """The files that say how a run's models were trained."""

    path: Path
    folds: Sequence[Path]  # the directory of each model
    config: RunConfig
    report: "ipujax.Report"

    def describe(self) -> None:
        """Write the configuration and the report, and drop a result that they no longer describe."""
        for name in ("result.json", *_REPORTS):
            remove(self.path / name)
        write_text(self.path / "config.yaml", self.config.to_yaml())
        write_text(self.path / "report.txt", f"{self.report}\n")
        write_json(self.path / "report.json", self.report.to_dict())
        remove(self.path / UNFINISHED)

    def announce(self) -> None:
        """Record the settings of a coming checkpoint. `config.yaml` stays, since it describes the export."""
        if self._is_described():
            remove(self.path / UNFINISHED)
        else:
            write_text(self.path / UNFINISHED, self.config.to_yaml())

    def publish(self, draft: Path) -> None:
        """Make a draft the export of its fold. Exports of other settings step back before those change."""
        fold = draft.parent
        remove(self.path / "result.json")
        for stale in [fold] if self._is_described() else self.folds:
            if (stale / CURRENT).exists():
                remove(stale / RETIRED)
                (stale / CURRENT).rename(stale / RETIRED)
        self.describe()
        draft.rename(fold / CURRENT)
        remove(fold / RETIRED)

    def _is_described(self) -> bool:
        file = self.path / "config.yaml"
        return file.is_file() and file.read_text("utf-8", errors="replace") == self.config.to_yaml()


def new_directory(name: str) -> Path:
    """Make the first free one of `runs/NAME-1`, `runs/NAME-2`, ... Only one of two rivals can."""
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        path = Path("runs", f"{name}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path


def check_directory(path: Path, *, resume: bool, overwrite: bool) -> None:
    """Refuse to lose anything unasked. Nothing is written."""
    if resume and overwrite:
        raise ValueError("give resume or overwrite, not both")
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file, and a run needs a directory")
    if not (path / _MARKER).is_file():
        if resume:
            raise ValueError(f"{path} holds no run to resume")
        if taken := _entries(path):
            raise ValueError(
                f"{path} is not a run, and a run would overwrite its {taken[0].name}. Choose another."
            )
    elif not (resume or overwrite):
        raise ValueError(f"{path} already holds a run. Add --resume or --overwrite, or choose another --out.")
    elif (version := read_json_object(path / _MARKER).get("version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this ipujax reads format {FORMAT_VERSION}")


def refuse_overwriting_inputs(path: Path, config: RunConfig) -> None:
    """Refuse to replace a run whose files the new one reads. The configuration's paths are resolved."""
    for key in ("pretrained", "data"):
        source = getattr(config, key)
        if source and any(Path(source).is_relative_to(entry) for entry in _entries(path.resolve())):
            raise ValueError(
                f"{key} is {source}, which overwriting {path} would delete. Choose another --out, or copy it "
                "elsewhere first."
            )


@contextlib.contextmanager
def owning(path: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Hold the directory against other runs. The system frees the lock if this process is killed."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {path}") from None
    with lock:
        check_directory(path, resume=resume, overwrite=overwrite)  # again: one may have begun meanwhile
        if overwrite:
            for entry in _entries(path):
                remove(entry)
        if not resume:
            write_json(path / _MARKER, {"version": FORMAT_VERSION})
        yield


def _entries(path: Path) -> list[Path]:
    return [entry for pattern in _OURS for entry in path.glob(pattern)]
