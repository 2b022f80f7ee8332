"""ComplEx, RotatE and TransE, which score the tails that could complete a head and a relation."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax import kernel
from ipujax.models.registry import Family, register

if TYPE_CHECKING:
    from ipujax.train import RunConfig

BLOCK = 4096  #: the most entities that one call scores outside training


@functools.cache
def _l1_kernels(itemsize: int) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Make the distance with its derivative, so that neither pass holds all the differences.

    [assumed] A tile takes 8 bytes at a time. It needs two cycles to subtract them and add their magnitudes,
    and four to subtract them, take their signs and add those times the cotangent.
    """

    @kernel("qd,nd->qn", cycles=lambda q, n, d: 20 + 2 * q * n * d * itemsize / 8)
    def distances(queries: jax.Array, keys: jax.Array) -> jax.Array:
        return abs(queries[:, None] - keys).sum(-1, dtype=jnp.float32)

    @kernel("qd,nd,qn->qd", cycles=lambda q, n, d: 20 + 4 * q * n * d * itemsize / 8)
    def pull(queries: jax.Array, keys: jax.Array, cotangent: jax.Array) -> jax.Array:
        # A query at a time, which a CPU computes twenty times as fast as all at once.
        pulls = jax.lax.map(lambda row: row[1] @ jnp.sign(row[0] - keys), (queries, cotangent))
        return pulls.astype(queries.dtype)

    def backward(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries, keys = saved
        return pull(queries, keys, cotangent), pull(keys, queries, cotangent.T)

    lean = jax.custom_vjp(distances)
    lean.defvjp(lambda queries, keys: (distances(queries, keys), (queries, keys)), backward)
    return lean


def l1_distances(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Return the L1 distance from each query to each key, in float32."""
    return _l1_kernels(queries.dtype.itemsize)(queries, keys)


class _Embeddings(nn.Module):
    """A batch has `heads`, `relations` and `tails`, and the logits are `[rows, 1 + candidates]`.

    The first logit is that of the row's own tail. In training the candidates are `negatives` entities, which
    all the rows share. Otherwise they are the `BLOCK` entities from the batch's `first[0]` on, or from 0. A
    candidate that is the row's own tail, or is past the last entity, has a logit of minus infinity.
    """

    entities: int
    relations: int
    width: int = 128
    negatives: int = 256
    dropout: float = 0.0
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array], train: bool = False) -> jax.Array:
        init = nn.initializers.normal(self.width**-0.5)
        table = jnp.asarray(self.param("entities", init, (self.entities, self.width), self.param_dtype))
        tails, rows = batch["tails"], len(batch["tails"])
        if not train:
            first = batch["first"][0] if "first" in batch else 0
            candidates = first + jnp.arange(min(self.entities, BLOCK))
        elif self.negatives < self.entities:
            candidates = jax.random.randint(self.make_rng("dropout"), (self.negatives,), 0, self.entities)
        else:
            candidates = jnp.arange(self.entities)
        found = table[jnp.concatenate([batch["heads"], tails, candidates])].astype(self.dtype)
        queries = self.moved(found[:rows], batch["relations"])
        queries = nn.Dropout(self.dropout, deterministic=not train)(queries)
        if train:
            own = self.paired(queries, found[rows : 2 * rows])
            others = self.scores(queries, found[2 * rows :])
        else:  # one operation scores both, so that rounding breaks no tie
            scores = self.scores(queries, found[rows:])
            own, others = jnp.diagonal(scores), scores[:, rows:]
        is_rival = (candidates != tails[:, None]) & (candidates < self.entities)
        return jnp.concatenate([own[:, None], jnp.where(is_rival, others, -jnp.inf)], axis=1)

    @nn.nowrap
    def moved(self, heads: jax.Array, relations: jax.Array) -> jax.Array:
        """Return where each relation, by its number, takes its head."""
        raise NotImplementedError

    @nn.nowrap
    def scores(self, queries: jax.Array, tails: jax.Array) -> jax.Array:
        """Score each query with every tail."""
        return -l1_distances(queries, tails)

    @nn.nowrap
    def paired(self, queries: jax.Array, tails: jax.Array) -> jax.Array:
        """Score each query with the tail in its own row."""
        return -abs(queries - tails).sum(-1, dtype=jnp.float32)

    @nn.nowrap
    def of_relations(self, relations: jax.Array, width: int, init: Any = None) -> jax.Array:
        """Look up what these relations have learned."""
        init = init or nn.initializers.normal(width**-0.5)
        table = self.param("relations", init, (self.relations, width), self.param_dtype)
        return jnp.asarray(table)[relations].astype(self.dtype)


class TransE(_Embeddings):
    """TransE (Bordes et al., 2013). A relation is a translation, and a score is minus an L1 distance."""

    @nn.nowrap
    def moved(self, heads: jax.Array, relations: jax.Array) -> jax.Array:
        return heads + self.of_relations(relations, self.width)


class RotatE(_Embeddings):
    """RotatE (Sun et al., 2019). A relation turns each complex number of the head by an angle of its own.

    A score is minus the L1 distance over the real and imaginary parts, where the paper sums the moduli.
    """

    @nn.nowrap
    def moved(self, heads: jax.Array, relations: jax.Array) -> jax.Array:
        # In half turns, so that the angles learn at the rate of the entities.
        angles = math.pi * self.of_relations(relations, self.width // 2, nn.initializers.uniform(2))
        return _times(heads, jnp.cos(angles), jnp.sin(angles))


class ComplEx(_Embeddings):
    """ComplEx (Trouillon et al., 2016). A score is the real part of head × relation × conjugate tail."""

    @nn.nowrap
    def moved(self, heads: jax.Array, relations: jax.Array) -> jax.Array:
        return _times(heads, *jnp.split(self.of_relations(relations, self.width), 2, axis=1))

    @nn.nowrap
    def scores(self, queries: jax.Array, tails: jax.Array) -> jax.Array:
        return (queries @ tails.T).astype(jnp.float32)

    @nn.nowrap
    def paired(self, queries: jax.Array, tails: jax.Array) -> jax.Array:
        return (queries * tails).sum(-1, dtype=jnp.float32)


def _times(numbers: jax.Array, real: jax.Array, imaginary: jax.Array) -> jax.Array:
    """Multiply complex numbers, which a row holds as all its real parts and then all its imaginary ones."""
    x, y = jnp.split(numbers, 2, axis=1)
    return jnp.concatenate([x * real - y * imaginary, x * imaginary + y * real], axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _KnowledgeFamily(Family):
    inputs: str = "graph"
    tasks: tuple[str, ...] = ("triples",)
    network: type[_Embeddings]
    is_complex: bool = True

    def tables(self, config: "RunConfig") -> tuple[str, ...]:
        return ("entities",)

    def build(self, config: "RunConfig") -> nn.Module:
        if self.is_complex and config.need("table_width") % 2:
            raise ValueError(f"table_width must be even, since model {config.model} holds complex numbers")
        return self.network(
            entities=config.need("table_nodes"),
            relations=2 * config.need("relations"),  # each has an inverse
            width=config.need("table_width"),
            negatives=config.need("negatives"),
            dropout=config.need("dropout"),
            dtype=self.dtype(config),
        )


register(_KnowledgeFamily(name="ComplEx", network=ComplEx, presets={"complex": dict(dropout=0.3)}))
register(_KnowledgeFamily(name="RotatE", network=RotatE, presets={"rotate": dict(dropout=0.2)}))
register(
    _KnowledgeFamily(name="TransE", network=TransE, is_complex=False, presets={"transe": dict(dropout=0.2)})
)
