"""The training loop: one model, from its first step or its last checkpoint to its export."""

import contextlib
import dataclasses
import functools
import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ipujax.models import load_bert_params
from ipujax.train.checkpoints import Checkpoints
from ipujax.train.config import RunConfig
from ipujax.train.datasets import Dataset, Splits
from ipujax.train.devices import Devices
from ipujax.train.directory import Log, metrics_log
from ipujax.train.inference import export, over_rows
from ipujax.train.optimizers import learning_rate
from ipujax.train.tasks import Task
from ipujax.train.workloads import workload

# What a resumed run must keep, since it decides the shape of the state or the order of the data.
_FIXED = (
    "model", "task", "layers", "hidden", "heads", "vocab_size", "outputs", "sequence_length", "packing",
    "mask_rate", "holdout", "folds", "pack_graphs", "pack_nodes", "pack_edges", "optimizer", "batch_size",
    "seed", "precision",
)  # fmt: skip


class Position(NamedTuple):
    """What has been done: updates, whole epochs, and batches of the next epoch."""

    step: int = 0
    epoch: int = 0
    batch: int = 0


@dataclasses.dataclass(eq=False)
class Trainer:
    """Holds the compiled programs, which the folds of a cross-validation share."""

    dataset: Dataset
    devices: Devices
    steps: int  #: in the learning-rate schedule; the run's own, give or take the packing of later epochs
    progress: bool

    def __post_init__(self) -> None:
        self.config, self.task = self.dataset.config, Task(self.dataset.config)
        work = workload(self.config, self.steps)
        self.step = work.step(mesh=self.devices.mesh)
        self._shapes = work.arguments(self.step)
        self.report = self.step.report(*self._shapes)
        if not self.report.fits:
            self.step.eval_shape(*self._shapes)  # raises OutOfTileMemory, before any weight is allocated
        self._infer = over_rows(self.task.infer, self.config)
        self._init_params, self._init_opt_state = jax.jit(self.task.init), jax.jit(self.step.init)
        self._keys = jax.jit(_keys, out_shardings=self.devices.everywhere)
        self._rate = jax.jit(learning_rate(self.config, self.steps))

    def check_resumable(self, path: Path, splits: Splits) -> None:
        """Refuse a checkpoint of another model or other data, before anything is written."""
        if (
            not (path / "checkpoints").is_dir()
            or (stored := Checkpoints(path / "checkpoints")).latest is None
        ):
            return
        record = stored.record()
        before, now = RunConfig.from_dict(record["config"]), self.config
        changed = [key for key in _FIXED if getattr(before, key) != getattr(now, key)]
        if (before.loss_scale == "auto") != (now.loss_scale == "auto"):
            changed.append("loss_scale")
        if changed:
            was = ", ".join(
                f"{key} was {getattr(before, key)} and is now {getattr(now, key)}" for key in changed
            )
            raise ValueError(f"cannot resume {path}: {was}")
        if record["data"] != self.dataset.epoch(splits["train"], 0).digest():
            raise ValueError(
                f"cannot resume {path}: the training data differs from {before.data or 'its own'}"
            )

    def fit(self, path: Path, splits: Splits) -> dict[str, Any]:
        """Train in `path`, and return the final metrics."""
        config, checkpoints = self.config, Checkpoints(path / "checkpoints")
        params, opt_state, at, loss = self._start(checkpoints)
        record: dict[str, Any] = {
            "config": config.to_dict(),
            "data": self.dataset.epoch(splits["train"], 0).digest(),
        }
        seconds: list[float] = []
        with self._logging(path, at.step) as log, _deferring_signals() as interrupted:
            for at, batch in self._batches(splits["train"], at):  # noqa: B020 (it advances)
                began = time.perf_counter()
                params, opt_state, loss = self._update(params, opt_state, batch, at.step)
                seconds.append(time.perf_counter() - began)
                log(at.step, {"loss": loss, "learning_rate": float(self._rate(at.step - 1))})
                if not math.isfinite(loss):
                    kept = checkpoints.last_good()
                    raise FloatingPointError(f"the loss is {loss} at step {at.step}. {kept}")

                last = self._finished(at)
                stopping = self.devices.any(interrupted.is_set()) and not last
                if config.eval_every and at.step % config.eval_every == 0 and not last:
                    watched = {"val": splits["val"]} if "val" in splits else splits
                    log(at.step, self._evaluate(params, watched))
                if stopping or last or at.step % config.checkpoint_every == 0:
                    record |= {"position": at._asdict(), "loss": loss}
                    checkpoints.save(at.step, params, opt_state, record)
                if stopping:
                    self._export(path, params)
                    raise KeyboardInterrupt(f"Interrupted, and saved at step {at.step}.")
            self._export(path, params)
            if scores := self._evaluate(params, splits):
                log(at.step, scores)
        # The median leaves out the first step's compilation.
        measured = config.need("batch_size") / statistics.median(seconds) if seconds else None
        speed = {"measured_steps": len(seconds), "measured_samples_per_second": measured}
        return {"steps": at.step, "train_loss": loss, **scores, **speed}

    @contextlib.contextmanager
    def _logging(self, path: Path, start: int) -> Iterator[Log]:
        """To the run's files and the progress bar. Only the first process logs."""
        if not self.devices.is_first:
            yield lambda step, metrics: None
            return
        modeled = f"modeled {self.report.samples_per_second:,.0f} samples/s"
        look: dict[str, Any] = dict(desc=path.name, unit="step", mininterval=0.5, disable=not self.progress)
        with metrics_log(path, start) as write, tqdm(initial=start, total=self.steps, **look) as bar:

            def log(step: int, metrics: dict[str, float]) -> None:
                write(step, metrics)
                if "loss" in metrics:
                    bar.total = max(self.steps, step)
                    bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {modeled}", refresh=False)
                    bar.update()

            yield log
            bar.total = bar.n

    def _start(self, checkpoints: Checkpoints) -> tuple[Any, Any, Position, float]:
        if checkpoints.latest is not None:
            params, opt_state = self.devices.replicated_shapes(self._shapes[:2])
            record = checkpoints.record()
            at = Position(**record["position"])
            return checkpoints.params(params), checkpoints.opt_state(opt_state), at, record["loss"]
        params = self.initial_params
        return *self.devices.replicate((params, self._init_opt_state(params))), Position(), math.nan

    @functools.cached_property
    def initial_params(self) -> Any:
        params = self._init_params(jax.random.key(self.config.seed))
        return params if self.config.pretrained is None else load_bert_params(self.config.pretrained, params)

    def _finished(self, at: Position) -> bool:
        return at.step >= self.config.steps if self.config.steps else at.epoch >= self.config.need("epochs")

    def _batches(self, items: np.ndarray, at: Position) -> Iterator[tuple[Position, Any]]:
        """This process's share of each remaining batch, with the position after it."""
        while not self._finished(at):
            epoch = self.dataset.epoch(items, at.epoch)
            for index in range(at.batch, len(epoch)):
                epochs, batch = divmod(index + 1, len(epoch))
                at = Position(at.step + 1, at.epoch + epochs, batch)
                yield at, epoch.share(index, jax.process_index(), jax.process_count())
                if self._finished(at):
                    return

    def _update(self, params: Any, opt_state: Any, batch: Any, step: int) -> tuple[Any, Any, float]:
        key, rounding_key = self._keys(self.config.seed, step)
        rounding = {"rounding_key": rounding_key} if self.config.precision == "float16-sr" else {}
        params, opt_state, loss = jax.block_until_ready(
            self.step(params, opt_state, self.devices.feed(batch), key, **rounding)
        )
        return params, opt_state, float(loss)

    def _evaluate(self, params: Any, splits: Splits) -> dict[str, float]:
        scores = {}
        for split, items in splits.items():
            if split != "train":
                rows = self.dataset.fixed_rows(items)
                metrics = self.dataset.metrics(items, rows, self._infer(self.devices.local(params), rows))
                scores |= {f"{split}_{name}": value for name, value in metrics.items()}
        return scores

    def _export(self, path: Path, params: Any) -> None:
        if self.devices.is_first:
            export(path / "export", self.task, self.dataset, self.devices.local(params))


def _keys(seed: int, step: int) -> tuple[jax.Array, jax.Array]:
    dropout, rounding = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
    return dropout, rounding


@contextlib.contextmanager
def _deferring_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so the step can finish and be saved. A second acts at once."""
    received, times = threading.Event(), list[float]()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def handle(*_: Any) -> None:
        times.append(time.monotonic())
        received.set()
        if times[-1] - times[0] > 1:  # launchers such as `timeout` deliver one signal twice
            raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
