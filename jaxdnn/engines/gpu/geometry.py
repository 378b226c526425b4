"""Writes a convolution's geometry as the constants of gather.cuh."""

import functools
import math
from collections.abc import Sequence

from jaxdnn.engines.gpu.builder import Constant, Table, TypeName, index_type
from jaxdnn.problems.conv import Conv, Role
from jaxdnn.problems.gather import UNIT_AXIS, GatherAxis, Tap, gather_axes

AXIS_NAMES = ("Z", "Y", "X")


def in_three_dimensions(values: Sequence[int], missing: int) -> tuple[int, ...]:
    return (missing,) * (3 - len(values)) + tuple(values)


@functools.lru_cache(maxsize=1024)
def three_axes(conv: Conv, role: Role) -> tuple[GatherAxis, ...]:
    axes = gather_axes(conv, role)
    return (UNIT_AXIS,) * (3 - len(axes)) + axes


def conv_index_type(conv: Conv, *other_sizes: int) -> TypeName:
    """Wide enough for every tensor, and for the pixels that padding and strides reach."""
    axes = zip(conv.in_size, conv.padding, conv.stride, strict=True)
    reach = math.prod(size + abs(low) + abs(high) + stride for size, (low, high), stride in axes)
    return index_type(conv.x.elements, conv.y.elements, reach, *other_sizes)


def may_leave_source(axis: GatherAxis, offset: int) -> bool:
    return offset < 0 or (axis.positions - 1) * axis.source_step + offset >= axis.source_size


def axis_constants(axis: GatherAxis, tap_stride: int) -> dict[str, Constant]:
    """`tap_stride` scales the axis's filter index, as the stride of w does."""
    longest = max(axis.phases, key=len)
    pair = longest[:2] or (Tap(0, 0),)
    firsts = [phase[0] if phase else Tap(0, 0) for phase in axis.phases]
    return {
        "kSourceSize": axis.source_size,
        "kTargetSize": axis.target_size,
        "kSourceStep": axis.source_step,
        "kTargetStep": axis.target_step,
        "kPositions": axis.positions,
        "kPhases": len(axis.phases),
        "kMostTaps": len(longest),
        "kOffsetStep": pair[-1].offset - pair[0].offset,
        "kIndexStep": pair[-1].index - pair[0].index,
        "kTapStride": tap_stride,
        "kLeavesSource": any(may_leave_source(axis, t.offset) for p in axis.phases for t in p),
        "taps": Table([len(phase) for phase in axis.phases]),
        "first_offset": Table([tap.offset for tap in firsts]),
        "first_index": Table([tap.index for tap in firsts]),
    }


def positions(batch: int, axes: Sequence[GatherAxis]) -> int:
    """Of one phase."""
    return batch * math.prod(axis.positions for axis in axes)


def phases(axes: Sequence[GatherAxis]) -> int:
    return math.prod(len(axis.phases) for axis in axes)


def mean_taps(axes: Sequence[GatherAxis]) -> float:
    """Of a phase."""
    return math.prod(sum(map(len, axis.phases)) for axis in axes) / phases(axes)
