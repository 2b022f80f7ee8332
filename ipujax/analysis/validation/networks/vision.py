"""U-Net, Swin and EfficientNet, in the configurations of graphcore/examples."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from einops import rearrange
from jax import ShapeDtypeStruct

from ipujax.analysis.validation.networks.layers import IMAGE_CLASSES, Network, Shapes

_WINDOW = 7  # the side of Swin's
_DROP_PATH = 0.2  # in the last block, from 0 in the first


class UNet(Network):
    """U-Net (Ronneberger et al., 2015), whose convolutions have no padding. Each level is one block."""

    title = "U-Net"
    optimizer = optax.sgd(2.4e-3, momentum=0.99, accumulator_dtype="float16")
    optimizer_dtype = "float16"

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        return tuple(
            ShapeDtypeStruct((samples, *shape), self.dtype) for shape in [(572, 572, 1), (388, 388, 2)]
        )

    @nn.compact
    def __call__(self, x: jax.Array, masks: jax.Array) -> jax.Array:
        skips = []
        for block, (width, margin) in enumerate([(64, 88), (128, 40), (256, 16), (512, 4)]):
            with self.on_ipu_of(block):
                x = self._level(x, width)
                skips.append(x[:, margin:-margin, margin:-margin])  # so that less crosses the links
                x = nn.max_pool(x, (2, 2), (2, 2))
        with self.on_ipu_of(4):
            x = nn.relu(self.up_conv(self.dropout(self._level(x, 1024), 0.5), 512))
        for block, skip in enumerate(reversed(skips), 5):
            with self.on_ipu_of(block):
                width = skip.shape[-1]
                x = self._level(jnp.concatenate([x, skip], -1), width)
                if skip is not skips[0]:
                    x = nn.relu(self.up_conv(x, width // 2))
        with self.on_ipu_of(8):
            logits, masks = (
                rearrange(a, "b h w c -> b (h w) c").astype(float) for a in (self.conv(x, 2), masks)
            )
            chances = nn.softmax(logits)
            dice = 2 * jnp.sum(chances * masks, 1) / jnp.sum(jnp.square(chances) + jnp.square(masks), 1)
            return optax.softmax_cross_entropy(logits, masks).mean() + 1 - dice.mean()

    @nn.nowrap
    def _level(self, x: jax.Array, width: int) -> jax.Array:
        x = nn.relu(self.conv(x, width, 3, padding="VALID"))
        return nn.relu(self.conv(x, width, 3, padding="VALID"))


class Swin(Network):
    """The Swin transformer (Liu et al., 2021), with each window padded to `window_tokens`.

    The host mixes the images and their targets. The vendor's own layouts of windows are left out.
    """

    title = "Swin"
    optimizer = optax.chain(optax.clip_by_global_norm(5.0), optax.adamw(1e-3, mu_dtype="float16"))

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        side = self.row.count("size")
        images = ShapeDtypeStruct((samples, side, side, 3), self.dtype)
        return images, ShapeDtypeStruct((samples, IMAGE_CLASSES), "float32")

    @nn.compact
    def __call__(self, images: jax.Array, targets: jax.Array) -> jax.Array:
        depths = self.row.counts("depths")
        blocks, starts = sum(depths), [0, *itertools.accumulate(depths)]
        with self.on_ipu_of(0):
            x = self.layer_norm(self.conv(images, self.row.count("width"), 4, 4))
        for first, stop in itertools.pairwise(starts):
            for block in range(first, stop):
                with self.on_ipu_of(block):
                    is_shifted = (block - first) % 2 == 1 and x.shape[1] > _WINDOW
                    x = self._block(x, _WINDOW // 2 if is_shifted else 0, _DROP_PATH * block / (blocks - 1))
            if stop < blocks:
                with self.on_ipu_of(stop - 1):
                    x = rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=2, j=2)
                    x = self.dense(self.layer_norm(x), x.shape[-1] // 2, bias=False)
        with self.on_ipu_of(blocks - 1):
            logits = self.dense(self.layer_norm(x).mean((1, 2)), IMAGE_CLASSES)
            return optax.softmax_cross_entropy(logits.astype(jnp.float32), targets).mean()

    @nn.nowrap
    def _block(self, x: jax.Array, shift: int, drop_rate: float) -> jax.Array:
        width = x.shape[-1]
        normed = self.layer_norm(x)
        if shift:
            attended = jnp.roll(self._attended(jnp.roll(normed, -shift, (1, 2)), shift), shift, (1, 2))
        else:
            attended = self._attended(normed, 0)
        x += self.drop_path(attended, drop_rate)
        return x + self.drop_path(
            self.dense(nn.gelu(self.dense(self.layer_norm(x), 4 * width)), width), drop_rate
        )

    @nn.nowrap
    def _attended(self, x: jax.Array, shift: int) -> jax.Array:
        _, side, _, width = x.shape
        heads, tokens = width // 32, _WINDOW**2
        padding = 0, self.row.count("window_tokens", tokens) - tokens
        windows = jnp.pad(_in_windows(x), ((0, 0), (0, 0), padding, (0, 0)))
        projected = self.dense(windows, 3 * width)
        query, key, value = rearrange(projected, "b n t (three h d) -> three b n t h d", three=3, h=heads)

        places = np.indices((_WINDOW, _WINDOW)).reshape(2, -1, 1)
        distances = np.ravel_multi_index(places - places.mT + _WINDOW - 1, (2 * _WINDOW - 1,) * 2)
        bias = rearrange(self.weights((2 * _WINDOW - 1) ** 2, heads)[distances], "q k h -> h q k")
        scores = jnp.einsum("bnqhd,bnkhd->bnhqk", query * 32**-0.5, key)
        scores += jnp.pad(bias, ((0, 0), padding, padding))
        scores += _window_penalty(side, shift, padding).astype(x.dtype)[:, None]

        mixed = jnp.einsum("bnhqk,bnkhd->bnqhd", nn.softmax(scores), value).reshape(windows.shape)
        mixed = self.dense(mixed, width)[:, :, :tokens]
        return rearrange(mixed, "b (y x) (i j) c -> b (y i) (x j) c", y=side // _WINDOW, i=_WINDOW)


def _in_windows(images: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    return rearrange(images, "b (y i) (x j) c -> b (y x) (i j) c", i=_WINDOW, j=_WINDOW)


def _window_penalty(side: int, shift: int, padding: tuple[int, int]) -> np.ndarray:
    """Return what keeps each window's tokens from its padding, and from pixels that a shift wrapped round."""
    is_wrapped = np.indices((side, side) if shift else (_WINDOW, _WINDOW)) >= side - shift
    origins = _in_windows((2 * is_wrapped[0] + is_wrapped[1])[None, ..., None])[0]
    return np.pad(-100.0 * (origins != origins.mT), ((0, 0), padding, padding), constant_values=-100)


