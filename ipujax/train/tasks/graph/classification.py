"""Classification of whole graphs."""

from typing import Any, ClassVar

from ipujax.train.tasks.graph.packed import MOLECULE_KEYS, WholeGraphTask
from ipujax.train.tasks.registry import register


@register
class GraphClassification(WholeGraphTask):
    """The task `graph`."""

    name = "graph"
    keys = (*WholeGraphTask.keys, *MOLECULE_KEYS, "class_weights")
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="adamw", learning_rate=0.01, decay="linear", warmup=0.0, weight_decay=0.0
    )
    epochs = 100
