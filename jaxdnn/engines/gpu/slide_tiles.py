"""The register tiles that a thread of depthwise.cuh can have, and what a step of each costs."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxdnn.engines.gpu.programs import footprint, operand_program
from jaxdnn.engines.gpu.slide_geometry import (
    Dimension,
    SlideAxis,
    batch_dimension,
    dimensions,
    slide_axis,
)
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.problems.pointwise import Program

_MOST_REGISTERS = 232
_MOST_INSTRUCTIONS = 2400  # of a step: the instruction cache, and the time to compile
_MOST_WEIGHTS = 128  # of one thread
_WIDTHS = (1, 2, 4, 7, 8, 14, 16, 28)


class Tile(NamedTuple):
    vector: int  # channels of y
    run: int  # pixels in one access to a plane; 0 with channels last
    samples: int  # that are slid down one by one; 1 if Y runs through the batch
    z: SlideAxis
    y: SlideAxis
    x: SlideAxis
    registers: int
    step_instructions: float  # of one loop
    finish_instructions: float  # for the targets of a step
    setup_instructions: float
    cache_cycles: float  # of a wave's step
    unroll: int  # steps

    @property
    def loops(self) -> int:
        return self.z.loops * self.y.loops * self.x.loops

    @property
    def strips(self) -> int:
        return self.z.strips * self.x.strips

    @property
    def weights(self) -> int:
        return self.z.taps * self.y.taps * self.x.taps * self.vector

    def __str__(self) -> str:
        sizes = "x".join(str(axis.tile) for axis in (self.z, self.y, self.x))
        kind = f"planar{self.run}" if self.run else f"c{self.vector}"
        return (
            f"{sizes}_{kind}"
            + "_batch" * (self.samples == 1)
            + f"_loops{self.loops}" * (self.loops > 1)
            + f"_unroll{self.unroll}" * (self.unroll > 1)
        )


def programs(problem: ConvProblem) -> tuple[Program, Program]:
    """Of the source and of the target."""
    source = operand_program(problem.prologues[0], problem.dtype)
    if problem.role is Role.WGRAD:
        return source, operand_program(problem.prologues[1], problem.dtype)
    return source, problem.epilogue or Program.store(problem.out_dtype)


def channel_vectors(problem: ConvProblem, vector: int) -> tuple[int, int]:
    """Of the source and of the target, for so many channels of y."""
    of_x = max(1, vector // problem.conv.group_out_channels)
    return (of_x, vector) if problem.role is Role.FPROP else (vector, of_x)


def _vectors(problem: ConvProblem) -> list[int]:
    multiplier = problem.conv.group_out_channels
    # A thread of dgrad must hold all that is added into a channel of dx.
    may_split = problem.role is not Role.DGRAD
    return [
        vector
        for vector in (1, 2, 4, 8)
        if problem.conv.out_channels % vector == 0
        and (vector % multiplier == 0 or (may_split and multiplier % vector == 0))
        and (vector <= 4 or vector == multiplier)
    ]


def _runs(problem: ConvProblem, x: Dimension) -> list[int]:
    """The two widest accesses along a plane's rows; none if the tensors are not both planes."""
    conv = problem.conv
    are_planes = all(each.lies_as(each.channels_first) for each in (conv.x, conv.y))
    if problem.is_fused or not are_planes or not (conv.x.is_planar or conv.y.is_planar):
        return []
    if problem.role is Role.DGRAD and conv.group_out_channels > 1:
        return []
    widest = math.gcd(x.source_size, x.target_size, 16 // problem.dtype.itemsize)
    return [run for run in (8, 4, 2, 1) if run <= widest][:2] + [1] * (
        x.dilation > 1 and widest > 2
    )


def _unrolled_taps(filters: tuple[int, ...], vector: int) -> tuple[int, int, int]:
    """Along z, y and x: all of them if they fit, or else those of a plane or of a row."""
    z, y, x = filters
    if z * y * x * vector <= _MOST_WEIGHTS and y * vector <= _MOST_WEIGHTS // 2:
        return z, y, x
    if z > 1 and y * x * vector <= _MOST_WEIGHTS // 2:
        return 1, y, x
    return 1, 1, min(x, 32)


def _widths(dimension: Dimension, run: int) -> list[int]:
    positions = -(-dimension.positions // (dimension.dilation if run == 1 else 1))
    unit = run // math.gcd(run, dimension.source_step, dimension.target_step)
    evened = (-(-positions // -(-positions // width)) for width in _WIDTHS)
    return sorted({-(-width // unit) * unit for width in evened})


def _tile(
    problem: ConvProblem,
    vector: int,
    run: int,
    samples: int,
    z: SlideAxis,
    y: SlideAxis,
    x: SlideAxis,
) -> Tile:
    pixels, is_wgrad = max(run, 1), problem.role is Role.WGRAD
    source_vector, target_vector = channel_vectors(problem, vector)
    source_program, target_program = programs(problem)
    source = footprint(source_program, source_vector * pixels)
    target = footprint(target_program, target_vector * pixels)
    weights = z.taps * y.taps * x.taps * vector
    is_looped = z.loops * y.loops * x.loops > 1 and not is_wgrad
    loads = len(z.read) * y.sources * -(-len(x.read) // pixels)
    fresh = z.targets * y.tile * y.dimension.target_step * x.targets // pixels
    kept = z.targets * y.lag * y.dimension.target_step * x.targets * target_vector

    # A footprint counts 3 instructions for an access, and half a one for an element's output.
    each_load = source.instructions - 3.5 - source_vector * pixels / 2
    step = z.uses * y.uses * x.uses * vector + loads * each_load + 4 * y.sources + 10
    finish = fresh * (target.instructions - 1.5) + 3 * y.tile + 4
    load_weights = weights * (1 / vector + (problem.dtype.itemsize < 4))
    unroll = 1
    if is_wgrad:
        unroll = max(1, min(-(-y.lag // y.tile) + 1, int(_MOST_INSTRUCTIONS / (step + finish))))
        step += kept / unroll + 4 * y.sources * (bool(z.edges) + 2 * bool(x.edges))
        finish -= fresh * (2 + target_vector * pixels / 2)
    elif is_looped:
        step += load_weights + 20
    setup = 120 + (5 * weights if is_wgrad else load_weights) + 2 * (source.held + target.held)

    values = len(z.read) * y.sources * len(x.read) * source_vector
    in_flight = loads * source.loaded + fresh * target.loaded
    registers = 26 + weights + kept + fresh * target_vector * pixels + source.held + target.held
    registers += in_flight + (values // 4 if is_looped else values)
    # The lanes of a wave read one run of channels, or else pixels that are a tile apart.
    apart = [
        x.tile * each if run else vector
        for each in (x.dimension.source_step, x.dimension.target_step)
    ]
    lines = [min(32, max(1, each * problem.dtype.itemsize / 4)) for each in apart]
    cache = loads * lines[0] + fresh * lines[1] * (1 if is_wgrad or not run else 3)
    return Tile(vector, run, samples, z, y, x, registers, step, finish, setup, cache, unroll)


def _all_tiles(problem: ConvProblem) -> Iterator[Tile]:
    z, y, x = dimensions(problem.conv, problem.role is Role.FPROP)
    forms = [(1, run, (z, y, x)) for run in _runs(problem, x)]
    for vector in _vectors(problem):
        forms.append((vector, 0, (z, y, x)))
        if y.filter == 1 and y.target_size == 1:  # a line: sliding along it loads nothing twice
            forms.append((vector, 0, (z, x, y)))
    flat = z == Dimension() and y.filter > 1
    more = [
        (v, r, (y, batch_dimension(problem.conv, y.from_x, bool(r)), x))
        for v, r, _ in forms
        if flat
    ]
    for vector, run, axes in forms + more:
        over_batch = axes[1] not in (x, y)
        samples = 1 if over_batch else problem.conv.batch
        most = _unrolled_taps(tuple(each.filter for each in axes), vector)
        is_line = axes[2].positions == 1 and not run
        heights = (4, 8, 16) if is_line else (1, 2) if most[1] > 1 else (1,)
        depths = (1, 2) if most[0] > 1 else (1,)
        if over_batch:
            if most[0] < y.filter:
                continue
            heights, depths = (1,), tuple(each for each in _widths(y, 1) if each <= 7)
        for depth, height in itertools.product(depths, heights):
            along_z = slide_axis(axes[0], depth, most[0])
            along_y = slide_axis(axes[1], height, most[1], True)
            for width in _widths(axes[2], max(run, 1)):
                along_x = slide_axis(axes[2], width, most[2], False, max(run, 1))
                tile = _tile(problem, vector, run, samples, along_z, along_y, along_x)
                size = tile.step_instructions + tile.finish_instructions
                if tile.registers > _MOST_REGISTERS or size > _MOST_INSTRUCTIONS:
                    break
                yield tile


@functools.lru_cache(maxsize=256)
def tiles(problem: ConvProblem) -> tuple[Tile, ...]:
    """Those that fit in registers."""
    return tuple(_all_tiles(problem))
