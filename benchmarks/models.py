"""Well-known convnets in plain Flax linen, with no mention of jaxdnn.

The classifiers follow torchvision's definitions, with channels last. Parameters are float32, and
`dtype` is the type computed in.
"""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Network(nn.Module):
    classes: int = 1000
    dtype: DTypeLike = jnp.bfloat16

    @nn.nowrap
    def conv_norm(
        self,
        x: jax.Array,
        train: bool,
        channels: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        norm_name: str | None = None,
    ) -> jax.Array:
        x = nn.Conv(
            channels,
            (size,) * (x.ndim - 2),
            stride,
            padding=size // 2,
            feature_group_count=groups,
            use_bias=False,
            dtype=self.dtype,
        )(x)
        return nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype, name=norm_name)(x)


class ResNet(Network):
    """ResNet-50 by default. With groups, a ResNeXt."""

    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    inner_width: int = 64  # of the first stage's 3x3 layers
    groups: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(self.conv_norm(x, train, self.width, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            inner, outer = self.inner_width << stage, 4 * self.width << stage
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                y = nn.relu(self.conv_norm(x, train, inner))
                y = nn.relu(self.conv_norm(y, train, inner, 3, stride, self.groups))
                y = self.conv_norm(y, train, outer, norm_name=f"BranchNorm_{stage}_{block}")
                if block == 0:
                    x = self.conv_norm(x, train, outer, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))


class MobileNetV2(Network):
    # Each stage's expansion, channels, blocks and stride.
    stages: tuple[tuple[int, int, int, int], ...] = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )
    width: int = 32
    head_width: int = 1280

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu6(self.conv_norm(x, train, self.width, 3, 2))
        for expansion, channels, depth, first_stride in self.stages:
            for block in range(depth):
                inner = expansion * x.shape[-1]
                stride = first_stride if block == 0 else 1
                y = nn.relu6(self.conv_norm(x, train, inner)) if expansion > 1 else x
                y = nn.relu6(self.conv_norm(y, train, inner, 3, stride, groups=inner))
                y = self.conv_norm(y, train, channels)
                x = y if block == 0 else x + y
        x = nn.relu6(self.conv_norm(x, train, self.head_width))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))


class LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("layer_scale", nn.initializers.constant(1e-6), x.shape[-1:])
        return scale.astype(x.dtype) * x


class ConvNeXt(Network):
    """ConvNeXt-T by default."""

    depths: tuple[int, ...] = (3, 3, 9, 3)
    width: int = 96

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        conv = functools.partial(nn.Conv, dtype=self.dtype)
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        x = norm()(conv(self.width, (4, 4), 4, "VALID")(x))
        for stage, depth in enumerate(self.depths):
            channels = self.width << stage
            if stage > 0:
                x = conv(channels, (2, 2), 2, "VALID")(norm()(x))
            for _ in range(depth):
                y = norm()(conv(channels, (7, 7), padding=3, feature_group_count=channels)(x))
                y = nn.gelu(dense(4 * channels)(y), approximate=False)
                x += LayerScale()(dense(channels)(y))
        return dense(self.classes)(norm()(x.mean((1, 2))))


class UNet3D(Network):
    classes: int = 4
    levels: int = 4
    width: int = 32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def two_units(x: jax.Array, channels: int, stride: int = 1) -> jax.Array:
            x = nn.relu(self.conv_norm(x, train, channels, 3, stride))
            return nn.relu(self.conv_norm(x, train, channels, 3))

        x = two_units(x, self.width)
        skips = []
        for level in range(1, self.levels):
            skips.append(x)
            x = two_units(x, self.width << level, stride=2)
        for skip in reversed(skips):
            channels = skip.shape[-1]
            x = nn.ConvTranspose(channels, (2, 2, 2), (2, 2, 2), dtype=self.dtype)(x)
            x = two_units(jnp.concatenate([x, skip], axis=-1), channels)
        return nn.Conv(self.classes, (1, 1, 1), dtype=self.dtype)(x)


@dataclasses.dataclass(frozen=True)
class Case:
    """A model and the shape of the batches that it is fed."""

    model: Network
    input_shape: tuple[int, ...]

    def with_batch(self, size: int) -> "Case":
        return Case(self.model, (size, *self.input_shape[1:]))

    def with_dtype(self, dtype: DTypeLike) -> "Case":
        return Case(self.model.clone(dtype=dtype), self.input_shape)


_IMAGES, _TINY_IMAGES = (256, 224, 224, 3), (4, 32, 32, 3)

CASES = {
    "resnet50": Case(ResNet(), _IMAGES),
    "resnext50": Case(ResNet(inner_width=128, groups=32), _IMAGES),
    "mobilenetv2": Case(MobileNetV2(), _IMAGES),
    "convnext_t": Case(ConvNeXt(), _IMAGES),
    "unet3d": Case(UNet3D(), (2, 128, 128, 128, 1)),
}

# Each kind of layer of its namesake, in a size for tests.
TINY_CASES = {
    "resnet50": Case(ResNet(10, depths=(2, 1), width=8, inner_width=8), _TINY_IMAGES),
    "resnext50": Case(ResNet(10, depths=(1, 1), width=8, inner_width=16, groups=4), _TINY_IMAGES),
    "mobilenetv2": Case(
        MobileNetV2(10, stages=((1, 8, 1, 1), (2, 16, 2, 2)), width=8, head_width=32), _TINY_IMAGES
    ),
    "convnext_t": Case(ConvNeXt(10, depths=(1, 1), width=8), _TINY_IMAGES),
    "unet3d": Case(UNet3D(levels=2, width=8), (2, 8, 8, 8, 1)),
}
