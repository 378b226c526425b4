"""The solver that runs every convolution, as an implicit matrix product in plain FMA: gemm.cuh."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import convolution, geometry
from jaxdnn.engines.gpu.builder import CallBuilder, Constant
from jaxdnn.engines.gpu.convolution import PortableConvSolver, Side
from jaxdnn.engines.gpu.cost import (
    MOST_REGISTERS,
    KernelWork,
    partial_sums_seconds,
    resident_blocks,
)
from jaxdnn.engines.gpu.plan import GpuPlan
from jaxdnn.engines.gpu.programs import FLOAT32, footprint, widest_vector
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.problems.gather import GatherAxis
from jaxdnn.problems.pointwise import Program
from jaxdnn.runtime.gpu_call import GpuCall

# The most products in one running sum whose result is float32. A 16-bit result hides far more.
_LONGEST_SUM = 4096
_LONGEST_ROUNDED_SUM = 2**20
_SHORTEST_SPLIT = 128


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    thread_m: int
    thread_n: int

    @property
    def threads(self) -> int:
        return self.m * self.n // (self.thread_m * self.thread_n)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


TILES = (
    Tile(128, 128, 16, 8, 8),
    Tile(128, 128, 8, 8, 8),
    Tile(128, 64, 8, 8, 8),
    Tile(64, 64, 16, 8, 4),
    Tile(128, 32, 16, 8, 4),
    Tile(128, 16, 8, 4, 4),
    Tile(32, 32, 8, 4, 4),
)


@dataclasses.dataclass(frozen=True)
class GemmPlan(GpuPlan[ConvProblem]):
    tile: Tile
    splits: int = 1  # of wgrad's sum

    @property
    def is_wgrad(self) -> bool:
        return self.problem.role is Role.WGRAD

    @property
    def axes(self) -> tuple[GatherAxis, ...]:
        return geometry.three_axes(self.problem.conv, self.problem.role)

    @functools.cached_property
    def sides(self) -> tuple[Side, Side]:
        return convolution.sides(self.problem)

    def _vector(self, side: Side) -> int:
        return widest_vector(side.channels, self.problem.dtype)

    @property
    def weight_vector(self) -> tuple[int, bool]:
        """How many of w's elements are moved at once, and whether they run along the source."""
        source, target = self.sides
        if target.w_stride == 1 and target.channels > 1:
            return self._vector(target), False
        return self._vector(source) if source.w_stride == 1 else 1, True

    @property
    def result_vector(self) -> int:
        target = self.sides[1]
        if self.is_wgrad:
            return math.gcd(target.channels, 4) if target.w_stride == 1 else 1
        # Half the results are still in registers while the epilogue runs.
        vector = widest_vector(target.channels, self.problem.out_dtype)
        return min(vector, 4) if self.problem.epilogue else vector

    @property
    def tiles_m(self) -> int:
        conv = self.problem.conv
        if self.is_wgrad:
            return -(-conv.taps * conv.group_in_channels // self.tile.m)
        return -(-geometry.positions(conv.batch, self.axes) // self.tile.m)

    @property
    def parts(self) -> int:
        return self.splits if self.is_wgrad else self.tiles_m * geometry.phases(self.axes)

    @property
    def steps(self) -> int:
        """Of an average block."""
        if self.is_wgrad:
            return -(-self.problem.conv.y.pixels // (self.splits * self.tile.k))
        return math.ceil(geometry.mean_taps(self.axes) * self.sides[0].channels / self.tile.k)

    @property
    def flush_steps(self) -> int:
        longest = _longest_sum(self.problem) // self.tile.k
        return longest // 4 if self.steps > longest else 0

    @functools.cached_property
    def _staging(self) -> tuple[int, int]:
        """The registers and the instructions that a thread spends on loading one step."""
        tile, (source, target) = self.tile, self.sides
        operands = [(tile.m, self._vector(source), source.program, 16 if self.is_wgrad else 8)]
        if self.is_wgrad:
            operands.append((tile.n, self._vector(target), target.program, 4))
        else:
            operands.append((tile.n, self.weight_vector[0], Program.load(self.problem.dtype), 8))
        registers, instructions = 0, 30
        for extent, vector, program, addressing in operands:
            needs = footprint(program, vector)
            count = -(-extent * tile.k // (vector * tile.threads))
            registers += needs.held + count * (needs.loaded + 4)
            instructions += count * (needs.instructions + vector + addressing)
        return registers, instructions

    @property
    def registers(self) -> int:
        tile = self.tile
        results = tile.thread_m * tile.thread_n * (2 if self.flush_steps else 1)
        in_loop = 2 * (tile.thread_m + tile.thread_n) + self._staging[0]
        after = footprint(self.sides[1].program, self.result_vector)
        return 16 + results + max(in_loop, after.held + after.loaded + 16)

    @functools.cached_property
    def work(self) -> KernelWork:
        tile, target = self.tile, self.sides[1]
        blocks = self.parts * self.problem.conv.groups * -(-target.channels // tile.n)
        blocks *= self.tiles_m if self.is_wgrad else 1
        results = tile.thread_m * tile.thread_n
        # A read of shared memory takes as long as several multiplications.
        step = tile.k * (results + tile.thread_m + tile.thread_n) + self._staging[1]
        finish = footprint(target.program, self.result_vector).instructions + 30
        each = 100 + self.steps * step + results // self.result_vector * finish
        resident = resident_blocks(tile.threads, self.registers)
        moved, instructions = self.problem.bytes_moved, blocks * tile.threads * each
        return KernelWork(blocks, tile.threads, resident, moved, instructions, 64)

    @property
    def seconds(self) -> float:
        summed = convolution.summed_elements(self.problem, self.parts)
        partials = partial_sums_seconds(self.device, self.parts, summed)
        return self.work.seconds(self.device) + partials

    def build(self) -> GpuCall:
        problem, tile, work = self.problem, self.tile, self.work
        builder = CallBuilder(problem.label, self.device.arch)
        axes = zip(geometry.AXIS_NAMES, self.axes, convolution.w_tap_strides(problem), strict=True)
        constants: dict[str, Constant] = {
            **convolution.add_buffers(builder, problem, self.parts),
            **{name: geometry.axis_constants(axis, stride) for name, axis, stride in axes},
            "kThreads": tile.threads,
            "kTileM": tile.m,
            "kTileN": tile.n,
            "kTileK": tile.k,
            "kThreadM": tile.thread_m,
            "kThreadN": tile.thread_n,
            "kFlushSteps": self.flush_steps,
            "kSourceVector": self._vector(self.sides[0]),
            "kResultVector": self.result_vector,
        }
        if self.is_wgrad:
            constants["kTargetVector"] = self._vector(self.sides[1])
            constants["kSteps"] = self.steps
        else:
            constants["kWeightVector"], constants["kWeightsAlongDepth"] = self.weight_vector
        name = "gemm_wgrad" if self.is_wgrad else "gemm_gather"
        builder.launch(f"{name}.cuh", name, constants, work.blocks, work.threads, 0, work.resident)
        return builder.finish()


def _longest_sum(problem: ConvProblem) -> int:
    return _LONGEST_SUM if problem.out_dtype == FLOAT32 else _LONGEST_ROUNDED_SUM


def _best_split(plan: GemmPlan) -> GemmPlan:
    """Tries whole numbers of blocks on each core."""
    most = max(1, plan.problem.conv.y.pixels // _SHORTEST_SPLIT)
    for_accuracy = -(-plan.problem.conv.y.pixels // _longest_sum(plan.problem))
    counts = [each * plan.device.cores // plan.work.blocks for each in (1, 2, 3, 4, 6, 8, 12, 16)]
    splits = dict.fromkeys(min(most, max(1, count)) for count in (*counts, for_accuracy))
    plans = [dataclasses.replace(plan, splits=count) for count in splits]
    return min(plans, key=lambda each: (each.registers > MOST_REGISTERS, each.seconds))


class PortableGemm(PortableConvSolver):
    name = "portable_gemm"

    def plans(self, problem: ConvProblem, device: Device) -> list[GemmPlan]:
        plans = [GemmPlan(problem, device, tile) for tile in TILES]
        if problem.role is Role.WGRAD:
            plans = [_best_split(plan) for plan in plans]
        return [plan for plan in plans if plan.registers <= MOST_REGISTERS] or plans[-1:]
