"""Reads any `lax` convolution as one of the three roles."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdnn.engines.xla_conv import move_groups, swap_channels
from jaxdnn.ops.conv import Precisions, allows_tf32, convolve, is_empty
from jaxdnn.problems.conv import Conv, ConvProblem, Role

Ints = tuple[int, ...]

# No layer has a filter this large unless its output is larger still.
_MOST_FILTER_TAPS = 1024
_USUAL_FILTER_TAPS = 256


@dataclasses.dataclass(frozen=True)
class Translation:
    """A problem, and the steps around it that a few rare convolutions need."""

    problem: ConvProblem
    precision: Precisions
    swapped: bool = False  # the problem's operands are (rhs, lhs)
    lhs_regrouping: tuple[int, int, int] | None = None  # the arguments of `move_groups`
    lhs_interior: Ints | None = None  # zeros to insert along each array axis
    rhs_reversal: Ints | None = None
    result_strides: Ints | None = None

    @property
    def is_direct(self) -> bool:
        """Whether a solver can take `problem` on lax's operands, and gives lax's result."""
        steps = (self.lhs_regrouping, self.lhs_interior, self.rhs_reversal, self.result_strides)
        conv = self.problem.conv
        return not any(steps) and bool(conv.in_size) and not is_empty(conv)

    def apply(self, lhs: jax.Array, rhs: jax.Array, engine: str | None = None) -> jax.Array:
        if self.lhs_regrouping:
            lhs = move_groups(lhs, *self.lhs_regrouping)
        if self.lhs_interior:
            lhs = lax.pad(lhs, jnp.zeros((), lhs.dtype), [(0, 0, n) for n in self.lhs_interior])
        if self.rhs_reversal:
            rhs = lax.rev(rhs, self.rhs_reversal)
        first, second = (rhs, lhs) if self.swapped else (lhs, rhs)
        result = convolve(self.problem, first, second, engine, self.precision)
        if self.result_strides:
            result = lax.slice(result, (0,) * result.ndim, result.shape, self.result_strides)
        return result


def from_lax(
    lhs: Any, rhs: Any, params: Mapping[str, Any], *, rhs_reversed: bool = False
) -> Translation:
    """Translates a valid `conv_general_dilated_p` equation, leaving `out_sharding` to the caller.

    Only the operands' `shape` and `dtype` are read. With `rhs_reversed`, the equation reads
    `lax.rev` of rhs along all its spatial axes, and the translation takes rhs as it was before.
    """
    call = _LaxConv.read(lhs.shape, rhs.shape, params)
    dtype = np.dtype(lhs.dtype)
    preferred = params["preferred_element_type"]
    out_dtype = dtype if preferred is None else np.dtype(preferred)
    precision = params["precision"]
    if not isinstance(precision, tuple):  # lax's convolutions ignore dot algorithms
        precision = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)

    def translation(role: Role, conv: Conv, **steps: Any) -> Translation:
        # Equal work gets equal descriptors, and so shares a kernel.
        conv = dataclasses.replace(
            conv,
            flip=conv.flip and conv.taps > 1,
            groups_on_w_input=conv.groups_on_w_input and conv.groups > 1,
        )
        problem = ConvProblem(role, conv, dtype, out_dtype, allows_tf32(dtype, precision))
        return Translation(problem, precision, **steps)

    if call.is_weight_gradient:
        conv, steps = _as_wgrad(call)
        reversal = call.rhs_axes[2:] if rhs_reversed else None
        return translation(Role.WGRAD, conv, rhs_reversal=reversal, **steps)
    if not _exceeds_one(call.lhs_dilation):
        return translation(Role.FPROP, _as_fprop(call, rhs_reversed))
    strides = _per_array_axis(call.stride, call.out_axes, 1) if _exceeds_one(call.stride) else None
    dense = dataclasses.replace(call, stride=(1,) * len(call.stride))
    return translation(Role.DGRAD, _as_dgrad(dense, rhs_reversed), result_strides=strides)


@dataclasses.dataclass(frozen=True)
class _LaxConv:
    lhs_batch: int
    lhs_features: int
    out_features: int
    lhs_size: Ints
    rhs_size: Ints
    stride: Ints
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Ints
    rhs_dilation: Ints
    lhs_axes: Ints
    rhs_axes: Ints
    out_axes: Ints
    feature_groups: int
    batch_groups: int

    @staticmethod
    def read(lhs_shape: Ints, rhs_shape: Ints, params: Mapping[str, Any]) -> "_LaxConv":
        lhs_axes, rhs_axes, out_axes = map(_ints, params["dimension_numbers"])
        lhs = _ints([lhs_shape[axis] for axis in lhs_axes])
        rhs = _ints([rhs_shape[axis] for axis in rhs_axes])
        return _LaxConv(
            lhs_batch=lhs[0],
            lhs_features=lhs[1],
            out_features=rhs[0],
            lhs_size=lhs[2:],
            rhs_size=rhs[2:],
            stride=_ints(params["window_strides"]),
            padding=tuple((int(low), int(high)) for low, high in params["padding"]),
            lhs_dilation=_ints(params["lhs_dilation"]),
            rhs_dilation=_ints(params["rhs_dilation"]),
            lhs_axes=lhs_axes,
            rhs_axes=rhs_axes,
            out_axes=out_axes,
            feature_groups=int(params["feature_group_count"]),
            batch_groups=int(params["batch_group_count"]),
        )

    @property
    def image(self) -> Ints:
        return _dilated(self.lhs_size, self.lhs_dilation)

    @property
    def window(self) -> Ints:
        return _dilated(self.rhs_size, self.rhs_dilation)

    @property
    def lows(self) -> Ints:
        return tuple(low for low, _ in self.padding)

    @property
    def out_size(self) -> Ints:
        axes = zip(self.image, self.padding, self.window, self.stride, strict=True)
        return tuple(
            max(0, (image + low + high - window) // stride + 1) if image + low + high else 0
            for image, (low, high), window, stride in axes
        )

    @property
    def is_weight_gradient(self) -> bool:
        """Either reading is correct: this picks the one that kernels are built for.

        A weight gradient sums over the batch, which leads both operands. Its window is about as
        large as the image, or its result as small as a filter.
        """
        if self.batch_groups > 1:
            return True
        if math.prod(self.rhs_size) > max(_MOST_FILTER_TAPS, math.prod(self.out_size)):
            return True
        summed_axis_leads = all(axes[1] < axes[0] for axes in (self.lhs_axes, self.rhs_axes))
        sizes = zip(self.window, self.image, strict=True)
        spans_image = all(2 * window >= image for window, image in sizes)
        return summed_axis_leads and (spans_image or math.prod(self.out_size) <= _USUAL_FILTER_TAPS)


def _ints(values: Sequence[int]) -> Ints:
    return tuple(map(int, values))


def _exceeds_one(values: Ints) -> bool:
    return any(value > 1 for value in values)


def _dilated(sizes: Ints, dilation: Ints) -> Ints:
    return tuple(max(0, (size - 1) * step + 1) for size, step in zip(sizes, dilation, strict=True))


def _per_array_axis(spatial: Sequence[int], axes: Ints, elsewhere: int) -> Ints:
    values = dict(zip(axes[2:], spatial, strict=True))
    return tuple(values.get(axis, elsewhere) for axis in range(len(axes)))


def _mirrored(lows: Ints, window: Ints) -> Ints:
    """The low padding as seen from the window's other end."""
    return tuple(extent - 1 - low for extent, low in zip(window, lows, strict=True))


