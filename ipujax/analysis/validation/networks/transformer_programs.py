"""What the published runs did with a transformer: train it in a pipeline, serve it, or decode with it."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from ipujax import virtual_graph
from ipujax.analysis.validation.networks.layers import IMAGE_CLASSES
from ipujax.analysis.validation.networks.transformer import Layer, Transformer, dense, normalised, penalty_of

Call = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and the shapes of its arguments
HEADS = "tied", "span", "class"
_PATCH_VALUES = 16 * 16 * 3


def branch_ipus(layers_per_ipu: Sequence[int]) -> tuple[int, ...]:
    """Return the IPU of each branch, for a layout in whole layers."""
    return tuple(ipu for ipu, layers in enumerate(layers_per_ipu) for _ in range(2 * layers))


class Pipelined(NamedTuple):
    """The loss of a pipelined training run."""

    model: Transformer
    branch_ipus: tuple[int, ...]  # the IPU of each layer's attention, then of its feed-forward network
    length: int
    head: str
    predictions: int  # of a tied head

    def parameters(self) -> dict[str, Any]:
        model = self.model
        outputs = {"tied": model.hidden, "span": 2, "class": IMAGE_CLASSES}[self.head]
        head = model.dense_shapes(model.hidden, outputs)
        return _shapes(model, len(self.branch_ipus) // 2, self.length) | {"head": head}

    def batch(self, rows: int) -> tuple[Any, ...]:
        """Return the shapes of the inputs, their lengths, the positions to predict, and the answers."""
        answers = {"tied": self.predictions, "span": 2, "class": 1}[self.head]
        answers = ShapeDtypeStruct((rows, answers), "int32")
        return *_input_shapes(self.model, rows, self.length, self.model.settings.pixels), answers, answers

    def loss(self, params: dict[str, Any], batch: tuple[Any, ...], key: jax.Array) -> jax.Array:
        inputs, lengths, positions, answers = batch
        model, tokens = self.model, params["tokens"]
        with virtual_graph(0):
            x = tokens[inputs] if model.vocab else self._pixels(inputs) @ tokens
            x = normalised(x + params["places"], params["norm"])
            penalty = _padding_penalty(x, lengths) if model.settings.mask == "padding" else None
        apply = model.layer_function()
        for number, layer in enumerate(params["layers"]):
            placed = zip(("attention", "feed_forward"), self.branch_ipus[2 * number :])
            for part, (ipu, names) in enumerate(itertools.groupby(placed, key=operator.itemgetter(1))):
                with virtual_graph(ipu):
                    own = Layer(**{name: getattr(layer, name) for name, _ in names})
                    x = apply(own, x, penalty, jax.random.fold_in(key, 2 * number + part))
        with virtual_graph(0 if self.head == "tied" else max(self.branch_ipus, default=0)):
            logits = self._logits(params, x, positions)
            chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), answers[..., None], -1)
            loss = -chosen.mean(dtype=jnp.float32)
            if model.settings.accuracy:  # a step has one result, so this joins it
                loss += 0 * jnp.mean(jnp.argmax(logits, -1) == answers)
            return loss

    def _pixels(self, inputs: jax.Array) -> jax.Array:
        if not self.model.settings.mixup:
            return inputs.astype(self.model.dtype)
        x = ((inputs / 255 - 0.5) / 0.25).astype(self.model.dtype)
        return 0.7 * x + 0.3 * jnp.roll(x, 1, 0)

    def _logits(self, params: dict[str, Any], x: jax.Array, positions: jax.Array) -> jax.Array:
        if self.head == "span":
            return dense(x, params["head"]).mT
        if self.head == "class":
            return dense(x[:, :1], params["head"])
        if self.predictions < self.length:
            x = jax.nn.gelu(dense(jax.vmap(lambda row, at: row[at])(x, positions), params["head"]))
        return x @ params["tokens"].T


def encoder(model: Transformer, layers: int, rows: int, length: int) -> Call:
    """Return the call that finds answer spans in tokens, or the class of an image's patches."""

    def predict(params: dict[str, Any], inputs: jax.Array, lengths: jax.Array) -> jax.Array:
        x = params["places"] + (params["tokens"][inputs] if model.vocab else inputs @ params["tokens"])
        penalty = _padding_penalty(x, lengths) if model.vocab else None
        for layer in params["layers"]:
            x = model.layer(layer, x, penalty)
        return normalised(x if model.vocab else x[:, :1], params["norm"]) @ params["head"]

    head = model.shape(model.hidden, 2 if model.vocab else IMAGE_CLASSES)
    params = _shapes(model, layers, length) | {"head": head}
    return predict, (params, *_input_shapes(model, rows, length, model.activation_dtype))


