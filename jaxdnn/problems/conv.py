"""One convolution, and the three roles that its tensors can be computed in."""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdnn.problems.pointwise import Program
from jaxdnn.problems.tensor import Activation, arrange, packed_strides


class Role(enum.Enum):
    """The operands come in hipDNN's order."""

    FPROP = "fprop"  # (x, w) -> y
    DGRAD = "dgrad"  # (dy, w) -> dx
    WGRAD = "wgrad"  # (dy, x) -> dw


class FilterStrides(NamedTuple):
    """Element strides of w's array. Channels count within a group, and taps are not flipped."""

    group: int
    out_channel: int
    in_channel: int
    taps: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Conv:
    """y[n, g, k, o] = sum over c, r of x[n, g, c, o * stride + r * dilation - low] * w[g, k, c, r].

    x is zero outside its extent, and padding may be negative. Channel counts are totals over all
    groups. As in `lax.ConvDimensionNumbers`, `x_axes` and `y_axes` give the array axis of N, C and
    each spatial dimension, and `w_axes` that of K, C and each filter dimension.
    """

    batch: int
    in_channels: int
    out_channels: int
    in_size: tuple[int, ...]
    filter_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    x_axes: tuple[int, ...]
    w_axes: tuple[int, ...]
    y_axes: tuple[int, ...]
    groups: int = 1
    # Tap r is stored at filter_size - 1 - r: a true convolution, not a cross-correlation.
    flip: bool = False
    # w is (K / groups, C) and not (K, C / groups), as a grouped transposed convolution has it.
    groups_on_w_input: bool = False
    # A hint: `vmap` made the groups of a leading axis, which is where they likely lie in memory.
    groups_are_mapped: bool = False

    @functools.cached_property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(
            self.in_size, self.filter_size, self.stride, self.dilation, self.padding, strict=True
        )
        return tuple(
            max(0, (size + low + high - max(0, (taps - 1) * dilation + 1)) // stride + 1)
            for size, taps, stride, dilation, (low, high) in axes
        )

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    @property
    def taps(self) -> int:
        return math.prod(self.filter_size)

    @functools.cached_property
    def x(self) -> Activation:
        return Activation(self.batch, self.in_channels, self.in_size, self.x_axes)

    @functools.cached_property
    def y(self) -> Activation:
        return Activation(self.batch, self.out_channels, self.out_size, self.y_axes)

    @functools.cached_property
    def w_shape(self) -> tuple[int, ...]:
        if self.groups_on_w_input:
            channels = (self.group_out_channels, self.in_channels)
        else:
            channels = (self.out_channels, self.group_in_channels)
        return arrange((*channels, *self.filter_size), self.w_axes)

    def w_strides(self, order: Sequence[int] | None = None) -> FilterStrides:
        """`order` lists w's array axes from slowest to fastest in memory; row-major by default."""
        strides = packed_strides(self.w_shape, order or range(len(self.w_axes)))
        k, c, *taps = (strides[axis] for axis in self.w_axes)
        group = (
            c * self.group_in_channels if self.groups_on_w_input else k * self.group_out_channels
        )
        return FilterStrides(group, k, c, tuple(taps))

    def shapes(self, role: Role) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The shapes of the two operands and of the result."""
        x, w, y = self.x.shape, self.w_shape, self.y.shape
        return {Role.FPROP: (x, w, y), Role.DGRAD: (y, w, x), Role.WGRAD: (y, x, w)}[role]

    @property
    def flops(self) -> int:
        return 2 * self.y.elements * self.group_in_channels * self.taps


@dataclasses.dataclass(frozen=True)
class ConvProblem:
    """A convolution in one role, with whatever is fused into it.

    The operands are `dtype`, sums are float32, and the result is rounded to `out_dtype` before the
    epilogue sees it. Only activations take programs: neither w nor dw does. A plan takes the inputs
    of each operand in turn and then the epilogue's, and returns the epilogue's outputs and sums.
    """

    role: Role
    conv: Conv
    dtype: np.dtype
    out_dtype: np.dtype
    allow_tf32: bool = False
    prologues: tuple[Program | None, Program | None] = (None, None)
    epilogue: Program | None = None

    @property
    def is_fused(self) -> bool:
        return self.epilogue is not None or any(self.prologues)

    @property
    def source(self) -> Activation:
        """The first operand."""
        return self.conv.x if self.role is Role.FPROP else self.conv.y

    @property
    def target(self) -> Activation:
        """The other activation: the result of fprop and dgrad, and wgrad's second operand."""
        return self.conv.y if self.role is Role.FPROP else self.conv.x

    @functools.cached_property
    def bytes_moved(self) -> int:
        """With each input read once and each output written once."""
        conv = self.conv
        first, second = (program or Program.load(self.dtype) for program in self.prologues)
        epilogue = self.epilogue or Program.store(self.out_dtype)
        weights = math.prod(conv.w_shape)
        # A stride wider than the filter skips part of x.
        x_share = math.prod(
            min(1, f / s) for f, s in zip(conv.filter_size, conv.stride, strict=True)
        )
        if self.role is Role.WGRAD:
            read = first.bytes_read(conv.y) + x_share * second.bytes_read(conv.x)
            return round(read) + weights * self.out_dtype.itemsize
        read = first.bytes_read(self.source) * (x_share if self.role is Role.FPROP else 1)
        read += weights * self.dtype.itemsize + epilogue.bytes_read(self.target)
        return round(read) + epilogue.bytes_written(self.target)

    @property
    def label(self) -> str:
        """Tells the layer in `explain` and in profiles. It is a valid identifier."""
        conv = self.conv
        parts = [
            self.role.value,
            self.dtype.name,
            "x".join(map(str, (conv.batch, *conv.in_size))),
            f"c{conv.in_channels}_k{conv.out_channels}",
            "f" + "x".join(map(str, conv.filter_size)),
        ]
        for letter, values in (("s", conv.stride), ("d", conv.dilation), ("g", (conv.groups,))):
            if any(value != 1 for value in values):
                parts.append(letter + "x".join(map(str, values)))
        return "_".join(parts)