def _fitted(lows: Ints, out_size: Ints, **fields: Any) -> Conv:
    """The convolution whose high padding gives `out_size`, and is as near to zero as can be."""
    window = _dilated(fields["filter_size"], fields["dilation"])
    padding = []
    for axis, low in enumerate(lows):
        stride = fields["stride"][axis]
        least = (out_size[axis] - 1) * stride + window[axis] - fields["in_size"][axis] - low
        padding.append((low, max(least, min(0, least + stride - 1))))
    return Conv(padding=tuple(padding), **fields)


def _as_fprop(call: _LaxConv, rhs_reversed: bool) -> Conv:
    return _fitted(
        call.lows,
        call.out_size,
        batch=call.lhs_batch,
        in_channels=call.lhs_features,
        out_channels=call.out_features,
        in_size=call.lhs_size,
        filter_size=call.rhs_size,
        stride=call.stride,
        dilation=call.rhs_dilation,
        x_axes=call.lhs_axes,
        w_axes=call.rhs_axes,
        y_axes=call.out_axes,
        groups=call.feature_groups,
        flip=rhs_reversed,
    )


def _as_dgrad(call: _LaxConv, rhs_reversed: bool) -> Conv:
    """lhs is dy, and its dilation is the stride."""
    return _fitted(
        _mirrored(call.lows, call.window),
        call.lhs_size,
        batch=call.lhs_batch,
        in_channels=call.out_features,
        out_channels=call.lhs_features,
        in_size=call.out_size,
        filter_size=call.rhs_size,
        stride=call.lhs_dilation,
        dilation=call.rhs_dilation,
        x_axes=call.out_axes,
        w_axes=swap_channels(call.rhs_axes),
        y_axes=call.lhs_axes,
        groups=call.feature_groups,
        flip=not rhs_reversed,
        groups_on_w_input=True,
    )


def _as_wgrad(call: _LaxConv) -> tuple[Conv, dict[str, Any]]:
    """The result is dw, and the operand that is dilated is dy."""
    steps: dict[str, Any] = {}
    groups = call.feature_groups * call.batch_groups
    if call.feature_groups > 1:  # as in per-example gradients
        steps["lhs_regrouping"] = (groups, call.lhs_axes[1], call.lhs_axes[0])
    if _exceeds_one(call.lhs_dilation) and _exceeds_one(call.rhs_dilation):
        gaps = [step - 1 for step in call.lhs_dilation]
        steps["lhs_interior"] = _per_array_axis(gaps, call.lhs_axes, 0)
        call = dataclasses.replace(call, lhs_size=call.image, lhs_dilation=(1,) * len(gaps))
    lhs_channels = call.lhs_batch * call.feature_groups
    common = {
        "batch": call.lhs_features // call.feature_groups,
        "filter_size": call.out_size,
        "dilation": call.stride,
        "groups": groups,
    }
    if _exceeds_one(call.lhs_dilation):  # the gradient of a transposed convolution
        conv = _fitted(
            _mirrored(call.lows, _dilated(call.out_size, call.stride)),
            call.lhs_size,
            in_channels=call.out_features,
            out_channels=lhs_channels,
            in_size=call.rhs_size,
            stride=call.lhs_dilation,
            x_axes=swap_channels(call.rhs_axes),
            w_axes=call.out_axes,
            y_axes=swap_channels(call.lhs_axes),
            flip=True,
            groups_on_w_input=True,
            **common,
        )
        return conv, steps
    conv = _fitted(
        call.lows,
        call.rhs_size,
        in_channels=lhs_channels,
        out_channels=call.out_features,
        in_size=call.lhs_size,
        stride=call.rhs_dilation,
        x_axes=swap_channels(call.lhs_axes),
        w_axes=swap_channels(call.out_axes),
        y_axes=swap_channels(call.rhs_axes),
        **common,
    )
    return conv, {**steps, "swapped": True}
