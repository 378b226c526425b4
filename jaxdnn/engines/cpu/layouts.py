"""Brings activations into the order that the kernels take, and back."""

import math
from typing import NamedTuple

import numpy as np

from jaxdnn.problems.tensor import Activation
from jaxdnn.runtime.cpu_call import Axis, Buffer, CpuCall, InstructionSet, Layout, Step

TASK_ELEMENTS = 16 * 1024


class Matrices(NamedTuple):
    """An array seen as (images, channels, pixels)."""

    images: int
    channels: int
    pixels: int


def as_matrices(tensor: Activation) -> Matrices | None:
    """If the channels are not last, but moving them there is all that the array needs."""
    shape, channel_axis = tensor.shape, tensor.axes[1]
    others = [axis for axis in tensor.channels_last[:-1] if shape[axis] > 1]
    pixels = math.prod(shape[channel_axis + 1 :])
    if others != sorted(others) or 1 in (tensor.channels, pixels):
        return None
    return Matrices(math.prod(shape[:channel_axis]), tensor.channels, pixels)


def plane_of(tensor: Activation) -> int:
    """The pixels of an image if the array has channels first, and otherwise 0."""
    pixels = math.prod(tensor.size)
    return pixels if as_matrices(tensor) == (tensor.batch, tensor.channels, pixels) else 0


def transposition(
    tensor: Activation, dtype: np.dtype, isa: InstructionSet, workers: int, is_result: bool
) -> CpuCall | None:
    """The call that takes the array to channels last, or for a result brings it from there."""
    matrices = as_matrices(tensor)
    if matrices is None:
        return None
    images, channels, pixels = matrices
    channel_tile = min(channels, 64)
    pixel_tile = min(pixels, TASK_ELEMENTS // channel_tile)
    pairs = [(channels, channel_tile), (pixels, pixel_tile)]
    stack = (images, TASK_ELEMENTS // (channel_tile * pixel_tile))
    axes = tuple(
        Axis.without_taps(size, tile)
        for size, tile in [(1, 1), stack, *(pairs[::-1] if is_result else pairs)]
    )
    layout = Layout.without_weights(dtype, channels, axes)
    array, moved = Buffer(tensor.shape, dtype), Buffer((tensor.elements,), dtype)
    operand, result = (moved, array) if is_result else (array, moved)
    return CpuCall(Step.TRANSPOSE, isa, layout, (operand,), (result,), workers)
