"""Which keys of a configuration mean nothing for its model or its task."""

from collections.abc import Iterable

from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.tasks.registry import all_tasks, task_of


def unused_keys(config: RunConfig) -> dict[str, str]:
    """Return each key that has no effect, with what it does not apply to. An open task rules nothing out."""
    family = family_of(config)
    possible = [task for task in all_tasks() if task.inputs == family.inputs and task.name in family.tasks]
    of_any_task = {key for task in all_tasks() for key in task.keys}
    of_this_model = {key for task in possible for key in task.keys}
    unused = {"holdout": "cross-validation"} if config.folds else {}
    if config.task is not None:
        task = task_of(config)
        unused |= task.unused_keys(config)
        unused |= dict.fromkeys(sorted(of_this_model.difference(task.keys)), f"task {task.name}")
    model = config.model if config.pretrained is None else family.name
    of_other_models = (of_any_task - of_this_model) | family.unused_keys()
    return unused | dict.fromkeys(sorted(of_other_models), f"model {model}")


def refuse_unused_flags(config: RunConfig, flags: Iterable[str]) -> None:
    """Raise an error if one of the keys that were given on the command line has no effect."""
    unused = unused_keys(config)
    for key in flags:
        if key in unused and getattr(config, key) is not None:
            raise ValueError(f"--{key.replace('_', '-')} does not apply to {unused[key]}")


def unused_notes(config: RunConfig) -> list[str]:
    """Name the keys that are set to no effect. They are not refused: a file may serve several models."""
    usual = RunConfig()
    return [
        f"{key} does not apply to {what}, and has no effect."
        for key, what in unused_keys(config).items()
        if getattr(config, key) != getattr(usual, key)
    ]
