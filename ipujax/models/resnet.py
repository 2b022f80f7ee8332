"""ResNet-50 v1.5: He et al., 2016, with each stride moved to the 3 × 3 convolution as in MLPerf."""

from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from ipujax.models.registry import Family, register

if TYPE_CHECKING:
    from ipujax.train import RunConfig

_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # (width, blocks)


class _ConvNorm(nn.Module):
    features: int
    size: int
    stride: int
    dtype: DTypeLike
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(
            self.features,
            (self.size, self.size),
            self.stride,
            padding=self.size // 2,
            use_bias=False,
            kernel_init=nn.initializers.he_normal(),
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            name="conv",
        )(x)
        return nn.BatchNorm(
            not train, momentum=0.9, dtype=self.dtype, param_dtype=self.param_dtype, name="norm"
        )(x)


class _Bottleneck(nn.Module):
    width: int
    stride: int
    dtype: DTypeLike
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def conv(y: jax.Array, features: int, size: int, stride: int, name: str) -> jax.Array:
            return _ConvNorm(features, size, stride, self.dtype, self.param_dtype, name=name)(y, train)

        y = nn.relu(conv(x, self.width, 1, 1, "reduce"))
        y = nn.relu(conv(y, self.width, 3, self.stride, "spatial"))
        y = conv(y, 4 * self.width, 1, 1, "expand")
        return nn.relu(y + (x if x.shape == y.shape else conv(x, 4 * self.width, 1, self.stride, "shortcut")))


class ResNet50(nn.Module):
    """This network maps images `[rows, height, width, 3]` to logits.

    Training needs `mutable=["batch_stats"]`. The sixteen bottleneck blocks are `layer_0` to `layer_15`.
    """

    classes: int = 1000
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu(_ConvNorm(64, 7, 2, self.dtype, self.param_dtype, name="stem")(images, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))  # pyright: ignore[reportArgumentType]
        blocks = [
            (width, 2 if i == 0 and width > 64 else 1) for width, count in _STAGES for i in range(count)
        ]
        for i, (width, stride) in enumerate(blocks):
            x = _Bottleneck(width, stride, self.dtype, self.param_dtype, name=f"layer_{i}")(x, train)
        return nn.Dense(self.classes, dtype=self.dtype, param_dtype=self.param_dtype, name="head")(
            x.mean((1, 2))
        )


class _OnBatches(ResNet50):
    """This is the same network on a run's batch, whose `images` are bytes."""

    def __call__(self, batch: Any, train: bool = False) -> jax.Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().__call__(batch["images"].astype(self.dtype) / 255, train)


class _ResNetFamily(Family):
    def build(self, config: "RunConfig") -> nn.Module:
        return _OnBatches(config.need("outputs"), self.dtype(config))


register(
    _ResNetFamily(
        name="ResNet", inputs="image", tasks=("classification",), presets={"resnet50": {"outputs": 1000}}
    )
)
