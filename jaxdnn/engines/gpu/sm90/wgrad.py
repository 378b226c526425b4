"""What the plans for csrc/gpu/sm90/wgrad.cuh share, whatever their tile."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import ClassVar, Self

from jaxdnn.engines.gpu.builder import FLOAT32, CallBuilder, Constant, Table
from jaxdnn.engines.gpu.cost import transpose_seconds
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.sm90 import hardware
from jaxdnn.engines.gpu.sm90.walk import walk
from jaxdnn.problems.conv import ConvProblem, FilterStrides, Role
from jaxdnn.runtime.gpu_call import Access, GpuCall


def summed_pixels(problem: ConvProblem) -> int:
    return problem.conv.batch * math.prod(problem.conv.out_size)


@dataclasses.dataclass(frozen=True)
class WgradPlan(GpuPlan[ConvProblem]):
    header: ClassVar[str]
    function: ClassVar[str]

    splits: int  # of each tile's steps

    @property
    @abc.abstractmethod
    def group_tiles(self) -> int: ...

    @property
    @abc.abstractmethod
    def steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def stage_bytes(self) -> int: ...

    @property
    @abc.abstractmethod
    def warpgroup_tile(self) -> tuple[int, int]:
        """Blocks of 64 rows, and columns."""

    @abc.abstractmethod
    def step_cycles(self) -> float: ...

    @abc.abstractmethod
    def add_tile(
        self, builder: CallBuilder, strides: FilterStrides, tap_offsets: Table
    ) -> dict[str, Constant]:
        """Adds the operands, and returns the tile's constants. The arguments say where dw lies."""

    @property
    def turns(self) -> int:
        return 1

    @property
    def rewrites(self) -> bool:
        return any(self.problem.prologues) or self.problem.dtype == FLOAT32

    @property
    def tiles(self) -> int:
        return self.problem.conv.groups * self.group_tiles

    @property
    def parts(self) -> int:
        return self.splits * self.turns

    @property
    def stages(self) -> int:
        room = self.device.shared_bytes - hardware.BARRIER_BYTES
        return min(hardware.MAX_STAGES, room // self.stage_bytes) // self.turns * self.turns

    def splittings(self) -> Iterator[Self]:
        """With just enough blocks to fill the card a whole number of times."""
        if self.stages < 3:
            return
        fewest = -(-summed_pixels(self.problem) // hardware.MAX_SUM_TERMS)
        waves, cores = -(-fewest * self.tiles // self.device.cores), self.device.cores
        for splits in sorted(
            {min(self.steps, n * cores // self.tiles) for n in (waves, waves + 1)}
        ):
            yield dataclasses.replace(self, splits=splits)

    @functools.cached_property
    def seconds(self) -> float:
        problem, device = self.problem, self.device
        store = math.prod(self.warpgroup_tile) * hardware.STORE_CYCLES + hardware.LATENCY_CYCLES
        waves = -(-self.tiles * self.splits // device.cores)
        cycles = waves * (-(-self.steps // self.splits) * self.step_cycles() + store)
        memory = problem.bytes_moved / device.bandwidth
        seconds = hardware.START_SECONDS + hardware.overlapped(cycles / hardware.CLOCK, memory)
        if self.parts > 1:
            seconds += (
                LAUNCH_SECONDS + 4 * self.parts * math.prod(problem.conv.w_shape) / device.bandwidth
            )
        tensors = (problem.source, problem.target)
        return seconds + sum(transpose_seconds(device, t, problem.dtype.itemsize) for t in tensors)

    def build(self) -> GpuCall:
        problem, conv = self.problem, self.problem.conv
        builder = CallBuilder(problem.label, self.device.arch)
        # Stores are scattered unless a channel axis is the fastest.
        k_axis, c_axis, *tap_axes = conv.w_axes
        order = list(range(len(conv.w_axes)))
        if order[-1] in tap_axes:
            order = [*tap_axes, c_axis, k_axis]
        strides = conv.w_strides(order)
        offsets = [
            sum(r * stride for r, stride in zip(tap, strides.taps, strict=True))
            for tap in itertools.product(*map(range, conv.filter_size))
        ]
        tap_offsets = Table([offsets[tap.number] for tap in walk(conv, Role.WGRAD, 0).taps])
        tile = self.add_tile(builder, strides, tap_offsets)
        target = builder.buffer(Access.RESULT, conv.w_shape, problem.out_dtype, order)
        producer_registers, consumer_registers = hardware.registers(self.rewrites)
        constants: dict[str, Constant] = {
            **tile,
            "kType": problem.dtype,
            "kGroups": conv.groups,
            "kGroupTiles": self.group_tiles,
            "kGroupStride": strides.group,
            "kBlocks": self.warpgroup_tile[0],
            "kWidth": self.warpgroup_tile[1],
            "kTakeTurns": self.turns > 1,
            "kStages": self.stages,
            "kSteps": self.steps,
            "kSplits": self.splits,
            "kTarget": builder.partial_sums([target], self.parts) if self.parts > 1 else target,
            "kOutType": FLOAT32 if self.parts > 1 else problem.out_dtype,
            "kWeights": math.prod(conv.w_shape),
            "kSharedBytes": self.device.shared_bytes,
            "kProducerRegisters": producer_registers,
            "kConsumerRegisters": consumer_registers,
        }
        builder.launch(
            self.header,
            self.function,
            constants,
            self.tiles * self.splits,
            hardware.THREADS,
            self.device.shared_bytes,
            takes_tensor_maps=True,
        )
        return builder.finish()
