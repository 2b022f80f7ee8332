"""Checkpoints with Orbax: parameters, optimizer state, and a JSON record of everything else.

Orbax writes into a temporary directory and renames it when all processes have finished, and only then
removes an older checkpoint, so a kill or a full disk loses at most the save in progress. Data order and
random keys are functions of the seed and the step, so the step is all they need. Arrays are stored whole,
with no trace of the system, split or replica count that made them.
"""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

FORMAT_VERSION = 1
KEPT = 2  # the newest may hold finite weights that are about to diverge


class Checkpoints:
    def __init__(self, directory: Path, *, read_only: bool = False) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=KEPT, enable_async_checkpointing=False, create=not read_only, read_only=read_only
        )
        self.directory = directory.resolve()
        self._manager = ocp.CheckpointManager(self.directory, options=options)

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, params: Any, opt_state: Any, record: dict[str, Any]) -> None:
        """Every process calls this together."""
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(params))):
            raise FloatingPointError(f"the weights are not finite after step {step}. {self.last_good()}")
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(params),  # pyright: ignore[reportCallIssue]
            # By path, so that the format does not depend on Optax's classes.
            optimizer=ocp.args.StandardSave(_by_path(opt_state)),  # pyright: ignore[reportCallIssue]
            record=ocp.args.JsonSave({"version": FORMAT_VERSION, **record}),  # pyright: ignore[reportCallIssue]
        )
        self._remove_unfinished()
        try:
            with _without_orbax_logs():
                self._manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError
            self._remove_unfinished()
            cause = _cause(error)
            raise OSError(f"could not save step {step}: {cause}. {self.last_good()}") from error

    def record(self) -> dict[str, Any]:
        record = self._restore("record", ocp.args.JsonRestore())
        if record.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"{self.directory} has checkpoint format {record.get('version')}, and this ipujax reads "
                f"format {FORMAT_VERSION}. Upgrade ipujax."
            )
        return record

    def params(self, like: Any) -> Any:
        return self._restore("params", ocp.args.StandardRestore(like))  # pyright: ignore[reportCallIssue]

    def opt_state(self, like: Any) -> Any:
        paths = _by_path(like)
        stored = self._restore("optimizer", ocp.args.StandardRestore(paths))  # pyright: ignore[reportCallIssue]
        return jax.tree.unflatten(jax.tree.structure(like), [stored[path] for path in paths])

    def last_good(self) -> str:
        if self.latest is None:
            return "There is no checkpoint yet."
        return f"The checkpoint of step {self.latest} is kept in {self.directory}."

    def _restore(self, item: str, args: Any) -> Any:
        if self.latest is None:
            raise ValueError(f"{self.directory} holds no checkpoint")
        try:
            return self._manager.restore(self.latest, args=ocp.args.Composite(**{item: args}))[item]
        except Exception as error:  # Orbax and TensorStore raise many types for a damaged file
            raise ValueError(
                f"cannot read {self.directory / str(self.latest)}: {_cause(error)}. "
                "If it is damaged, move it away to use the checkpoint before it."
            ) from error

    def _remove_unfinished(self) -> None:
        if jax.process_index() == 0:
            for path in self.directory.glob(f"*{ocp.utils.TMP_DIR_SUFFIX}*"):
                shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _without_orbax_logs() -> Iterator[None]:
    """Orbax logs the traceback of every array that fails, and then raises as well."""
    logger = logging.getLogger("absl")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def _cause(error: Exception) -> str:
    """Without TensorStore's chain of internal paths before it, and its source locations after."""
    return str(error).partition(" [")[0].rpartition('": ')[2]


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
