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
from ipujax.train.reproducible import reproducible
from ipujax.train.tasks.classes import ClassScores
from ipujax.train.tasks.datasets import Dataset, one_ahead
from ipujax.train.workloads import with_config, workload


class _Log(NamedTuple):
    write: Callable[[int, dict[str, float]], None]  # a step, and its metrics
    flush: Callable[[], None]


@dataclasses.dataclass(eq=False)
class _Model:
    """One model as it is being trained."""

    params: Any
    opt_state: Any
    best_params: Any  #: with `patience`, those that a checkpoint would hold of the best model
    best: Best
    at: Position
    loss: float
    history: list[str]
    seconds: list[float] = dataclasses.field(default_factory=list)  #: of each step that this process took


class Outcome(NamedTuple):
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
        self._reproducible_step = reproducible(self.step)
        self._shapes = work.arguments(self.step)
        self.report = with_config(self.step.report(*self._shapes), self.config)
        if not self.report.fits:
            self.step.eval_shape(*self._shapes)  # raises OutOfTileMemory, before any weight is allocated
        self._freezing = Freezing(self.config, work.params)
        self._weighting = objective.weighting
        self._infer = inference(objective)
        self._draw_params = jax.jit(lambda key: self._freezing.drawn(objective.init(key)))
        self._init_opt_state = jax.jit(self.step.init)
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

    def fit(self, fold: Fold, start: Start, files: RunFiles | None, must_stop: Callable[[], bool]) -> Outcome:
        """Train a model and score it. Without `files`, only checkpoints are written."""
        config, model = self.config, self._model_at(fold, start)
        monitor = Monitor(self.step, config, start.skipped_updates)
        if files:
            fold.checkpoints.set_aside_after(model.at.step)
        with self._logging(fold.path, model.at.step) if files else _no_log() as log:
            try:
                is_interrupted = self._train(model, fold, files, log, monitor, must_stop)
            except FloatingPointError as error:
                raise FloatingPointError(f"{error}{monitor.divergence()}") from None
            at, best = model.at, model.best
            params = overlaid(model.params, model.best_params) if best.step else model.params
            # After a damaged checkpoint, the export may still be ahead of an interrupted run.
            if files and (not is_interrupted or at.step >= exported_position(fold.path).step):
                files.publish(draft_export(fold.path, fold.dataset, self.devices.local(params), at))
            if is_interrupted:
                raise KeyboardInterrupt(f"Interrupted, and saved at step {at.step}.")
            scores, by_class = self._evaluate(params, fold.dataset, fold.dataset.splits)
            if config.patience:  # the log has this model's validation scores at its own step
                scores["best_step"] = best.step or at.step
                log.write(at.step, {name: x for name, x in scores.items() if not name.startswith("val_")})
            elif scores:
                log.write(at.step, scores)
        # The median leaves out the first step's compilation.
        measured = config.need("batch_size") / statistics.median(model.seconds) if model.seconds else None
        metrics = {
            "steps": at.step,
            "train_loss": model.loss,
            **scores,
            "measured_steps": len(model.seconds),
            "measured_samples_per_second": measured,
            "skipped_updates": monitor.skipped_updates,
        }
        return Outcome(metrics, by_class, monitor.notes(at.step) + best.notes(config, at.step))

    def first_step_numerics(self, dataset: Dataset) -> "ipujax.Numerics":
        """Watch the first step that `fit` would take."""
        at, batch = next(self._batches(dataset, Position()))
        return self._call(*self._initial_state(dataset), batch, at.step).to(self.step.numerics)

    def _train(
        self,
        model: _Model,
        fold: Fold,
        files: RunFiles | None,
        log: _Log,
        monitor: Monitor,
        must_stop: Callable[[], bool],
    ) -> bool:
        """Take the remaining steps and save the last. Return whether a signal ended them."""
        config = self.config
        if model.best.stops(config):
            return False
        with contextlib.closing(one_ahead(self._batches(fold.dataset, model.at))) as batches:
            for at, batch in batches:
                log.write(at.step, self._take_step(model, at, batch, monitor))
                if not math.isfinite(model.loss):
                    kept = fold.checkpoints.last_good()
                    raise FloatingPointError(f"the loss is {model.loss} at step {at.step}. {kept}")
                if self._evaluates_at(at):
                    log.write(at.step, self._validate(model, fold.dataset))
                is_last = at.has_finished(config) or model.best.stops(config)
                is_saved = is_last or at.step % config.checkpoint_every == 0
                if is_saved or len(model.seconds) == 1:
                    with self.devices.collectively():
                        monitor.look_for_saturation()
                if must_stop() or is_saved:
                    log.flush()  # first, so that a checkpoint never has steps that the logs lack
                    if files:
                        files.announce()
                    self._save(model, fold, monitor)
                    if must_stop():  # a signal may also have come during the save
                        return True
                if is_last:
                    break
        return False

    def _take_step(self, model: _Model, after: Position, batch: Any, monitor: Monitor) -> dict[str, float]:
        """Update the model, and return what to log."""
        if model.at.batch == 0:
            model.opt_state = for_new_epoch(model.opt_state)
        began = time.perf_counter()
        call = self._call(model.params, model.opt_state, batch, after.step)
        model.params, model.opt_state, model.loss = self._update(call)
        model.seconds.append(time.perf_counter() - began)
        model.at = after
        scaling = monitor.follow(call, model.opt_state)
        return {"loss": model.loss, "learning_rate": float(self._rate(after.step - 1)), **scaling}

    def _validate(self, model: _Model, dataset: Dataset) -> dict[str, float]:
        """Score the model part-way through its run. With `patience`, keep it if it is the best so far."""
        splits = ["val"] if "val" in dataset.splits else dataset.splits
        scores, _ = self._evaluate(model.params, dataset, splits)
        if not self.config.patience:
            return scores
        if self.devices.any(scores["val_loss"] < model.best.loss):
            model.best = Best(model.at.step, scores["val_loss"])
            model.best_params = self._freezing.stored(model.params)
        else:
            model.best = model.best._replace(waited=model.best.waited + 1)
        return scores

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

    def _save(self, model: _Model, fold: Fold, monitor: Monitor) -> None:
        record = {
            "config": self.config.to_dict(),
            "data": fold.data_digest,
            "base": fold.base_digest,
            "history": model.history,
            "position": model.at._asdict(),
            "loss": model.loss,
            "skipped_updates": monitor.skipped_updates,
            "best": model.best._asdict() if self.config.patience else {},
        }
        arrays = self._stored(model.params, model.opt_state, model.best_params)
        fold.checkpoints.save(model.at.step, *arrays, record)

    def _model_at(self, fold: Fold, start: Start) -> _Model:
        """Restore a model from its checkpoint, or make it afresh."""
        best_params = None
        if start.position.step:
            params, opt_state = fold.checkpoints.arrays(start.position.step, *self.state_shapes)
            if self.config.patience:
                opt_state, best_params = opt_state["optimizer"], opt_state["best"]
            if self._freezing.has_base:
                params = overlaid(self.devices.replicate(self.initial_params(fold.dataset)), params)
        else:
            params, opt_state = self._initial_state(fold.dataset)
            if self.config.patience:
                best_params = self._freezing.stored(params)
        history = start.history_under(self.config)
        return _Model(params, opt_state, best_params, start.best, start.position, start.loss, history)

    def _initial_state(self, dataset: Dataset) -> tuple[Any, Any]:
        params = self.initial_params(dataset)
        return self.devices.replicate((params, self._init_opt_state(params)))

    def _initial_params(self, dataset: Dataset) -> Any:
        """Return the weights before the first step. A pretrained head depends on the data set's scales."""
        drawn = self._draw_params(jax.random.key(self.config.seed))
        if not self.config.pretrained:
            return drawn
        return dataset.with_weights(self.config.pretrained, overlaid(self._shapes[0], drawn))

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
        with self.devices.collectively():
            params, opt_state, loss = jax.block_until_ready(call.to(self._reproducible_step))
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
