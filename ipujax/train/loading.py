"""From a configuration to the data set of each model that its run trains."""

import dataclasses

import numpy as np

from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Dataset, Source
from ipujax.train.tasks.holdout import VALIDATION_SHARE, Splits, lacks_validation
from ipujax.train.tasks.registry import task_of


def load(config: RunConfig) -> list[Dataset]:
    """Return one data set, or one for each fold. All have one configuration, and the first has the notes.

    Items are held out before anything is learned, so each fold has a vocabulary and scales of its own.
    """
    source = task_of(config).read(config, {})
    task = task_of(source.config)
    all_splits = [_with_validation(source, splits) for splits in task.partitions(source)]
    partitions = [(splits, task.fit(source, splits["train"])) for splits in all_splits]
    datasets = [task.prepare(source, *partition) for partition in partitions]
    # Folds share their compiled programs, so all get the rows of the one whose vocabulary needs the longest.
    shared = max((dataset.config for dataset in datasets), key=lambda config: config.sequence_length or 0)
    if any(dataset.config != shared for dataset in datasets):
        datasets = [task.prepare(dataclasses.replace(source, config=shared), *each) for each in partitions]
    datasets[0].notes += source.notes
    return datasets


def _with_validation(source: Source, splits: Splits) -> Splits:
    """Hold out some training items for `patience` if need be, since the test split must choose nothing."""
    config, count = source.config, len(splits["train"])
    if not lacks_validation(config, splits):
        return splits
    config = config.replace(folds=None, holdout=max(VALIDATION_SHARE, 1 / max(count - 1, 2)))
    rest = dataclasses.replace(source, config=config, splits={"train": splits["train"]}, notes=[])
    (parts,) = task_of(config).partitions(rest)
    if "test" not in parts:
        raise ValueError("patience needs a val split. The data has none, and none can be held out of it")
    note = f"For patience, {VALIDATION_SHARE:.0%} of the training items are held out as the val split."
    if note not in source.notes:
        source.notes.append(note)
    val = parts.pop("test")
    train = np.concatenate(list(parts.values()))  # a task may have drawn a val split of its own as well
    return {"train": train, "val": val} | {name: items for name, items in splits.items() if name != "train"}
