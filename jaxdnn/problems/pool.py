"""Pooling windows and their gradients."""

import dataclasses
import enum
import math

import numpy as np

from jaxdnn.problems.conv import Conv
from jaxdnn.problems.pointwise import Program
from jaxdnn.problems.tensor import Activation


class Reduction(enum.Enum):
    MAX = "max"
    MIN = "min"
    SUM = "sum"


@dataclasses.dataclass(frozen=True)
class Pool:
    """y[n, c, o] = reduction over r of x[n, c, o * stride + r * dilation - low].

    Outside its extent x is the reduction's identity, and padding may be negative. `axes` gives the
    array axis of N, C and each of the 0 to 3 spatial dimensions, in x and y alike.

    A maximum or minimum *chooses* the first tap, in row-major order, that holds its result, and
    the gradient goes there. Which tap a window with a NaN chooses is unspecified.
    """

    reduction: Reduction
    batch: int
    channels: int
    in_size: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    axes: tuple[int, ...]

    @property
    def conv(self) -> Conv:
        """The depthwise convolution that has the same windows."""
        windows = (self.in_size, self.window, self.stride, self.dilation, self.padding)
        layouts = (self.axes, self.axes, self.axes)
        return Conv(self.batch, self.channels, self.channels, *windows, *layouts, self.channels)

    @property
    def x(self) -> Activation:
        return self.conv.x

    @property
    def y(self) -> Activation:
        return self.conv.y

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    @property
    def choice_dtype(self) -> np.dtype:
        """The choices are an array of y's shape that holds each window's chosen tap."""
        return np.dtype(np.uint8 if self.taps <= 256 else np.uint32)


@dataclasses.dataclass(frozen=True)
class PoolProblem:
    """A pool or its gradient, with whatever is fused into it.

    The operands are `dtype`, sums are float32, and the result is rounded to `dtype` before the
    epilogue sees it. As for a convolution, a plan takes the inputs of each operand in turn and then
    the epilogue's, and returns the epilogue's outputs and sums.

        forward                            (x) -> y
        forward, with_choices              (x) -> y, and the choices after all other results
        gradient of a sum                  (dy) -> dx
        gradient of the others             (dy, x) -> dx, which works the choices out again
        the same, with_choices             (dy, choices) -> dx; the choices take no prologue

    A forward pass with the epilogue `NO_EPILOGUE` stores only the choices.
    """

    pool: Pool
    dtype: np.dtype
    is_gradient: bool = False
    with_choices: bool = False
    prologues: tuple[Program | None, Program | None] = (None, None)
    epilogue: Program | None = None

    @property
    def source(self) -> Activation:
        """The first operand."""
        return self.pool.y if self.is_gradient else self.pool.x

    @property
    def target(self) -> Activation:
        """The result."""
        return self.pool.x if self.is_gradient else self.pool.y

    @property
    def chooses_again(self) -> bool:
        """Whether x is the second operand."""
        return self.is_gradient and self.pool.reduction != Reduction.SUM and not self.with_choices

    @property
    def bytes_moved(self) -> int:
        """With each input read once and each output written once."""
        first, second = (program or Program.load(self.dtype) for program in self.prologues)
        epilogue = self.epilogue or Program.store(self.dtype)
        total = first.bytes_read(self.source)
        total += epilogue.bytes_read(self.target) + epilogue.bytes_written(self.target)
        if self.chooses_again:
            total += second.bytes_read(self.pool.x)
        if self.with_choices:
            total += self.pool.y.elements * self.pool.choice_dtype.itemsize
        return total

    @property
    def label(self) -> str:
        """Tells the layer in `explain` and in profiles. It is a valid identifier."""
        pool = self.pool
        parts = [
            f"{pool.reduction.value}_pool" + "_gradient" * self.is_gradient,
            self.dtype.name,
            "x".join(map(str, (pool.batch, *pool.in_size))),
            f"c{pool.channels}",
            "w" + "x".join(map(str, pool.window)),
            "s" + "x".join(map(str, pool.stride)),
        ]
        return "_".join(parts)


NO_EPILOGUE = Program((), (), ())
