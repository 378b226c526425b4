"""Two primitives by which `batch_norm` tells the fuser what a jaxpr cannot show."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxdnn.engines.partitioning import is_partitioned

activation_p = Primitive("jaxdnn_activation")
pivot_p = Primitive("jaxdnn_pivot")

_PIVOT_SAMPLES = 64


def as_activation(x: jax.Array, channel_axis: int) -> jax.Array:
    """x itself. Work on it and on its gradient goes to our kernels, with no convolution near."""
    return activation_p.bind(x, axis=channel_axis)


def pivot(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A constant near x's mean over `axes`, for sums of squares to be taken around.

    Results must depend on it only through rounding: the fuser may put zero in its place.
    """
    x = lax.stop_gradient(x)
    spec = jax.typeof(x).sharding.spec
    # Neither explicit sharding nor a symbolic size allows a strided slice.
    if any(spec[axis] for axis in axes[1:]) or any(map(jax.export.is_symbolic_dim, x.shape)):
        return x.astype(_wide(x.dtype)).mean(axes, keepdims=True)
    return pivot_p.bind(x, axes=axes)


def mean_of_samples(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    """Reads a few evenly spread elements, and adds them in a fixed order."""
    starts, limits, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    wanted = _PIVOT_SAMPLES
    for done, axis in enumerate(sorted(axes, key=lambda axis: x.shape[axis])):
        share = math.ceil(wanted ** (1 / (len(axes) - done)) - 1e-9)
        count = min(x.shape[axis], 1 << (share - 1).bit_length())
        count = 1 << count.bit_length() - 1
        steps[axis] = x.shape[axis] // count
        starts[axis] = steps[axis] // 2
        limits[axis] = starts[axis] + (count - 1) * steps[axis] + 1
        wanted = max(1, wanted // count)
    means = lax.slice(x, starts, limits, steps).astype(_wide(x.dtype))
    for axis in axes:
        while means.shape[axis] > 1:
            low, high = jnp.split(means / 2, 2, axis)
            means = low + high
    return jnp.where(jnp.isfinite(means), means, 0)


def _mean_of_all_shards(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    """Slices leave the first axis whole, so that a sharded batch stays where it is."""
    return (mean_of_samples(x, axes=axes[1:]) / x.shape[axes[0]]).sum(axes[0], keepdims=True)


def _lower_pivot(context: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
    is_sharded = is_partitioned(context) or any(context.avals_in[0].sharding.spec)
    mean = _mean_of_all_shards if axes and is_sharded else mean_of_samples
    return mlir.lower_fun(mean, multiple_results=False)(context, x, axes=axes)


def _wide(dtype: Any) -> Any:
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def _pivot_aval(x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    spec = jax.P(*(None if axis in axes else each for axis, each in enumerate(x.sharding.spec)))
    sharding = x.sharding.update(spec=spec)
    return x.update(shape=shape, dtype=_wide(x.dtype), weak_type=False, sharding=sharding)


def _batch_activation(operands: Any, mapped: Any, *, axis: int) -> tuple[jax.Array, int]:
    return as_activation(operands[0], axis + (mapped[0] <= axis)), mapped[0]


def _batch_pivot(operands: Any, mapped: Any, *, axes: tuple[int, ...]) -> tuple[jax.Array, int]:
    moved = tuple(axis + (mapped[0] <= axis) for axis in axes)
    return pivot_p.bind(operands[0], axes=moved), mapped[0]


activation_p.def_impl(lambda x, *, axis: x)
activation_p.def_abstract_eval(lambda x, *, axis: x)
ad.deflinear2(activation_p, lambda cotangent, _, *, axis: [as_activation(cotangent, axis)])
batching.primitive_batchers[activation_p] = _batch_activation
mlir.register_lowering(activation_p, lambda _, x, *, axis: [x])

pivot_p.def_impl(functools.partial(xla.apply_primitive, pivot_p))
pivot_p.def_abstract_eval(_pivot_aval)
batching.primitive_batchers[pivot_p] = _batch_pivot
mlir.register_lowering(pivot_p, _lower_pivot)
