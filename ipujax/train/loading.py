"""From a configuration to the data set of each model that its run trains."""

import dataclasses

from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Dataset
from ipujax.train.tasks.registry import task_of


def load(config: RunConfig) -> list[Dataset]:
    """Return one data set, or one for each fold. All have one configuration, and the first has the notes.

    Items are held out before anything is learned, so each fold has a vocabulary and scales of its own.
    """
    source = task_of(config).read(config, {})
    task = task_of(source.config)
    partitions = [(splits, task.fit(source, splits["train"])) for splits in task.partitions(source)]
    datasets = [task.prepare(source, *partition) for partition in partitions]
    # Folds share their compiled programs, so all get the rows of the one whose vocabulary needs the longest.
    shared = max((dataset.config for dataset in datasets), key=lambda config: config.sequence_length or 0)
    if any(dataset.config != shared for dataset in datasets):
        datasets = [task.prepare(dataclasses.replace(source, config=shared), *each) for each in partitions]
    datasets[0].notes += source.notes
    return datasets