class EfficientNet(Network):
    """Graphcore's EfficientNet-B4 (Masters et al., 2021): groups of 16 channels, expansion 4 and group norm.

    Mixup and cutmix run on the IPU. Cutmix's box has one size, and the accuracy is left out.
    """

    title = "EfficientNet"
    optimizer = optax.lars(1.0, weight_decay=2.5e-6, momentum=0.885)
    optimizer_dtype = "float16"  # assumed

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        side = self.row.count("size")
        return (
            ShapeDtypeStruct((samples, side, side, 3), "uint8"),
            ShapeDtypeStruct((samples,), "int32"),
            ShapeDtypeStruct((samples,), self.dtype),
        )

    @nn.compact
    def __call__(self, images: jax.Array, labels: jax.Array, own_shares: jax.Array) -> jax.Array:
        depths = self.row.counts("depths")
        # For each level: its width, the side of its kernels, and the stride of its first block.
        levels = (24, 3, 1), (32, 3, 2), (56, 5, 2), (112, 3, 2), (160, 5, 1), (272, 5, 2), (448, 3, 1)
        if len(depths) != len(levels):
            raise self.row.error("depths", f"{len(levels)} numbers")
        with self.on_ipu_of(0):
            x = self._swished(self._augmented(images, own_shares), self.row.count("width"), 3, 2)
        blocks = [(level, repeat) for level, depth in enumerate(depths) for repeat in range(depth)]
        for block, (level, repeat) in enumerate(blocks):
            width, side, stride = levels[level]
            with self.on_ipu_of(block):
                branch = self._inverted_bottleneck(x, width, side, 1 if repeat else stride, expands=level > 0)
                x = x + self.drop_path(branch, _DROP_PATH * block / len(blocks)) if repeat else branch
        with self.on_ipu_of(len(blocks)):
            logits = self.dense(self.dropout(self._swished(x, 1792).mean((1, 2)), 0.4), IMAGE_CLASSES)
            targets = _mixed(
                optax.smooth_labels(nn.one_hot(labels, IMAGE_CLASSES, dtype=x.dtype), 0.1), own_shares
            )
            targets += 0.16 * (jnp.roll(targets, 2, 0) - targets)  # the share of cutmix's box
            return optax.softmax_cross_entropy(logits, targets).mean()

    @nn.nowrap
    def _augmented(self, images: jax.Array, own_shares: jax.Array) -> jax.Array:
        means, scales = np.array([[124, 116, 104], [1 / 58, 1 / 57, 1 / 57]], self.dtype)  # ImageNet's
        x, side = _mixed((images.astype(self.dtype) - means) * scales, own_shares), images.shape[1]
        corner = jax.random.uniform(self.make_rng("dropout"), (2, 1), maxval=0.6)
        rows, columns = abs(jnp.arange(side) / side - corner - 0.2) < 0.2
        return jnp.where(rows[:, None, None] & columns[:, None], jnp.roll(x, 2, 0), x)

    @nn.nowrap
    def _swished(
        self, x: jax.Array, width: int, side: int = 1, stride: int = 1, groups: int = 1
    ) -> jax.Array:
        x = self.conv(x, width, side, stride, feature_group_count=groups, use_bias=False)
        return nn.silu(self.group_norm(x, 4))

    @nn.nowrap
    def _inverted_bottleneck(
        self, x: jax.Array, width: int, side: int, stride: int, expands: bool
    ) -> jax.Array:
        channels = x.shape[-1]
        x = self._swished(x, 4 * channels) if expands else x
        inner = x.shape[-1]
        x = self._swished(x, inner, side, stride, groups=max(1, inner // 16))
        squeezed = nn.silu(self.dense(x.mean((1, 2)), channels // 4))
        x *= nn.sigmoid(self.dense(squeezed, inner))[:, None, None]
        return self.group_norm(self.conv(x, width, use_bias=False), 4)


def _mixed(x: jax.Array, own_shares: jax.Array) -> jax.Array:
    """Blend each sample with the one before it."""
    own_shares = jnp.expand_dims(own_shares, range(1, x.ndim))
    return own_shares * x + (1 - own_shares) * jnp.roll(x, 1, 0)
