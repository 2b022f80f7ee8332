"""The training loop: one model, from its first step or its last checkpoint to its export."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ipujax.train.inference.forward import over_rows
from ipujax.train.loop.checkpoints import Checkpoints, Position
from ipujax.train.loop.devices import Devices
from ipujax.train.loop.directory import RunFiles
from ipujax.train.loop.exports import draft_export
from ipujax.train.loop.logs import MetricsLog
from ipujax.train.loop.optimizers import learning_rate
from ipujax.train.loop.resuming import Start, exported_position, is_finished
from ipujax.train.tasks.datasets import Dataset, Splits, one_ahead
from ipujax.train.tasks.objectives import Task
from ipujax.train.workloads import with_config, workload


class _Log(NamedTuple):
    write: Callable[[int, dict[str, float]], None]  # a step, and its metrics
    flush: Callable[[], None]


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
        self.report = with_config(self.step.report(*self._shapes), self.config)
        if not self.report.fits:
            self.step.eval_shape(*self._shapes)  # raises OutOfTileMemory, before any weight is allocated
        self._infer = over_rows(self.task.infer, self.config)
        self._init_params, self._init_opt_state = jax.jit(self.task.init), jax.jit(self.step.init)
        self._keys = jax.jit(_keys, out_shardings=self.devices.everywhere)
        self._rate = jax.jit(learning_rate(self.config, self.steps))

    @property
    def state_shapes(self) -> tuple[Any, Any]:
        """Of the parameters and the optimizer's state."""
        return self.devices.replicated_shapes(self._shapes[:2])

    def data_digest(self, splits: Splits) -> str:
        return self.dataset.epoch(splits["train"], 0).digest()

    def fit(
        self, path: Path, splits: Splits, start: Start, files: RunFiles | None, must_stop: Callable[[], bool]
    ) -> dict[str, Any]:
        """Train in `path`, and return the final metrics. Without `files`, only checkpoints are written."""
        config = self.config
        checkpoints = Checkpoints(path / "checkpoints")
        at, loss = start.position, start.loss
        params, opt_state = self._first_state(checkpoints, at)
        record = {
            "config": config.to_dict(),
            "data": self.data_digest(splits),
            "history": start.history_under(config),
        }
        seconds: list[float] = []
        if files:
            checkpoints.set_aside_after(at.step)
        with (
            self._logging(path, at.step) if files else _no_log() as log,
            contextlib.closing(one_ahead(self._batches(splits["train"], at))) as batches,
        ):
            for at, batch in batches:
                began = time.perf_counter()
                params, opt_state, loss = self._update(params, opt_state, batch, at.step)
                seconds.append(time.perf_counter() - began)
                log.write(at.step, {"loss": loss, "learning_rate": float(self._rate(at.step - 1))})
                if not math.isfinite(loss):
                    kept = checkpoints.last_good()
                    raise FloatingPointError(f"the loss is {loss} at step {at.step}. {kept}")

                last = is_finished(config, at)
                if config.eval_every and at.step % config.eval_every == 0 and not last:
                    watched = {"val": splits["val"]} if "val" in splits else splits
                    log.write(at.step, self._evaluate(params, watched))
                stopping = must_stop()
                if stopping or last or at.step % config.checkpoint_every == 0:
                    log.flush()  # first, so that a checkpoint never has steps that the logs lack
                    if files:
                        files.announce()
                    checkpoints.save(
                        at.step, params, opt_state, record | {"position": at._asdict(), "loss": loss}
                    )
                    stopping = must_stop()  # a signal may have come during the save
                if stopping:
                    # After a damaged checkpoint, the export may still be ahead.
                    if files and at.step >= exported_position(path).step:
                        self._export(files, path, params, at)
                    raise KeyboardInterrupt(f"Interrupted, and saved at step {at.step}.")
            if files:
                self._export(files, path, params, at)
            if scores := self._evaluate(params, splits):
                log.write(at.step, scores)
        # The median leaves out the first step's compilation.
        measured = config.need("batch_size") / statistics.median(seconds) if seconds else None
        speed = {"measured_steps": len(seconds), "measured_samples_per_second": measured}
        return {"steps": at.step, "train_loss": loss, **scores, **speed}

    @contextlib.contextmanager
    def _logging(self, path: Path, start: int) -> Iterator[_Log]:
        """To the run's files and the progress bar."""
        modeled = f"modeled {self.report.samples_per_second:,.0f} samples/s"
        look: dict[str, Any] = dict(desc=path.name, unit="step", mininterval=0.5, disable=not self.progress)
        with MetricsLog(path, start) as stored, tqdm(initial=start, total=self.steps, **look) as bar:

            def write(step: int, metrics: dict[str, float]) -> None:
                stored.write(step, metrics)
                if "loss" in metrics:
                    bar.total = max(self.steps, step)
                    bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {modeled}", refresh=False)
                    bar.update()

            yield _Log(write, stored.flush)
            bar.total = bar.n

    def _first_state(self, checkpoints: Checkpoints, at: Position) -> tuple[Any, Any]:
        if at.step:
            return checkpoints.arrays(at.step, *self.state_shapes)
        params = self.initial_params
        return self.devices.replicate((params, self._init_opt_state(params)))

    @functools.cached_property
    def initial_params(self) -> Any:
        params = self._init_params(jax.random.key(self.config.seed))
        return params if self.config.pretrained is None else self.dataset.with_pretrained(params)

    def _batches(self, items: np.ndarray, at: Position) -> Iterator[tuple[Position, Any]]:
        """This process's share of each remaining batch, with the position after it."""
        while not is_finished(self.config, at):
            epoch = self.dataset.epoch(items, at.epoch)
            for index in range(at.batch, len(epoch)):
                epochs, batch = divmod(index + 1, len(epoch))
                at = Position(at.step + 1, at.epoch + epochs, batch)
                yield at, epoch.share(index, jax.process_index(), jax.process_count())
                if is_finished(self.config, at):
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

    def _export(self, files: RunFiles, path: Path, params: Any, at: Position) -> None:
        files.publish(draft_export(path, self.task, self.dataset, self.devices.local(params), at))


def _no_log() -> contextlib.AbstractContextManager[_Log]:
    return contextlib.nullcontext(_Log(write=lambda step, metrics: None, flush=lambda: None))


def _keys(seed: int, step: int) -> tuple[jax.Array, jax.Array]:
    dropout, rounding = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
    return dropout, rounding
