"""The shape of an activation tensor, and which of its axes is which."""

import dataclasses
import functools
import math
from collections.abc import Sequence


def arrange(dims: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """The array shape that has `dims[i]` at axis `axes[i]`."""
    return tuple(dim for _, dim in sorted(zip(axes, dims, strict=True)))


def packed_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Each axis's stride in elements, when `order` lists the axes from slowest to fastest."""
    strides = [math.prod(shape[axis] for axis in order[i + 1 :]) for i in range(len(order))]
    return arrange(strides, order)


@dataclasses.dataclass(frozen=True)
class Activation:
    """`axes` gives the array axis of the batch, of the channels and of each spatial dimension."""

    batch: int
    channels: int
    size: tuple[int, ...]
    axes: tuple[int, ...]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return arrange((self.batch, self.channels, *self.size), self.axes)

    @functools.cached_property
    def pixels(self) -> int:
        """Positions in the whole batch."""
        return self.batch * math.prod(self.size)

    @property
    def elements(self) -> int:
        return self.pixels * self.channels

    @property
    def channels_last(self) -> tuple[int, ...]:
        """The array's axes from slowest to fastest, for channels to be the fastest in memory."""
        return (self.axes[0], *self.axes[2:], self.axes[1])

    @property
    def channels_first(self) -> tuple[int, ...]:
        """Likewise, for each channel's pixels to be one plane in memory."""
        return self.axes

    def lies_as(self, order: Sequence[int]) -> bool:
        """Whether the row-major array already has this order, but for axes of size 1."""
        long_axes = [axis for axis in order if self.shape[axis] > 1]
        return long_axes == sorted(long_axes)

    @property
    def is_planar(self) -> bool:
        return self.lies_as(self.channels_first) and not self.lies_as(self.channels_last)
