"""Whole graphs that may have several labels each, of which some may be unknown."""

import dataclasses

from ipujax.data import Graphs
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Source
from ipujax.train.tasks.graph.classification import GraphClassification
from ipujax.train.tasks.graph.packed import PackedGraphs
from ipujax.train.tasks.graph.regression import SeveralTargets
from ipujax.train.tasks.label_sets import LabelSetData, LabelSetTask, rarest_classes
from ipujax.train.tasks.registry import register


class MarkedGraphs(LabelSetData, PackedGraphs):
    """Graphs with a mark for each class."""


@register
class GraphMultilabel(LabelSetTask, SeveralTargets):
    """The task `multilabel` on graphs."""

    defaults = GraphClassification.defaults
    epochs = GraphClassification.epochs
    dataset = MarkedGraphs

    def source(self, config: RunConfig, graphs: Graphs, notes: list[str]) -> Source:
        return dataclasses.replace(
            super().source(config, graphs, notes), strata=rarest_classes(graphs.labels)
        )
