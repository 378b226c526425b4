"""How a problem divides into equal problems over parts of its batch."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.problems.map import MapProblem
from jaxdnn.problems.pointwise import Program, Varies
from jaxdnn.problems.pool import PoolProblem
from jaxdnn.problems.tensor import Activation

Splittable = ConvProblem | MapProblem | PoolProblem


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int | None  # None if it is the sum of the parts' results


class BatchSplit(NamedTuple):
    extent: int
    operand_axes: list[int | None]  # None for an operand that every part reads whole
    results: list[Result]


def batch_split(problem: Splittable) -> BatchSplit:
    """Where the batch lies in the operands and results of the problem's plans."""
    pixel = _pixel_axis_as_batch(problem)
    along = Varies.SAMPLE if pixel is None else Varies.PIXEL

    def axis(tensor: Activation) -> int:
        return tensor.axes[0 if pixel is None else 2 + pixel]

    def read(program: Program | None, tensor: Activation) -> list[int | None]:
        if program is None:
            return [axis(tensor)]
        return [axis(tensor) if along in each.varies else None for each in program.inputs]

    def written(program: Program, tensor: Activation) -> list[Result]:
        total = Result((tensor.channels,), np.dtype(np.float32), None)
        outputs = [Result(tensor.shape, each.dtype, axis(tensor)) for each in program.outputs]
        return outputs + [total] * len(program.sums)

    if isinstance(problem, MapProblem):
        tensor, program = problem.tensor, problem.program
        extent = tensor.shape[axis(tensor)]
        return BatchSplit(extent, read(program, tensor), written(program, tensor))
    source, target = problem.source, problem.target
    extent, operands = source.shape[axis(source)], read(problem.prologues[0], source)
    choices = []
    if isinstance(problem, ConvProblem):
        if problem.role is Role.WGRAD:
            operands += read(problem.prologues[1], target)
            dw = Result(problem.conv.w_shape, problem.out_dtype, None)
            return BatchSplit(extent, operands, [dw])
        operands.append(None)
        epilogue = problem.epilogue or Program.store(problem.out_dtype)
    else:
        if problem.chooses_again:
            operands += read(problem.prologues[1], target)
        elif problem.with_choices and problem.is_gradient:
            operands.append(axis(source))
        elif problem.with_choices:
            choices = [Result(target.shape, problem.pool.choice_dtype, axis(target))]
        epilogue = problem.epilogue or Program.store(problem.dtype)
    operands += read(epilogue, target)
    return BatchSplit(extent, operands, written(epilogue, target) + choices)


def one_part(problem: Splittable, parts: int) -> Splittable:
    """`parts` must divide the extent of the problem's split."""
    pixel = _pixel_axis_as_batch(problem)
    field = {MapProblem: "tensor", ConvProblem: "conv", PoolProblem: "pool"}[type(problem)]
    whole = getattr(problem, field)
    if pixel is None:
        part = dataclasses.replace(whole, batch=whole.batch // parts)
    else:
        name = "size" if isinstance(problem, MapProblem) else "in_size"
        size = tuple(n // parts if i == pixel else n for i, n in enumerate(getattr(whole, name)))
        part = dataclasses.replace(whole, **{name: size})
    changes: dict[str, Any] = {field: part}
    return dataclasses.replace(problem, **changes)


def _pixel_axis_as_batch(problem: Splittable) -> int | None:
    """The fuser writes a dense layer or a plain sum as one image, with a pixel for each sample."""
    if isinstance(problem, MapProblem):
        tensor = problem.tensor
    elif isinstance(problem, ConvProblem) and _is_pixel_by_pixel(problem):
        tensor = problem.source
    else:
        return None
    long_axes = (axis for axis, size in enumerate(tensor.size) if size > 1)
    return next(long_axes, None) if tensor.batch == 1 else None


def _is_pixel_by_pixel(problem: ConvProblem) -> bool:
    conv = problem.conv
    return conv.taps == 1 and set(conv.stride) == {1} and set(conv.padding) == {(0, 0)}
