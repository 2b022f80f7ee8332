"""The training loop: one model, from its first step or its last checkpoint to its export."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from tqdm import tqdm

import ipujax
from ipujax.train.config import RunConfig
from ipujax.train.freezing import Freezing, overlaid
from ipujax.train.inference.forward import inference
from ipujax.train.loop.carried import for_new_epoch
from ipujax.train.loop.checkpoints import Position, arrays_digest
from ipujax.train.loop.devices import ReplicaDevices
from ipujax.train.loop.directory import RunFiles
from ipujax.train.loop.exports import draft_export
from ipujax.train.loop.logs import MetricsLog
from ipujax.train.loop.monitor import Monitor, StepCall
from ipujax.train.loop.optimizers import learning_rate
from ipujax.train.loop.resuming import Fold, Start, exported_position
from ipujax.train.loop.stopping import Best
from ipujax.train.objective import Objective
from ipujax.train.tasks.classes import ClassScores
from ipujax.train.tasks.datasets import Dataset, one_ahead
from ipujax.train.workloads import with_config, workload


class _Log(NamedTuple):
    write: Callable[[int, dict[str, float]], None]  # a step, and its metrics
    flush: Callable[[], None]


class Fitted(NamedTuple):
    """What training one model came to."""

    metrics: dict[str, Any]
    classes: dict[str, ClassScores]  #: by split
    notes: list[str]


@dataclasses.dataclass(eq=False)
class Trainer:
    """The compiled programs of a run, which the folds of a cross-validation share."""

    config: RunConfig
    devices: ReplicaDevices
    steps: int  #: in the learning-rate schedule; the run's own, give or take the packing of later epochs
    progress: bool

    def __post_init__(self) -> None:
        objective = Objective(self.config)
        work = workload(self.config, self.steps)
        self.step = work.step(mesh=self.devices.mesh)
        self._shapes = work.arguments(self.step)
        self.report = with_config(self.step.report(*self._shapes), self.config)
        if not self.report.fits:
            self.step.eval_shape(*self._shapes)  # raises OutOfTileMemory, before any weight is allocated
        self._freezing = Freezing(self.config, work.params)
        self._weighting = objective.weighting
        self._infer = inference(objective)
        self._init_params, self._init_opt_state = jax.jit(objective.init), jax.jit(self.step.init)
        self._keys = jax.jit(_keys, out_shardings=self.devices.everywhere)
        self._rate = jax.jit(learning_rate(self.config, self.steps))
        self.initial_params = functools.lru_cache(1)(self._initial_params)

    @property
    def state_shapes(self) -> tuple[Any, Any]:
        """The shapes of a checkpoint's arrays."""
        params, opt_state = self.devices.replicated_shapes(self._shapes[:2])
        return self._stored(params, opt_state, self._freezing.stored(params))

    def base_digest(self, dataset: Dataset) -> str | None:
        """Return a hash of the pretrained weights that checkpoints leave out, if there are any."""
        if not self._freezing.has_base:
            return None
        return arrays_digest(self._freezing.base(self.initial_params(dataset)))

    def fit(self, fold: Fold, start: Start, files: RunFiles | None, must_stop: Callable[[], bool]) -> Fitted:
        """Train a model and score it. Without `files`, only checkpoints are written."""
        monitor = Monitor(self.step, self.config, start.skipped_updates)
        try:
            return self._fit(fold, start, files, must_stop, monitor)
        except FloatingPointError as error:
            raise FloatingPointError(f"{error}{monitor.divergence()}") from None

    def first_step_numerics(self, dataset: Dataset) -> "ipujax.Numerics":
        """Watch the first step that `fit` would take."""
        at, batch = next(self._batches(dataset, Position()))
        return self._call(*self._initial_state(dataset), batch, at.step).to(self.step.numerics)

    def _fit(
        self,
        fold: Fold,
        start: Start,
        files: RunFiles | None,
        must_stop: Callable[[], bool],
        monitor: Monitor,
    ) -> Fitted:
        config, path, dataset, checkpoints = self.config, fold.path, fold.dataset, fold.checkpoints
        at, loss, best = start.position, start.loss, start.best
        params, opt_state, best_params = self._first_state(fold, at)
        record: dict[str, Any] = {
            "config": config.to_dict(),
            "data": fold.data_digest,
            "base": fold.base_digest,
            "history": start.history_under(config),
        }
        seconds: list[float] = []
        stopping = False
        if files:
            checkpoints.set_aside_after(at.step)
        with (
            self._logging(path, at.step) if files else _no_log() as log,
            contextlib.closing(one_ahead(self._batches(dataset, at))) as batches,
        ):
            for after, batch in () if best.stops(config) else batches:
                if at.batch == 0:
                    opt_state = for_new_epoch(opt_state)
                at = after
                began = time.perf_counter()
                call = self._call(params, opt_state, batch, at.step)
                params, opt_state, loss = self._update(call)
                seconds.append(time.perf_counter() - began)
                scaling = monitor.follow(call, opt_state)
                del call  # it holds the old state
                log.write(at.step, {"loss": loss, "learning_rate": float(self._rate(at.step - 1)), **scaling})
                if not math.isfinite(loss):
                    kept = checkpoints.last_good()
                    raise FloatingPointError(f"the loss is {loss} at step {at.step}. {kept}")

                if self._evaluates_at(at):
                    watched = ["val"] if "val" in dataset.splits else dataset.splits
                    scores, _ = self._evaluate(params, dataset, watched)
                    log.write(at.step, scores)
                    if config.patience and self.devices.any(scores["val_loss"] < best.loss):
                        best, best_params = Best(at.step, scores["val_loss"]), self._freezing.stored(params)
                    elif config.patience:
                        best = best._replace(waited=best.waited + 1)
                last = at.has_finished(config) or best.stops(config)
                if last or len(seconds) == 1 or at.step % config.checkpoint_every == 0:
                    monitor.look_for_saturation()
                stopping = must_stop()
                if stopping or last or at.step % config.checkpoint_every == 0:
                    log.flush()  # first, so that a checkpoint never has steps that the logs lack
                    if files:
                        files.announce()
                    record.update(position=at._asdict(), loss=loss, skipped_updates=monitor.skipped_updates)
                    if config.patience:
                        record["best"] = best._asdict()
                    checkpoints.save(at.step, *self._stored(params, opt_state, best_params), record)
                    stopping = must_stop()  # a signal may have come during the save
                if stopping or last:
                    break
            if best.step:
                params = overlaid(params, best_params)
            # After a damaged checkpoint, the export may still be ahead of an interrupted run.
            if files and (not stopping or at.step >= exported_position(path).step):
                files.publish(draft_export(path, dataset, self.devices.local(params), at))
            if stopping:
                raise KeyboardInterrupt(f"Interrupted, and saved at step {at.step}.")
            scores, by_class = self._evaluate(params, dataset, dataset.splits)
            if config.patience:  # the log has this model's validation scores at its own step
                scores["best_step"] = best.step or at.step
                log.write(at.step, {name: x for name, x in scores.items() if not name.startswith("val_")})
            elif scores:
                log.write(at.step, scores)
        # The median leaves out the first step's compilation.
        measured = config.need("batch_size") / statistics.median(seconds) if seconds else None
        speed = {"measured_steps": len(seconds), "measured_samples_per_second": measured}
        metrics = {"steps": at.step, "train_loss": loss, **scores, **speed}
        metrics["skipped_updates"] = monitor.skipped_updates
        return Fitted(metrics, by_class, monitor.notes(at.step) + best.notes(config, at.step))

    def _evaluates_at(self, at: Position) -> bool:
        """Return whether a step is followed by an evaluation, other than the final one of the export."""
        config = self.config
        if at.has_finished(config):
            return config.patience is not None
        if config.eval_every:
            return at.step % config.eval_every == 0
        return config.patience is not None and at.batch == 0

    @contextlib.contextmanager
    def _logging(self, path: Path, start: int) -> Iterator[_Log]:
        """Give a log that writes to the run's files and to the progress bar."""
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

    def _stored(self, params: Any, opt_state: Any, best_params: Any) -> tuple[Any, Any]:
        """Return the two trees of arrays that a checkpoint holds."""
        others = {"optimizer": opt_state, "best": best_params} if self.config.patience else opt_state
        return self._freezing.stored(params), others

    def _first_state(self, fold: Fold, at: Position) -> tuple[Any, Any, Any]:
        """Return the parameters, the optimizer's state and, with `patience`, what to store of the best."""
        if not at.step:
            params, opt_state = self._initial_state(fold.dataset)
            return params, opt_state, self._freezing.stored(params) if self.config.patience else None
        params, others = fold.checkpoints.arrays(at.step, *self.state_shapes)
        if self._freezing.has_base:
            params = overlaid(self.devices.replicate(self.initial_params(fold.dataset)), params)
        return (
            (params, others["optimizer"], others["best"]) if self.config.patience else (params, others, None)
        )

    def _initial_state(self, dataset: Dataset) -> tuple[Any, Any]:
        params = self.initial_params(dataset)
        return self.devices.replicate((params, self._init_opt_state(params)))

    def _initial_params(self, dataset: Dataset) -> Any:
        """Return the weights before the first step. A pretrained head depends on the data set's scales."""
        params = self._init_params(jax.random.key(self.config.seed))
        return dataset.with_weights(self.config.pretrained, params) if self.config.pretrained else params

    def _batches(self, dataset: Dataset, at: Position) -> Iterator[tuple[Position, Any]]:
        """Yield this process's share of each remaining batch, with the position after it."""
        weighted = self._weighting(dataset)
        while not at.has_finished(self.config):
            epoch = dataset.epoch(at.epoch)
            # A corrected reader may have made a stored run's epoch shorter than its position in it.
            for index in range(min(at.batch, len(epoch) - 1), len(epoch)):
                epochs, batch = divmod(index + 1, len(epoch))
                at = Position(at.step + 1, at.epoch + epochs, batch)
                yield at, weighted(epoch.share(index, jax.process_index(), jax.process_count()))
                if at.has_finished(self.config):
                    return

    def _call(self, params: Any, opt_state: Any, batch: Any, step: int) -> StepCall:
        key, rounding_key = self._keys(self.config.seed, step)
        is_stochastic = self.config.precision == "float16-sr"
        return StepCall(
            step, params, opt_state, self.devices.feed(batch), key, rounding_key if is_stochastic else None
        )

    def _update(self, call: StepCall) -> tuple[Any, Any, float]:
        params, opt_state, loss = jax.block_until_ready(call.to(self.step))
        return params, opt_state, float(loss)

    def _evaluate(
        self, params: Any, dataset: Dataset, splits: Iterable[str]
    ) -> tuple[dict[str, float], dict[str, ClassScores]]:
        """Return the metrics of the splits that are not trained on, and the scores of their classes."""
        scores, by_class = {}, {}
        for split in splits:
            if split != "train":
                items = dataset.splits[split]
                rows = dataset.fixed_rows(items)
                outputs = self._infer(self.devices.local(params), rows)
                metrics = dataset.metrics(items, rows, outputs)
                scores |= {f"{split}_{name}": value for name, value in metrics.items()}
                if classes := dataset.class_scores(items, rows, outputs):
                    by_class[split] = classes
        return scores, by_class


def _no_log() -> contextlib.AbstractContextManager[_Log]:
    return contextlib.nullcontext(_Log(write=lambda step, metrics: None, flush=lambda: None))


def _keys(seed: int, step: int) -> tuple[jax.Array, jax.Array]:
    dropout, rounding = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
    return dropout, rounding
