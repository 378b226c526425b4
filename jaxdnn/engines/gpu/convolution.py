"""What the portable convolution solvers share.

As in gather.cuh, the *source* is the tensor that windows slide over, and the *target* the one that
has a pixel for each window. For wgrad those are x and dy.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu.builder import FLOAT32, CallBuilder, Constant
from jaxdnn.engines.gpu.cost import transpose_seconds
from jaxdnn.engines.gpu.geometry import conv_index_type, in_three_dimensions
from jaxdnn.engines.gpu.plan import portable_refusal
from jaxdnn.engines.gpu.programs import anchor_type, operand_program, program_refusal
from jaxdnn.engines.solver import Solver, dtype_refusal
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.problems.pointwise import Program
from jaxdnn.runtime.gpu_call import Access

_NARROWEST_DENSE_GROUP = 32


class Side(NamedTuple):
    """The source or the target."""

    channels: int  # of a group
    w_stride: int  # from one of them to the next
    program: Program  # the prologue, or the epilogue of a result


def uses_matrix_units(problem: ConvProblem, device: Device) -> bool:
    return device.matrix_flops > 0 and (problem.dtype != FLOAT32 or problem.allow_tf32)


@functools.lru_cache(maxsize=64)
def sides(problem: ConvProblem, w_order: Sequence[int] | None = None) -> tuple[Side, Side]:
    """`w_order` lists w's axes from slowest to fastest in memory; row-major by default."""
    conv, strides = problem.conv, problem.conv.w_strides(w_order)
    x = (conv.group_in_channels, strides.in_channel)
    y = (conv.group_out_channels, strides.out_channel)
    first = operand_program(problem.prologues[0], problem.dtype)
    if problem.role is Role.WGRAD:
        return Side(*x, operand_program(problem.prologues[1], problem.dtype)), Side(*y, first)
    source, target = (x, y) if problem.role is Role.FPROP else (y, x)
    return Side(*source, first), Side(*target, problem.epilogue or Program.store(problem.out_dtype))


def channels_last_weights(problem: ConvProblem) -> tuple[int, ...] | None:
    """A `w_order` for XLA to provide, if w's own would have a kernel move single elements."""
    strides, (k, c, *taps) = problem.conv.w_strides(), problem.conv.w_axes
    is_vector = strides.out_channel == 1 or (
        strides.in_channel == 1 and problem.role is not Role.WGRAD
    )
    return None if is_vector else (*taps, c, k)


def w_tap_strides(problem: ConvProblem, w_order: Sequence[int] | None = None) -> tuple[int, ...]:
    return in_three_dimensions(problem.conv.w_strides(w_order).taps, 0)


def summed_elements(problem: ConvProblem, parts: int) -> int:
    """The size of each part of the partial sums; 0 if there are none."""
    if problem.role is Role.WGRAD:
        return math.prod(problem.conv.w_shape) if parts > 1 else 0
    return len(problem.epilogue.sums) * problem.target.channels if problem.epilogue else 0


@functools.lru_cache(maxsize=256)
def transposes_seconds(problem: ConvProblem, device: Device) -> float:
    """What XLA adds to a kernel that takes both activations with channels last."""
    tensors = (problem.conv.x, problem.conv.y)
    return sum(transpose_seconds(device, tensor, problem.dtype.itemsize) for tensor in tensors)


def add_buffers(
    builder: CallBuilder,
    problem: ConvProblem,
    parts: int,
    planar: Sequence[bool] = (False, False),
    w_order: Sequence[int] | None = None,
) -> dict[str, Constant]:
    """Adds the operands and results, and returns the constants that describe them.

    `planar` is for the source and the target, and `w_order` is as for `sides`.
    """
    conv, (source, target) = problem.conv, sides(problem, w_order)
    weights = math.prod(conv.w_shape)
    constants: dict[str, Constant] = {
        "Index": conv_index_type(conv, weights * (parts if problem.role is Role.WGRAD else 1)),
        "kType": problem.dtype,
        "kBatch": conv.batch,
        "kGroups": conv.groups,
        "kTaps": conv.taps,
        "kSourceChannels": source.channels,
        "kTargetChannels": target.channels,
        "kGroupStride": conv.w_strides(w_order).group,
        "kSourceStride": source.w_stride,
        "kTargetStride": target.w_stride,
    }
    if problem.role is not Role.WGRAD:
        return constants | {
            "Source": builder.prologue(source.program, problem.source, planar[0]),
            "kWeights": builder.buffer(Access.OPERAND, conv.w_shape, problem.dtype, w_order),
            "Epilogue": builder.epilogue(target.program, problem.target, parts, planar[1]),
            "kAnchorType": anchor_type(problem.epilogue, problem.out_dtype),
        }
    constants["Target"] = builder.prologue(target.program, conv.y, planar[1])
    constants["Source"] = builder.prologue(source.program, conv.x, planar[0])
    dw = builder.buffer(Access.RESULT, conv.w_shape, problem.out_dtype, w_order)
    return constants | {
        "kWeightCount": weights,
        "kResult": builder.partial_sums([dw], parts) if parts > 1 else dw,
        "kResultType": FLOAT32 if parts > 1 else problem.out_dtype,
    }


class PortableConvSolver(Solver[ConvProblem]):
    problem_type = ConvProblem

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        return (
            portable_refusal(device, problem.conv.x, problem.conv.y, windowed=True)
            or (None if problem.conv.taps else "takes no empty filter")
            or dtype_refusal(problem.dtype, problem.out_dtype)
            or program_refusal(*problem.prologues, problem.epilogue)
        )

    def weakness(self, problem: ConvProblem, device: Device) -> str | None:
        conv = problem.conv
        width = min(conv.group_in_channels, conv.group_out_channels)
        if not device.tuned and (conv.groups == 1 or width >= _NARROWEST_DENSE_GROUP):
            return f"is not known to match XLA on dense layers on {device.arch}"
        return None