def cached_decoder(model: Transformer, layers_per_ipu: Sequence[int], rows: int, length: int) -> Call:
    """Return the call that decodes `length` tokens. Leading IPUs with no layer share the vocabulary."""
    holders = max(1, len(list(itertools.takewhile(operator.not_, layers_per_ipu))))
    words = -(-model.vocab // holders)
    ipus = branch_ipus(layers_per_ipu)[::2]

    def generate(params: dict[str, Any], first: jax.Array) -> jax.Array:
        def step(state: Any, place: jax.Array) -> Any:
            token, caches = state
            x, logits, updated = 0, [], []
            for ipu, table in enumerate(params["tokens"]):
                with virtual_graph(ipu):
                    holder, word = jnp.divmod(token, words)
                    x += jnp.where(holder[..., None] == ipu, table[word], 0)
            for ipu, layer, cache in zip(ipus, params["layers"], caches):
                with virtual_graph(ipu):
                    x, cache = _cached_layer(model, layer, jnp.asarray(x), cache, place)
                    updated.append(cache)
            for ipu, table in enumerate(params["tokens"]):
                with virtual_graph(ipu):
                    logits.append(jnp.einsum("bqh,vh->bqv", x, table))
            with virtual_graph(0):
                token = jnp.argmax(jnp.concatenate(logits, -1), -1)
            return (token, updated), token

        empty, shape = [], (rows, length, model.heads, model.head_dim)
        for ipu in ipus:
            with virtual_graph(ipu):
                empty.append([jnp.zeros(shape, model.activation_dtype) for _ in ("keys", "values")])
        return jax.lax.scan(step, (first, empty), jnp.arange(length))[1]

    params = {
        "tokens": [model.shape(words, model.hidden)] * holders,
        "layers": [model.layer_shapes()] * len(ipus),
    }
    return generate, (params, ShapeDtypeStruct((rows, 1), "int32"))


def language_model(
    model: Transformer, layers: int, encoder_layers: int = 0, tied_places: int = 0
) -> tuple[Callable[..., jax.Array], dict[str, Any]]:
    """Return the function from tokens to the logits of every position, and the shapes of its weights.

    An encoder reads the same tokens. GPT-2 learns `tied_places` positions, and ties its head.
    """
    decode, encode = (model.masked(mask).layer_function() for mask in ("causal", None))

    def logits(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
        x = params["tokens"][tokens]
        x = x + params["places"] if tied_places else x
        memory = x if encoder_layers else None
        for layer in params["encoder"]:
            memory = encode(layer, memory)
        for layer in params["layers"]:
            x = decode(layer, x, memory=memory)
        return normalised(x, params["norm"]) @ (params["tokens"].T if tied_places else params["head"])

    params = _shapes(model, layers, tied_places, cross_attention=encoder_layers > 0)
    params["encoder"] = [model.layer_shapes()] * encoder_layers
    params["head"] = None if tied_places else model.shape(model.hidden, model.vocab)
    return logits, params


def _cached_layer(model: Transformer, layer: Layer, x: jax.Array, cache: Any, place: jax.Array) -> Any:
    updated = []

    def remember(*projected: jax.Array) -> list[jax.Array]:
        for old, new in zip(cache, projected):
            updated.append(jax.lax.dynamic_update_slice_in_dim(old, new, place, 1))
        return updated

    penalty = penalty_of(jnp.arange(cache[0].shape[1]) > place, x.dtype)
    return model.layer(layer, x, penalty, recall=remember), updated


def _shapes(model: Transformer, layers: int, places: int, cross_attention: bool = False) -> dict[str, Any]:
    return {
        "tokens": model.shape(model.vocab or _PATCH_VALUES, model.hidden),
        "places": model.shape(places, model.hidden) if places else None,
        "norm": model.norm_shapes(),
        "layers": [model.layer_shapes(cross_attention)] * layers,
    }


def _input_shapes(model: Transformer, rows: int, length: int, pixel_dtype: str) -> tuple[Any, Any]:
    """Return the shapes of the tokens or patches, and of their lengths."""
    shape, dtype = ((length,), "int32") if model.vocab else ((length, _PATCH_VALUES), pixel_dtype)
    return ShapeDtypeStruct((rows, *shape), dtype), ShapeDtypeStruct((rows,), "int32")


def _padding_penalty(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return penalty_of(jnp.arange(x.shape[1]) >= lengths.reshape(-1, 1, 1, 1), x.dtype)
