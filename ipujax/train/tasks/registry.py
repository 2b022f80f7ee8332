"""The registry of tasks. Each is a subclass of `Task` in one file of this package, which registers it."""

import functools
import importlib
import pkgutil
from typing import TypeVar

from ipujax.models import family_of
from ipujax.train import tasks
from ipujax.train.config import RunConfig
from ipujax.train.tasks.task import Task

TASKS: dict[tuple[str, str], Task] = {}  #: by the inputs of a family, and the task's name
_T = TypeVar("_T", bound=Task)


def register(task: type[_T]) -> type[_T]:
    """Make the decorated task known to every command. A family can do it if its `tasks` name it."""
    TASKS[task.inputs, task.name] = task()
    return task


@functools.cache
def _import_tasks() -> None:
    for module in pkgutil.walk_packages(tasks.__path__, f"{tasks.__name__}."):
        importlib.import_module(module.name)


def all_tasks() -> list[Task]:
    """Return every registered task."""
    _import_tasks()
    return list(TASKS.values())


def task_of(config: RunConfig) -> Task:
    """Return the configured task, or else the usual one of the model. One that it cannot do is refused."""
    _import_tasks()
    family = family_of(config)
    name = family.task_of(config)
    if (family.inputs, name) not in TASKS:
        raise ValueError(f"no task {name!r} is registered for a model of {family.inputs} inputs")
    return TASKS[family.inputs, name].variant(config)


def resolve(config: RunConfig) -> RunConfig:
    """Return the configuration with every choice made that needs no data, and refuse contradictions."""
    return task_of(config).resolve(config)
