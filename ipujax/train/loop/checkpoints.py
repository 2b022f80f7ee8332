"""Checkpoints with Orbax: parameters, optimizer state, and a JSON record of everything else.

Orbax writes into a temporary directory and renames it when all processes have finished. Only then is an
older checkpoint removed, so a kill or a full disk loses at most the save in progress. Data order and
random keys are functions of the seed and the step, so the step is all they need. Arrays are stored whole,
with no trace of the system, split or replica count that made them.

Frozen weights of a pretrained model are left out, and the record holds their digest. With `patience`, the
best parameters so far lie beside the optimizer's state.

Orbax does not notice damage to an array, so the record holds a digest of the arrays and one of itself.
"""

import hashlib
import itertools
import json
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from ipujax.train.config import RunConfig
from ipujax.train.loop.storage import remove

FORMAT_VERSION = 2
KEPT = 2  # the newest may hold finite weights that are about to diverge


class Position(NamedTuple):
    """What has been done: updates, whole epochs, and batches of the next epoch."""

    step: int = 0
    epoch: int = 0
    batch: int = 0

    def has_finished(self, config: RunConfig) -> bool:
        """Return whether a run of the configured length has nothing left to do."""
        return self.step >= config.steps if config.steps else self.epoch >= config.need("epochs")


class Damaged(ValueError):
    """A checkpoint that cannot be read, or is not what was saved."""


class Checkpoints:
    """The checkpoints of one model, each in a folder that is named after its step."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self._was_read_back = False

    @property
    def steps(self) -> list[int]:
        """The saved steps, newest first."""
        names = (path.name for path in self.directory.glob("*"))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def save(self, step: int, params: Any, opt_state: Any, record: dict[str, Any]) -> None:
        """Save a step and drop the oldest. Every process calls this together."""
        on_host = jax.device_get((params, opt_state))
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(on_host[0])):
            raise FloatingPointError(f"the weights are not finite after step {step}. {self.last_good()}")
        record = {"version": FORMAT_VERSION, **record, "arrays_digest": arrays_digest(*on_host)}
        record["digest"] = _record_digest(record)
        optimizer = _by_path(opt_state)  # so that the format does not depend on Optax's classes
        try:
            self._remove_unfinished()
            _store().save(self.directory / str(step), record, params=params, optimizer=optimizer)
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError
            self._remove_unfinished()
            raise OSError(f"could not save step {step}: {_cause(error)}. {self.last_good()}") from error
        if not self._was_read_back:  # a place where checkpoints cannot be read must not show only at a resume
            self.arrays(step, params, opt_state)
            self._was_read_back = True
        if jax.process_index() == 0:
            for old in self.steps[KEPT:]:
                remove(self.directory / str(old))

    def record(self, step: int) -> dict[str, Any]:
        """Return all that was saved at a step besides the arrays."""
        record = self.unchecked_record(step)
        if record["version"] != FORMAT_VERSION:
            raise ValueError(
                f"{self.directory / str(step)} has checkpoint format {record['version']}, and this ipujax "
                f"reads format {FORMAT_VERSION}. Upgrade ipujax or, if it is damaged, move it away."
            )
        self.check_digest(step, record)
        return record

    def unchecked_record(self, step: int) -> dict[str, Any]:
        """Return a step's record as it is stored, whatever its format."""
        record = self._restore(step)["record"]
        if not isinstance(record, dict) or "version" not in record:
            raise self._damaged(step, "its record has no version")
        return record

    def check_digest(self, step: int, record: dict[str, Any]) -> None:
        """Raise `Damaged` unless a stored record matches its own digest."""
        if record.get("digest") != _record_digest({k: v for k, v in record.items() if k != "digest"}):
            raise self._damaged(step, "its record is not what was saved")

    def arrays(self, step: int, params_like: Any, opt_state_like: Any) -> tuple[Any, Any]:
        """Restore the parameters and the optimizer's state, and check them against their digest."""
        paths = _by_path(opt_state_like)
        stored = self._restore(step, params=params_like, optimizer=paths)
        params = stored["params"]
        opt_state = jax.tree.structure(opt_state_like).unflatten(stored["optimizer"][path] for path in paths)
        digest = self.record(step)["arrays_digest"]
        if digest and digest != arrays_digest(*jax.device_get((params, opt_state))):
            raise self._damaged(step, "its arrays are not what was saved")
        return params, opt_state

    def set_aside_after(self, step: int) -> None:
        """Free the names of later steps, which are damaged. They are kept, in case they can be mended."""
        for later in self.steps:
            if later > step:
                names = (self.directory / f"damaged-{later}-{n}" for n in itertools.count(1))
                (self.directory / str(later)).rename(next(name for name in names if not name.exists()))

    def last_good(self) -> str:
        """Return a sentence that says which checkpoint a failed run can go on from."""
        if not self.steps:
            return "There is no checkpoint yet."
        return f"The checkpoint of step {self.steps[0]} is kept in {self.directory}."

    def _restore(self, step: int, **likes: Any) -> Any:
        store = _store()
        try:
            return store.restore(self.directory / str(step), **likes)
        except (MemoryError, jax.errors.JaxRuntimeError):  # the host's fault
            raise
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged file
            raise self._damaged(step, _cause(error)) from error

    def _damaged(self, step: int, cause: str) -> Damaged:
        return Damaged(f"{self.directory / str(step)} is damaged: {cause}")

    def _remove_unfinished(self) -> None:
        if jax.process_index() == 0:
            for path in [path for pattern in _store().UNFINISHED for path in self.directory.glob(pattern)]:
                remove(path)


def _store() -> ModuleType:
    """Import Orbax only now, since prediction and generation never need it."""
    from ipujax.train.loop import orbax_store

    return orbax_store


def arrays_digest(*trees: Any) -> str:
    """Return a hash of the values in these trees."""
    digest = hashlib.sha256()
    for tree in trees:
        for _, leaf in sorted(_by_path(tree).items()):
            digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _record_digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _cause(error: Exception) -> str:
    """Return an error's message without TensorStore's internal paths and source locations."""
    message = str(error.__cause__ or error).rpartition('": ')[2]
    return message.partition(" [")[0] or message


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
