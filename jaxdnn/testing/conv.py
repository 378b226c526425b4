"""The convolution's definition in float64 NumPy, one filter tap at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxdnn.problems.conv import Conv, ConvProblem, Role
from jaxdnn.problems.tensor import Activation
from jaxdnn.testing.accuracy import widen

Window = tuple[Any, ...]


def conv_reference(conv: Conv, role: Role, first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """fprop(x, w), dgrad(dy, w) or wgrad(dy, x).

    Padding is skipped and not multiplied, so a NaN reaches only the results that depend on it.
    """
    a, b = widen(first), widen(second)
    *shapes, result_shape = conv.shapes(role)
    if [a.shape, b.shape] != shapes:
        raise ValueError(f"{role.value} takes shapes {shapes}, got {[a.shape, b.shape]}.")
    result = np.zeros(result_shape, np.result_type(a, b))
    x, w, y = {Role.FPROP: (a, b, result), Role.DGRAD: (result, b, a), Role.WGRAD: (b, result, a)}[
        role
    ]
    x, y = _by_group(x, conv.x, conv.groups), _by_group(y, conv.y, conv.groups)
    w = _filter_by_group(w, conv)
    with np.errstate(invalid="ignore"):
        for windows in _taps(conv):
            xs, ws, ys = (array[window] for array, window in zip((x, w, y), windows, strict=True))
            if role is Role.FPROP:
                ys += (_rows(xs) @ ws.mT).reshape(ys.shape)
            elif role is Role.DGRAD:
                xs += (_rows(ys) @ ws).reshape(xs.shape)
            else:
                ws += _rows(ys).mT @ _rows(xs)
    return result


def random_operands(problem: ConvProblem, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal operands, rounded to the problem's type."""
    generator = np.random.default_rng(seed)
    first, second = (
        generator.standard_normal(shape, np.float32).astype(problem.dtype)
        for shape in problem.conv.shapes(problem.role)[:2]
    )
    return first, second


def _by_group(array: np.ndarray, tensor: Activation, groups: int) -> np.ndarray:
    """A view as (group, batch, *spatial, channel)."""
    shape = (tensor.batch, *tensor.size, groups, tensor.channels // groups)
    return np.moveaxis(array.transpose(tensor.channels_last).reshape(shape), -2, 0)


def _filter_by_group(array: np.ndarray, conv: Conv) -> np.ndarray:
    """A view as (group, out channel, in channel, *taps), with any flip undone."""
    groups, k, c = conv.groups, conv.group_out_channels, conv.group_in_channels
    w = array.transpose(conv.w_axes)
    if conv.groups_on_w_input:
        w = w.reshape(k, groups, c, *conv.filter_size).swapaxes(0, 1)
    else:
        w = w.reshape(groups, k, c, *conv.filter_size)
    return np.flip(w, tuple(range(3, w.ndim))) if conv.flip else w


def _rows(view: np.ndarray) -> np.ndarray:
    return view.reshape(view.shape[0], np.prod(view.shape[1:-1]), view.shape[-1])


def _taps(conv: Conv) -> Iterator[tuple[Window, Window, Window]]:
    """For each tap that touches x, the parts of x, w and y that it joins."""
    out_size = conv.out_size
    for tap in np.ndindex(conv.filter_size):
        x_window, y_window = [], []
        for axis, r in enumerate(tap):
            stride = conv.stride[axis]
            reads = np.arange(out_size[axis]) * stride + r * conv.dilation[axis]
            reads -= conv.padding[axis][0]
            (inside,) = np.nonzero((reads >= 0) & (reads < conv.in_size[axis]))
            if not inside.size:
                break
            x_window.append(slice(reads[inside[0]], reads[inside[-1]] + 1, stride))
            y_window.append(slice(inside[0], inside[-1] + 1))
        else:
            yield (..., *x_window, slice(None)), (..., *tap), (..., *y_window, slice(None))
