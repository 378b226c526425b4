"""Plans for csrc/gpu/sm90/wgrad.cuh."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu.builder import FLOAT32, CallBuilder, Constant, Table
from jaxdnn.engines.gpu.cost import transpose_seconds
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.sm90 import hardware, operand
from jaxdnn.engines.gpu.sm90.hardware import PRODUCT_DEPTH_BYTES, PRODUCT_ROWS, ROW_BYTES
from jaxdnn.engines.gpu.sm90.stacked import StackedConv
from jaxdnn.engines.gpu.sm90.walk import flat_walk, walk
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.problems.pointwise import Program
from jaxdnn.runtime.gpu_call import Access, GpuCall

# A warpgroup's blocks of 64 rows, and its columns. Their product is bound by registers.
_TILES = ((1, 256), (1, 192), (1, 128), (1, 64), (2, 128), (2, 64), (3, 64), (4, 64), (5, 64))
# Tensor cores truncate as they add, so the error of one running sum grows with its length.
_MAX_SPLIT_PIXELS = 2**16


def _summed_pixels(problem: ConvProblem) -> int:
    return problem.conv.batch * math.prod(problem.conv.out_size)


class Side(NamedTuple):
    prologue: Program | None
    all_boxes: int
    tile_boxes: int

    @property
    def tiles(self) -> int:
        return -(-self.all_boxes // self.tile_boxes)

    @property
    def is_half_empty(self) -> bool:
        return self.tile_boxes >= 2 * self.all_boxes

    @property
    def filled_boxes(self) -> int:
        return min(self.all_boxes, self.tile_boxes)


@dataclasses.dataclass(frozen=True)
class WgradPlan(GpuPlan[ConvProblem]):
    x_on_rows: bool
    blocks: int
    width: int
    pixels: int  # in one stage
    splits: int  # of each tile's pixels; 0 to deal all tiles' steps out evenly over the cores

    @functools.cached_property
    def sides(self) -> tuple[Side, Side]:
        """dy's and x's."""
        conv, box_channels = self.problem.conv, ROW_BYTES // self.problem.dtype.itemsize
        rows, columns = 2 * self.blocks * PRODUCT_ROWS // box_channels, self.width // box_channels
        dy_tile, x_tile = (columns, rows) if self.x_on_rows else (rows, columns)
        dy_prologue, x_prologue = self.problem.prologues
        return (
            Side(dy_prologue, -(-conv.group_out_channels // box_channels), dy_tile),
            Side(x_prologue, conv.taps * -(-conv.group_in_channels // box_channels), x_tile),
        )

    @property
    def tiles(self) -> int:
        return self.problem.conv.groups * math.prod(side.tiles for side in self.sides)

    @property
    def steps(self) -> int:
        return -(-_summed_pixels(self.problem) // self.pixels)

    @property
    def grid_blocks(self) -> int:
        return self.tiles * self.splits or self.device.cores

    @functools.cached_property
    def parts(self) -> int:
        """The most blocks that work on one tile."""

        def owner(step: int) -> int:
            return ((step + 1) * self.grid_blocks - 1) // (self.tiles * self.steps)

        starts = range(0, self.tiles * self.steps, self.steps)
        return self.splits or max(owner(at + self.steps - 1) - owner(at) + 1 for at in starts)

    @property
    def stages(self) -> int:
        boxes = sum(side.tile_boxes * operand.copied_inputs(side.prologue) for side in self.sides)
        room = self.device.shared_bytes - hardware.BARRIER_BYTES
        return min(hardware.MAX_STAGES, room // (boxes * self.pixels * ROW_BYTES))

    @property
    def rewrites(self) -> bool:
        return any(self.problem.prologues) or self.problem.dtype == FLOAT32

    @functools.cached_property
    def seconds(self) -> float:
        problem, itemsize = self.problem, self.problem.dtype.itemsize
        products = 2 * self.blocks * self.pixels * itemsize // PRODUCT_DEPTH_BYTES
        boxes = sum(side.filled_boxes * operand.copied_inputs(side.prologue) for side in self.sides)
        rewrite = sum(
            hardware.transform_cycles(side.prologue, itemsize, side.filled_boxes * self.pixels)
            + side.filled_boxes * self.pixels / 96 * hardware.SHARE_CYCLES * bool(side.prologue)
            + side.filled_boxes * hardware.TRANSPOSE_CYCLES * (itemsize == 4)
            for side in self.sides
        )
        lookahead = self.stages - 1 - self.rewrites / 2
        step = hardware.main_loop_cycles(
            1, products, self.width, boxes, boxes * self.pixels, rewrite, lookahead
        )
        store = self.blocks * self.width * hardware.STORE_CYCLES + hardware.LATENCY_CYCLES
        if self.splits:
            waves = -(-self.grid_blocks // self.device.cores)
            cycles = waves * (-(-self.steps // self.splits) * step + store)
        else:
            cycles = (
                self.tiles * (self.steps * step + self.parts * store) / self.grid_blocks + store
            )
        memory = problem.bytes_moved / self.device.bandwidth
        seconds = hardware.START_SECONDS + hardware.overlapped(cycles / hardware.CLOCK, memory)
        if self.parts > 1:
            partials = 4 * self.parts * math.prod(problem.conv.w_shape)
            seconds += LAUNCH_SECONDS + partials / self.device.bandwidth
        return seconds + sum(
            transpose_seconds(self.device, tensor, itemsize)
            for tensor in (problem.source, problem.target)
        )

    def build(self) -> GpuCall:
        problem, conv = self.problem, self.problem.conv
        builder = CallBuilder(problem.label, self.device.arch)
        x_walk = walk(conv, Role.WGRAD, 0)
        dy, x = (
            operand.add_operand(builder, prologue, tensor, problem, path, self.pixels)
            for prologue, tensor, path in zip(
                problem.prologues,
                (conv.y, conv.x),
                (flat_walk(conv.batch, conv.out_size), x_walk),
                strict=True,
            )
        )
        # Stores are scattered unless a channel axis is the fastest.
        k_axis, c_axis, *tap_axes = conv.w_axes
        order = list(range(len(conv.w_axes)))
        if order[-1] in tap_axes:
            order = [*tap_axes, c_axis, k_axis]
        strides = conv.w_strides(order)
        tap_offsets = [
            sum(r * stride for r, stride in zip(tap, strides.taps, strict=True))
            for tap in itertools.product(*map(range, conv.filter_size))
        ]
        dy |= {"kTaps": 1, "kChannelStride": strides.out_channel, "tap_offsets": Table([0])}
        x |= {"kTaps": conv.taps, "kChannelStride": strides.in_channel}
        x["tap_offsets"] = Table([tap_offsets[tap.number] for tap in x_walk.taps])
        target = builder.buffer(Access.RESULT, conv.w_shape, problem.out_dtype, order)
        if self.parts > 1:
            target = builder.partial_sums([target], self.parts)
        producer_registers, consumer_registers = hardware.registers(self.rewrites)
        constants: dict[str, Constant] = {
            "Rows": builder.group(x if self.x_on_rows else dy),
            "Columns": builder.group(dy if self.x_on_rows else x),
            "kGroups": conv.groups,
            "kGroupStride": strides.group,
            "kBlocks": self.blocks,
            "kWidth": self.width,
            "kPixels": self.pixels,
            "kStages": self.stages,
            "kSteps": self.steps,
            "kParts": self.parts,
            "kStreamed": not self.splits,
            "kGridBlocks": self.grid_blocks,
            "kTarget": target,
            "kOutType": FLOAT32 if self.parts > 1 else problem.out_dtype,
            "kWeights": math.prod(conv.w_shape),
            "kSharedBytes": self.device.shared_bytes,
            "kProducerRegisters": producer_registers,
            "kConsumerRegisters": consumer_registers,
        }
        builder.launch(
            "sm90/wgrad.cuh",
            "wgmma_wgrad",
            constants,
            self.grid_blocks,
            hardware.THREADS,
            self.device.shared_bytes,
            takes_tensor_maps=True,
        )
        return builder.finish()


def wgrad_plans(problem: ConvProblem, device: Device) -> Iterator[WgradPlan]:
    stage_pixels = [32] if problem.dtype == FLOAT32 else [128, 64, 32]
    if isinstance(problem.conv, StackedConv):
        # A ragged last step would run on into the next group.
        stage_pixels = [pixels for pixels in stage_pixels if _summed_pixels(problem) % pixels == 0]
    fewest_splits = -(-_summed_pixels(problem) // _MAX_SPLIT_PIXELS)
    for x_on_rows, (blocks, width), pixels in itertools.product(
        (True, False), _TILES, stage_pixels
    ):
        plan = WgradPlan(problem, device, x_on_rows, blocks, width, pixels, 1)
        columns, rows = plan.sides if x_on_rows else plan.sides[::-1]
        is_half_empty = (blocks > 1 and rows.is_half_empty) or (
            width > 64 and columns.is_half_empty
        )
        if plan.stages < 3 or is_half_empty or (plan.rewrites and blocks * width > 256):
            continue
        # Just enough blocks to fill the card a whole number of times.
        first_waves = -(-fewest_splits * plan.tiles // device.cores)
        waves = range(first_waves, first_waves + 2)
        splits = {min(plan.steps, count * device.cores // plan.tiles) for count in waves}
        for count in sorted(splits - {0}):
            yield dataclasses.replace(plan, splits=count)
        # Streamed blocks are at different pixels, so they share only what the L2 cache holds.
        is_small = problem.bytes_moved < hardware.L2_BYTES and fewest_splits == 1
        if (
            is_small
            and 3 * plan.tiles > device.cores
            and plan.tiles * plan.steps >= 8 * device.cores
        ):
            yield dataclasses.replace(plan, splits=0)
