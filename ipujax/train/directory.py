"""The run directory: who may write to it, and its logs.

run.json        marks the directory as a run, and gives the version of this layout and of the logs
config.yaml     the resolved configuration
report.txt      the modeled update; also report.json
metrics.jsonl   a line for each step and each evaluation; also tensorboard/
checkpoints/    the last two
export/         the model as safetensors
result.json     final metrics and the report
fold-N/         in cross-validation, each fold's logs, checkpoints and export
"""

import contextlib
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ipujax.data.files import read_json_object

Log = Callable[[int, dict[str, float]], None]  # a step, and its metrics

FORMAT_VERSION = 1
_MARKER = "run.json"
_OURS = (
    "config.yaml", "report.txt", "report.json", "metrics.jsonl", "tensorboard", "checkpoints", "export",
    "result.json", "fold-[0-9]*",
)  # fmt: skip


def new_directory(name: str) -> Path:
    """The first free one of `runs/NAME-1`, `runs/NAME-2`, ..."""
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"{name}-{n}")).exists())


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
        for entry in _entries(path) if overwrite else ():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        write_json(path / _MARKER, {"version": FORMAT_VERSION})
        yield


def _entries(path: Path) -> list[Path]:
    return [entry for pattern in _OURS for entry in path.glob(pattern)]


def write_text(path: Path, text: str) -> None:
    """All or nothing."""
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def finite(metrics: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, so such a value becomes null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}


@contextlib.contextmanager
def metrics_log(path: Path, start: int) -> Iterator[Log]:
    """What an earlier attempt logged after step `start` is dropped, since those steps are run again."""
    from tensorboardX import SummaryWriter  # slow to import

    file, board = path / "metrics.jsonl", path / "tensorboard"
    if file.exists():
        # Only whole records: what a crash left in a log must not stop the run.
        whole = re.findall(r'(?m)^(\{"step": (\d+),[^{}\n\0]*\}\n)', file.read_text(errors="replace"))
        write_text(file, "".join(line for line, step in whole if int(step) <= start))
    # The suffix keeps a quick restart from reusing the name, which holds only the second and the host.
    suffix = f".{len(list(board.glob('*')))}"
    with (
        file.open("a", buffering=1) as lines,
        SummaryWriter(str(board), purge_step=start + 1, filename_suffix=suffix) as writer,
    ):

        def log(step: int, metrics: dict[str, float]) -> None:
            lines.write(json.dumps({"step": step} | finite(metrics)) + "\n")
            for name, value in metrics.items():
                if math.isfinite(value):
                    writer.add_scalar(name, value, step)

        yield log
