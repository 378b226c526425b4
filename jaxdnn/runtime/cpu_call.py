"""Describes one call of the CPU kernels. csrc/cpu/plan.h explains the fields, in this order."""

import enum
import math
from typing import NamedTuple

import numpy as np


class InstructionSet(NamedTuple):
    name: str
    lanes: int
    registers: int


class Step(enum.IntEnum):
    PACK_WEIGHTS = 0
    GATHER = 1
    WGRAD = 2
    SUM_SPLITS = 3
    WINOGRAD_PACK = 4
    WINOGRAD_GATHER = 5
    WINOGRAD_WGRAD = 6
    DEPTHWISE_GATHER = 7
    DEPTHWISE_WGRAD = 8
    TRANSPOSE = 9


class Unit(enum.IntEnum):
    SCALAR = 0
    CHANNELS = 1
    GROUPS = 2
    SPLAT = 3


class Side(NamedTuple):
    dtype: np.dtype
    unit: Unit
    width: int
    units: int
    task_units: int
    in_place: bool
    block_pitch: int
    pixel_pitch: int
    plane: int


class Axis(NamedTuple):
    source_size: int
    target_size: int
    source_step: int
    target_step: int
    tile: int
    sample_step: int
    position_step: int
    span: int
    pitch: int
    segments: list[int]
    phase_starts: list[int]
    tap_floats: list[int]
    tap_weights: list[int]


class Weights(NamedTuple):
    dtype: np.dtype
    group_stride: int
    source_stride: int
    target_stride: int
    streamed: bool = False
    in_place: bool = False
    matrix_pitch: int = 0


class Blocking(NamedTuple):
    groups: int
    blocks: int
    task_blocks: int
    rows: int = 1
    panel: int = 1
    band: int = 1
    chunk: int = 1
    splits: int = 1
    ahead: int = 0


class Scratch(NamedTuple):
    """The bytes of each region. The launcher turns them into offsets."""

    source: int = 0
    target: int = 0
    sums: int = 0
    taps: int = 0
    pixels: int = 0
    outputs: int = 0
    staged_outputs: int = 0
    weights: int = 0
    points: int = 0
    zeros: int = 0


class Layout(NamedTuple):
    """What the steps of one convolution share."""

    source: Side
    target: Side
    weights: Weights
    blocking: Blocking
    axes: tuple[Axis, ...]


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    order: tuple[int, ...] | None = None  # axes from slowest to fastest; row-major by default

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class CpuCall(NamedTuple):
    step: Step
    instruction_set: InstructionSet
    layout: Layout
    operands: tuple[Buffer, ...]
    result: Buffer
    workers: int  # at most: the pool may have fewer threads
    scratch: Scratch = Scratch()
