"""A fan-out that fits, for a node task whose whole graph does not."""

import contextlib
from collections.abc import Iterator

import ipujax
from ipujax.data.graphs.dataset import PackTooLarge
from ipujax.train.config import RunConfig, hop_slots
from ipujax.train.defaults import resolve
from ipujax.train.tasks.datasets import Dataset
from ipujax.train.tasks.graph import node_tables
from ipujax.train.tasks.graph.sets import PackedGraphs
from ipujax.train.workloads import placement_options, workload

_NEIGHBOURS = (15, 10, 5, 3, 2, 1)
_MOST_TREE_NODES = 2**12
_REMEDIES = "\nWhat would help:"


@contextlib.contextmanager
def suggesting_fanout(dataset: Dataset, *, is_trained: bool = False) -> Iterator[None]:
    """Adds `fanout_advice` to an error. Nodes without features get a table, unless the model is trained."""
    try:
        yield
    except (ipujax.OutOfTileMemory, PackTooLarge) as error:
        config = dataset.config
        if not is_trained and isinstance(dataset, PackedGraphs) and node_tables.needs_table(dataset.graphs):
            config = config.replace(node_features=None, table_nodes=len(dataset.graphs.node_graph))
        if (advice := fanout_advice(config)) is None:
            raise
        raise type(error)(with_only_remedy(str(error), advice)) from None


def with_only_remedy(message: str, advice: str) -> str:
    """The usual remedies cut a batch or a model, and neither makes one graph smaller."""
    return f"{message.partition(_REMEDIES)[0]}{_REMEDIES}\n  - {advice}"


def fanout_advice(config: RunConfig) -> str | None:
    """Flags that were planned and found to fit. `config` has the sizes that the data decides."""
    whole = resolve(config)
    if whole.task != "node" or whole.fanout:
        return None
    for sampled in _candidates(config, whole.need("layers")):
        if workload(sampled).report().fits:
            flags = f"--fanout {','.join(map(str, sampled.need('fanout')))} --batch-size {sampled.batch_size}"
            flags += f" --shards {sampled.shards}" if sampled.shards != config.shards else ""
            return f"sample neighbourhoods: {flags} fits"
    return None


def _candidates(config: RunConfig, layers: int) -> Iterator[RunConfig]:
    """With ever fewer neighbours and rows. Neither makes a table smaller, so that is also tried in shards."""
    most_shards = placement_options(config)["system"].ipus // config.replicas
    for first in range(len(_NEIGHBOURS)):
        fanout = tuple(_NEIGHBOURS[min(first + hop, len(_NEIGHBOURS) - 1)] for hop in range(layers))
        if sum(hop_slots(fanout)) > _MOST_TREE_NODES:
            continue
        usual = resolve(config.replace(fanout=fanout, batch_size=None, micro_batch_size=None))
        pieces = usual.need("micro_batches") * usual.replicas
        rows = usual.need("batch_size") // pieces
        for fewer in dict.fromkeys(max(rows >> halvings, 1) for halvings in (0, 3, 6)):
            yield usual.replace(batch_size=fewer * pieces)
            if usual.has_table and most_shards > usual.shards:
                yield usual.replace(batch_size=fewer * pieces, shards=most_shards)
