"""The xla engine's convolutions: each role as the `lax` convolution that `jax.grad` would write."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdnn.problems.conv import Conv, ConvProblem, Role

Padding = Sequence[tuple[int, int]]


def xla_conv(
    problem: ConvProblem, first: jax.Array, second: jax.Array, precision: lax.PrecisionLike
) -> jax.Array:
    """Runs a problem that is neither fused nor empty."""
    sum_dtype = problem.out_dtype
    if jnp.issubdtype(problem.dtype, jnp.inexact):  # lax widens a result but does not narrow it
        with jax.numpy_dtype_promotion("standard"):
            sum_dtype = jnp.promote_types(problem.dtype, problem.out_dtype)
    result = _ROLES[problem.role](
        problem.conv, first, second, precision=precision, preferred_element_type=sum_dtype
    )
    return result.astype(problem.out_dtype)


def move_groups(array: jax.Array, groups: int, source: int, target: int) -> jax.Array:
    """Takes the groups that are outermost in axis `source`, and makes them so in axis `target`."""
    if groups == 1:
        return array
    shape = list(array.shape)
    shape[source] //= groups
    split = array.reshape(*shape[:source], groups, *shape[source:])
    shape[target] *= groups
    return jnp.moveaxis(split, source, target).reshape(shape)


def swap_channels(axes: Sequence[int]) -> tuple[int, ...]:
    """Exchanges the roles of the two axes that are not spatial."""
    return (axes[1], axes[0], *axes[2:])


def _fprop(conv: Conv, x: jax.Array, w: jax.Array, /, **options: Any) -> jax.Array:
    if conv.groups_on_w_input:
        w = move_groups(w, conv.groups, conv.w_axes[1], conv.w_axes[0])
    return _convolution(
        x,
        lax.rev(w, conv.w_axes[2:]) if conv.flip else w,
        conv.padding,
        (1,) * len(conv.stride),
        lax.ConvDimensionNumbers(conv.x_axes, conv.w_axes, conv.y_axes),
        window_strides=conv.stride,
        rhs_dilation=conv.dilation,
        feature_group_count=conv.groups,
        **options,
    )


def _dgrad(conv: Conv, dy: jax.Array, w: jax.Array, /, **options: Any) -> jax.Array:
    if not conv.groups_on_w_input:
        w = move_groups(w, conv.groups, conv.w_axes[0], conv.w_axes[1])
    reaches = (
        (taps - 1) * step for taps, step in zip(conv.filter_size, conv.dilation, strict=True)
    )
    padding = [
        (reach - low, reach - high)
        for reach, (low, high) in zip(reaches, _padding_read(conv), strict=True)
    ]
    return _convolution(
        dy,
        w if conv.flip else lax.rev(w, conv.w_axes[2:]),
        padding,
        conv.stride,
        lax.ConvDimensionNumbers(conv.y_axes, swap_channels(conv.w_axes), conv.x_axes),
        window_strides=(1,) * len(conv.stride),
        rhs_dilation=conv.dilation,
        feature_group_count=conv.groups,
        **options,
    )


def _wgrad(conv: Conv, dy: jax.Array, x: jax.Array, /, **options: Any) -> jax.Array:
    dw = _convolution(
        x,
        dy,
        _padding_read(conv),
        (1,) * len(conv.stride),
        lax.ConvDimensionNumbers(*map(swap_channels, (conv.x_axes, conv.y_axes, conv.w_axes))),
        window_strides=conv.dilation,
        rhs_dilation=conv.stride,
        batch_group_count=conv.groups,
        **options,
    )
    if conv.groups_on_w_input:
        dw = move_groups(dw, conv.groups, conv.w_axes[0], conv.w_axes[1])
    return lax.rev(dw, conv.w_axes[2:]) if conv.flip else dw


_ROLES: dict[Role, Callable[..., jax.Array]] = {
    Role.FPROP: _fprop,
    Role.DGRAD: _dgrad,
    Role.WGRAD: _wgrad,
}


def _padding_read(conv: Conv) -> Padding:
    """The padding that ends exactly where the last window does."""
    padding = []
    for axis, (low, _) in enumerate(conv.padding):
        last = (conv.out_size[axis] - 1) * conv.stride[axis]
        last += (conv.filter_size[axis] - 1) * conv.dilation[axis]
        padding.append((low, last + 1 - low - conv.in_size[axis]))
    return padding


def _convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    padding: Padding,
    lhs_dilation: Sequence[int],
    axes: lax.ConvDimensionNumbers,
    **options: Any,
) -> jax.Array:
    convolve: Callable[..., jax.Array] = functools.partial(
        lax.conv_general_dilated, dimension_numbers=axes, **options
    )
    as_given = functools.partial(convolve, padding=padding, lhs_dilation=lhs_dilation)
    if all(low >= 0 and high >= 0 for low, high in padding):
        return as_given(lhs, rhs)

    def padded_first(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        config = [(0, 0, 0)] * lhs.ndim
        for axis, (low, high), step in zip(axes.lhs_spec[2:], padding, lhs_dilation, strict=True):
            config[axis] = (low, high, step - 1)
        return convolve(lax.pad(lhs, jnp.zeros((), lhs.dtype), config), rhs, padding="VALID")

    # XLA's CPU convolution gives wrong results for negative padding.
    return lax.platform_dependent(lhs, rhs, cpu=padded_first, default=as_given)
