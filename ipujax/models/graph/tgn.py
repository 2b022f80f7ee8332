"""A temporal graph network (Rossi et al., 2020), which scores links from the events before them.

Each node has a memory, in the collection `state`. The memory lags one event behind: a node's latest event is
applied when the node is next read, so that the recurrent cell is part of the score and gets a gradient.
"""

from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.data.graphs.events import Events
from ipujax.models.registry import Family, register

if TYPE_CHECKING:
    from ipujax.train import RunConfig

_FREQUENCIES = 8


class TimeEncoding(nn.Module):
    """Cosines of learned frequencies and phases. Spans come as logarithms, so these cover every scale."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, spans: jax.Array) -> jax.Array:
        frequencies = self.param("frequencies", lambda _: jnp.geomspace(0.1, 2.0, _FREQUENCIES))
        phases = self.param("phases", nn.initializers.uniform(2 * jnp.pi), (_FREQUENCIES,))
        return jnp.cos(spans[..., None] * frequencies + phases).astype(self.dtype)


class Memory(nn.Module):
    """Gives the memories of a batch's roots and of their neighbours, and then remembers its events."""

    nodes: int
    hidden: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, events: Events) -> tuple[jax.Array, jax.Array]:
        table = self.variable("state", "table", jnp.zeros, (2 * self.nodes, self.hidden), self.dtype)
        stored = jnp.asarray(table.value)
        own, neighbours = stored[events.roots], stored[events.neighbours]
        gaps = TimeEncoding(self.dtype, name="time")(events.gaps)
        message = [neighbours[:, :, 0], gaps, events.directions[:, :, :1]]
        if events.edges is not None:
            message.append(events.edges[:, :, 0])
        cell = nn.GRUCell(self.hidden, dtype=self.dtype, name="cell")
        updated, _ = cell(own, jnp.concatenate(message, -1, dtype=self.dtype))
        own = jnp.where(events.directions[:, :, :1] != 0, updated, 0)

        # Both ends write the row that they did not read. A place past the end writes nothing.
        rows = jnp.where(events.happened[:, None], events.roots[:, :2] ^ 1, len(stored)).ravel()
        values = jax.lax.stop_gradient(own[:, :2]).reshape(len(rows), self.hidden)
        table.value = _set_to_last(stored, rows, values)
        return own, neighbours


def _set_to_last(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Give each of the `rows` the last of its values, where a plain scatter might choose any."""
    rows, order = jax.lax.sort_key_val(rows, jnp.arange(len(rows)))
    is_last = jnp.append(rows[:-1] != rows[1:], True)
    return table.at[jnp.where(is_last, rows, len(table))].set(values[order], mode="drop")


class TemporalAttention(nn.Module):
    """Embeds each root from its own memory, and from attention over its latest events."""

    hidden: int
    heads: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, own: jax.Array, neighbours: jax.Array, ages: jax.Array, events: Events) -> jax.Array:
        def joined(*parts: jax.Array | None) -> jax.Array:
            return jnp.concatenate([part for part in parts if part is not None], -1, dtype=self.dtype)

        # The queries are as wide as an event, so no product with a weight is needed for each event.
        earlier = joined(neighbours, ages, events.directions[..., None], events.edges)
        width = earlier.shape[-1]
        queries = nn.Dense(self.heads * width, dtype=self.dtype, name="query")(joined(own, events.nodes))
        queries = queries.reshape(*own.shape[:2], self.heads, width) / width**0.5
        logits = jnp.einsum("brhw,brsw->brhs", queries, earlier).astype(jnp.float32)
        is_real = events.directions[:, :, None] != 0
        weights = (nn.softmax(jnp.where(is_real, logits, -1e9)) * is_real).astype(self.dtype)
        attended = jnp.einsum("brhs,brsw->brhw", weights, earlier).reshape(*own.shape[:2], -1)
        # The latest event's age says how stale the memory is.
        merged = joined(attended, own, ages[:, :, 0], events.nodes)
        return nn.relu(nn.Dense(self.hidden, dtype=self.dtype, name="merge")(merged))


class TGN(nn.Module):
    """Maps `Events` to logits `[rows, roots - 1]`, for each row's first root with each of the others.

    Apply it with `mutable="state"`, to batches in order of time. No score depends on its own batch's events
    through the memory, which is written last.
    """

    nodes: int
    hidden: int = 64
    heads: int = 2
    dropout: float = 0.1
    dtype: DTypeLike = "float32"

    @nn.compact
    def __call__(self, events: Events, train: bool = False) -> jax.Array:
        own, neighbours = Memory(self.nodes, self.hidden, self.dtype, name="memory")(events)
        ages = TimeEncoding(self.dtype, name="time")(events.ages) * (events.directions[..., None] != 0)
        attention = TemporalAttention(self.hidden, self.heads, self.dtype, name="attention")
        x = nn.Dropout(self.dropout, deterministic=not train)(attention(own, neighbours, ages, events))
        source, target = x[:, :1], x[:, 1:]
        parts = [jnp.broadcast_to(source, target.shape), target, *_meetings(events, ages)]
        pairs = nn.Dense(self.hidden, dtype=self.dtype, name="pair")(jnp.concatenate(parts, -1))
        return nn.Dense(1, dtype=self.dtype, name="head")(nn.relu(pairs))[..., 0]


def _meetings(events: Events, ages: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sum the encoded ages of each pair's own events, among the source's latest and among the target's.

    A memory says how a node behaves and not who it is, so the embeddings cannot tell that two nodes have met.
    """
    of_source = events.neighbours[:, :1] == events.roots[:, 1:, None]
    of_target = events.neighbours[:, 1:] == events.roots[:, :1, None]
    return (of_source[..., None] * ages[:, :1]).sum(2), (of_target[..., None] * ages[:, 1:]).sum(2)


class _TemporalFamily(Family):
    def build(self, config: "RunConfig") -> nn.Module:
        sizes = map(config.need, ("table_nodes", "hidden", "heads", "dropout"))
        return TGN(*sizes, dtype=self.dtype(config))


register(
    _TemporalFamily(
        name="temporal graph network",
        inputs="events",
        tasks=("link",),
        presets={"tgn": dict(hidden=64, heads=2, dropout=0.1)},
        keys=("edge_features",),
        carries_state=True,
    )
)
