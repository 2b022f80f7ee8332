"""A checkpoint's folder as Orbax writes and reads it. Orbax is slow to import, so this is imported on use."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

UNFINISHED = f"*{ocp.utils.TMP_DIR_SUFFIX}*", "*.tmp"  #: patterns of what an interrupted save leaves


def save(folder: Path, record: dict[str, Any], **trees: Any) -> None:
    """Write a JSON record, and the trees `params` and `optimizer`."""
    items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}  # pyright: ignore[reportCallIssue]
    args = ocp.args.Composite(**items, record=ocp.args.JsonSave(record))  # pyright: ignore[reportCallIssue]
    with _without_tracebacks_in_logs(), ocp.Checkpointer(_handler()) as checkpointer:
        checkpointer.save(folder, args=args)


def restore(folder: Path, **likes: Any) -> Any:
    """Read trees that are like these, by name. Without any, read the `record`.

    A `Checkpointer` would also wait for the other processes, and the death of one would look like damage.
    """
    items = {name: _restoring(like) for name, like in likes.items()} or {"record": ocp.args.JsonRestore()}
    with contextlib.closing(_handler()) as handler:
        return handler.restore(folder, args=ocp.args.Composite(**items))  # pyright: ignore[reportArgumentType]


class _PlainArrays(ocp.PyTreeCheckpointHandler):
    """A handler that writes a Zarr folder for each array. It also reads Orbax's default store, OCDBT.

    Orbax finds the parts of an OCDBT store, and its notes on arrays, by a glob of their whole path. Below a
    folder such as `Thesis [final]` that matches nothing, so neither is written.
    """

    def __init__(self) -> None:
        arrays = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        super().__init__(use_ocdbt=False, type_handler_registry=types)

    def finalize(self, directory: Any) -> None:
        """Do nothing, since there are no parts to merge, and no notes to compare."""


def _handler() -> ocp.CompositeCheckpointHandler:
    trees = _PlainArrays()
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for item in ("params", "optimizer"):
        for args in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
            handlers.add(item, args, trees)
    return ocp.CompositeCheckpointHandler(handler_registry=handlers)


def _restoring(like: Any) -> Any:
    restore_args = ocp.checkpoint_utils.construct_restore_args(like)
    return ocp.args.PyTreeRestore(like, restore_args=restore_args)  # pyright: ignore[reportCallIssue]


@contextlib.contextmanager
def _without_tracebacks_in_logs() -> Iterator[None]:
    """Hide the traceback that Orbax logs for every array that fails, since it raises as well."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.levelno >= logging.ERROR)

    logger = logging.getLogger("absl")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
