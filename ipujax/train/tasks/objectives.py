"""A model with its loss and batch shapes, from a resolved configuration alone: no data is read here.

Every label in a batch has a weight, 0 for padding, and a row of zeros is all padding. The loss is the
weighted mean and `weight` is its denominator, so an update does not depend on how its batch is cut.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ipujax import models
from ipujax.data import GraphPack, Neighbourhoods
from ipujax.data.text.sequences import masked_count
from ipujax.train.config import RunConfig
from ipujax.train.defaults import text_config
from ipujax.train.tasks.text import packing

_xent = optax.softmax_cross_entropy_with_integer_labels


def labels_and_weights(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, GraphPack | Neighbourhoods):
        return batch["labels"], batch["weights"]
    if isinstance(batch, Neighbourhoods) or batch.labels.dtype.kind != "f":
        return batch.labels, batch.label_mask
    # Each target of a graph is a label. A missing one is NaN, which spoils a gradient even at weight 0.
    return jnp.where(batch.target_mask, batch.labels, 0), batch.target_mask


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    config: RunConfig

    @functools.cached_property
    def module(self) -> nn.Module:
        c = self.config
        dtype = "float32" if c.precision == "float32" else "float16"
        if c.is_text:
            model = text_config(c).replace(
                hidden_dropout=c.dropout,
                attention_dropout=c.attention_dropout,
                remat=c.recompute_layers,
                fused_qkv=c.fused_qkv and c.is_bert,
                float32_norms=c.float32_norms,
                dtype=dtype,
            )
            if isinstance(model, models.DecoderConfig):
                return models.Decoder(model)
            if c.task in ("classification", "regression"):
                return models.BertClassifier(model, c.need("outputs"))
            if c.task == "tagging":
                return models.BertTagger(model, c.need("outputs"))
            return models.BertMaskedLM(model) if c.task == "mlm" else models.BertSpanPredictor(model)
        width = c.need("hidden") * (c.need("heads") if c.model == "gat" else 1)
        outputs = width if c.task == "link" else c.need("outputs")
        sizes: dict[str, Any] = dict(outputs=outputs, layers=c.layers, hidden=c.hidden, dtype=dtype)
        if c.model == "schnet":
            return models.SchNet(**sizes)
        sizes |= dict(level=c.task if c.task in ("node", "link") else "graph", dropout=c.dropout)
        sizes |= dict(table=(c.table_nodes, c.table_width) if c.has_table else None, directed=c.directed)
        if c.model == "gat":
            return models.GAT(heads=c.need("heads"), **sizes)
        return {"gcn": models.GCN, "gin": models.GIN, "sage": models.GraphSAGE}[c.model](**sizes)

    @property
    def _counts_texts(self) -> bool:
        return self.config.is_bert and self.config.task in ("classification", "regression", "tagging")

    def batch_shapes(self, rows: int) -> Any:
        def array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *shape), dtype)

        ints, floats, flags = (functools.partial(array, dtype) for dtype in (jnp.int32, jnp.float32, bool))
        c = self.config
        if c.is_decoder:
            length = c.need("sequence_length")
            return {name: ints(length) for name in ("tokens", "positions", "labels")} | {
                "weights": floats(length)
            }
        if c.is_bert:
            length = c.need("sequence_length")
            count = packing.texts_per_row(c) if self._counts_texts else 1
            width = length // count
            batch = {"tokens": ints(width), "segments": ints(width)}
            if count > 1:
                batch["positions"] = ints(width)
            if c.task in ("classification", "regression"):
                batch |= {"labels": ints() if c.task == "classification" else floats(1), "weights": floats()}
                if count > 1:
                    batch["starts"] = ints()
                return batch | {"types": ints(width)} if c.pairs else batch
            if c.task == "tagging":
                return batch | {"labels": ints(width), "weights": floats(width)}
            if c.task == "span":
                return batch | {"types": ints(length), "labels": ints(2), "weights": floats()}
            slots = masked_count(length, c.mask_rate)
            batch |= {"masked_positions": ints(slots), "labels": ints(slots), "weights": floats(slots)}
            return batch | {"positions": ints(length)} if c.packing else batch
        if c.is_sampled:
            pairs = [c.row_slots[0] - 1] if c.task == "link" else []
            return Neighbourhoods(
                nodes=tuple(
                    ints(n) if c.has_table else floats(n, c.need("node_features")) for n in c.row_slots
                ),
                degrees=tuple(map(ints, c.row_slots)),
                labels=ints(*pairs),
                label_mask=flags(*pairs),
            )
        nodes, edges, graphs = (c.need(f"pack_{name}") for name in ("nodes", "edges", "graphs"))
        scored = nodes if c.task == "node" else graphs
        return GraphPack(
            nodes=floats(nodes, c.need("node_features")),
            senders=ints(edges),
            receivers=ints(edges),
            node_graph=ints(nodes),
            node_mask=flags(nodes),
            edge_mask=flags(edges),
            graph_ids=ints(graphs),
            labels=floats(scored, c.need("outputs")) if c.task == "regression" else ints(scored),
            label_mask=flags(scored),
            edges=floats(edges, c.edge_features) if c.edge_features else None,
            positions=floats(nodes, 3) if c.positions else None,
        )

    def init(self, key: jax.Array) -> Any:
        """Random parameters. They are drawn in float32, so that every precision starts from the same ones."""
        row = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch_shapes(1))
        params = self.module.init(key, row)["params"]
        return optax.tree.cast(params, jnp.float16 if self.config.precision.startswith("float16") else None)

    def param_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def weight(self, piece: Any) -> jax.Array:
        return labels_and_weights(piece)[1].sum(dtype=jnp.float32)

    def loss(self, params: Any, piece: Any, key: jax.Array | None = None) -> jax.Array:
        """With dropout if there is a `key`."""
        labels, weights = labels_and_weights(piece)
        losses = self._losses(self._forward(params, piece, key), labels)
        return (losses * weights).sum() / jnp.maximum(self.weight(piece), 1)

    def infer(self, params: Any, piece: Any) -> dict[str, jax.Array]:
        """Each label's `loss` and what was predicted for it. A vocabulary of logits stays on the IPU."""
        logits = self._forward(params, piece, None)
        loss = self._losses(logits, labels_and_weights(piece)[0])
        if self.config.task == "link":
            return {"loss": loss, "values": logits, "is_scored": piece.label_mask}
        if self.config.task in ("span", "regression"):
            return {"loss": loss, "values": logits}
        best = jnp.exp(logits.max(-1) - nn.logsumexp(logits, -1))
        return {"loss": loss, "label": logits.argmax(-1), "probability": best}

    def _forward(self, params: Any, piece: Any, key: jax.Array | None) -> jax.Array:
        rngs = None if key is None else {"dropout": key}
        model: Any = functools.partial(
            self.module.apply, {"params": params}, train=key is not None, rngs=rngs
        )
        if self._counts_texts:
            outputs = packing.apply_unfolded(model, piece, self.config.need("sequence_length"))
        else:
            outputs = model(piece)
        return (jnp.stack(outputs, 1) if self.config.task == "span" else outputs).astype(jnp.float32)

    def _losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        if self.config.task == "link":
            return optax.sigmoid_binary_cross_entropy(logits, labels)
        if self.config.task == "regression":
            squares = jnp.square(logits - labels)
            return squares.mean(-1) if self.config.is_bert else squares
        return _xent(logits, labels).mean(-1) if self.config.task == "span" else _xent(logits, labels)
