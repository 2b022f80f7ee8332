"""A fan-out that fits, for a node task whose whole graph does not."""

import contextlib
from collections.abc import Iterator

import ipujax
from ipujax.data.graphs.dataset import PackTooLarge
from ipujax.train.config import RunConfig, nodes_by_hop
from ipujax.train.tasks.datasets import Dataset
from ipujax.train.tasks.graph.names import needs_table
from ipujax.train.tasks.graph.packed import PackedGraphs
from ipujax.train.tasks.registry import resolve, task_of
from ipujax.train.workloads import system_of, workload

_NEIGHBOURS = (15, 10, 5, 3, 2, 1)
_MOST_TREE_NODES = 2**12


@contextlib.contextmanager
def suggesting_fanout(dataset: Dataset, *, is_trained: bool = False) -> Iterator[None]:
    """Give an error for a graph that is too large `fanout_remedy` as its only remedy.

    The usual remedies cut a batch or a model, and neither makes one graph smaller. Nodes without features
    are planned with a learned table, unless the model `is_trained` already.
    """
    try:
        yield
    except (ipujax.OutOfTileMemory, PackTooLarge) as error:
        config = dataset.config
        if not is_trained and isinstance(dataset, PackedGraphs) and needs_table(dataset.graphs):
            config = config.replace(node_features=None, table_nodes=len(dataset.graphs.node_graph))
        if (remedy := fanout_remedy(config)) is None:
            raise
        if isinstance(error, PackTooLarge):
            raise PackTooLarge(f"{error}. Try {remedy.wording()}") from None
        raise error.with_remedies([remedy]) from None


def fanout_remedy(config: RunConfig) -> ipujax.Remedy | None:
    """Return a way to sample that was planned and found to fit. `config` has the data's sizes."""
    whole = resolve(config)
    if "fanout" not in task_of(whole).keys or whole.fanout:
        return None
    for sampled in _candidates(config, whole.need("layers")):
        if workload(sampled).report().fits:
            options = {"fanout": sampled.fanout, "batch_size": sampled.batch_size}
            if sampled.shards != config.shards:
                options["shards"] = sampled.shards
            return ipujax.Remedy("sampled neighbourhoods fit", options)
    return None


def _candidates(config: RunConfig, layers: int) -> Iterator[RunConfig]:
    """Yield ever fewer neighbours and rows. Neither makes a table smaller, so shards are tried too."""
    most_shards = system_of(config).ipus // config.replicas
    for first in range(len(_NEIGHBOURS)):
        fanout = tuple(_NEIGHBOURS[min(first + hop, len(_NEIGHBOURS) - 1)] for hop in range(layers))
        if sum(nodes_by_hop(fanout)) > _MOST_TREE_NODES:
            continue
        usual = resolve(config.replace(fanout=fanout, batch_size=None, micro_batch_size=None))
        micro_batches = usual.need("micro_batches") * usual.replicas
        for fewer in dict.fromkeys(max(usual.micro_batch_rows >> halvings, 1) for halvings in (0, 3, 6)):
            yield usual.replace(batch_size=fewer * micro_batches)
            if usual.has_table and most_shards > usual.shards:
                yield usual.replace(batch_size=fewer * micro_batches, shards=most_shards)
