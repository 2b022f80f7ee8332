"""A fan-out that fits, for a node task whose whole graph does not."""

import contextlib
from collections.abc import Iterator

import ipujax
from ipujax.data.graphs import PackTooLarge
from ipujax.train import node_tables
from ipujax.train.config import RunConfig, hop_slots
from ipujax.train.datasets import Dataset
from ipujax.train.defaults import resolve
from ipujax.train.graph_sets import PackedGraphs
from ipujax.train.workloads import workload

_NEIGHBOURS = (15, 10, 5, 3, 2, 1)
_MOST_TREE_NODES = 2**12
_REMEDIES = "\nWhat would help:"


@contextlib.contextmanager
def suggesting_fanout(dataset: Dataset) -> Iterator[None]:
    """The usual remedies cut a batch or a model, and neither makes one graph smaller. This replaces them."""
    try:
        yield
    except (ipujax.OutOfTileMemory, PackTooLarge) as error:
        config = dataset.config
        if isinstance(dataset, PackedGraphs) and node_tables.needs_table(dataset.graphs):
            config = config.replace(node_features=None, table_nodes=len(dataset.graphs.node_graph))
        if (advice := fanout_advice(config)) is None:
            raise
        shortfall = str(error).partition(_REMEDIES)[0]
        raise type(error)(f"{shortfall}{_REMEDIES}\n  - {advice}") from None


def fanout_advice(config: RunConfig) -> str | None:
    """Flags that were planned and found to fit. `config` has the sizes that the data decides."""
    whole = resolve(config)
    if whole.task != "node" or whole.fanout:
        return None
    for sampled in _candidates(config, whole.need("layers")):
        if workload(sampled).report().fits:
            flags = f"--fanout {','.join(map(str, sampled.need('fanout')))} --batch-size {sampled.batch_size}"
            return f"train on sampled neighbourhoods: {flags} fits"
    return None


def _candidates(config: RunConfig, layers: int) -> Iterator[RunConfig]:
    """Each has fewer neighbours or fewer rows than the one before."""
    for first in range(len(_NEIGHBOURS)):
        fanout = tuple(_NEIGHBOURS[min(first + hop, len(_NEIGHBOURS) - 1)] for hop in range(layers))
        if sum(hop_slots(fanout)) > _MOST_TREE_NODES:
            continue
        usual = resolve(config.replace(fanout=fanout, batch_size=None, micro_batch_size=None))
        pieces = usual.need("micro_batches") * usual.replicas
        rows = usual.need("batch_size") // pieces
        for fewer in dict.fromkeys(max(rows >> halvings, 1) for halvings in (0, 3, 6)):
            yield usual.replace(batch_size=fewer * pieces)
