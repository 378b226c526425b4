"""Plans for csrc/gpu/sm90/gather.cuh: fprop and dgrad."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu.builder import CallBuilder, Constant, Table
from jaxdnn.engines.gpu.cost import transpose_seconds
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.sm90 import hardware, operand
from jaxdnn.engines.gpu.sm90.hardware import PRODUCT_DEPTH_BYTES, PRODUCT_ROWS, ROW_BYTES
from jaxdnn.engines.gpu.sm90.stacked import StackedConv, group_channels
from jaxdnn.engines.gpu.sm90.walk import MAX_INDEX, Walk, spatial_axes, walk
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.problems.pointwise import Op, Program
from jaxdnn.problems.tensor import Activation
from jaxdnn.runtime.gpu_call import Access, GpuCall, TensorMap

# A warpgroup's blocks of 64 channels, and its pixels. Their product is bound by registers.
_TILES = ((1, 256), (1, 224), (1, 192), (1, 128), (1, 64), (2, 128), (2, 64))
_SPARE_REGISTERS = 36  # addresses, counters and temporaries


class Rings(NamedTuple):
    source_stages: int
    weight_stages: int
    resident_weights: bool
    lookahead: float  # the taps by which the copies can run ahead of the products


@functools.lru_cache(maxsize=8192)
def _best_rings(
    room: int,
    source_bytes: int,
    weight_bytes: int,
    steps: int,
    taps_per_box: float,
    transforms: bool,
) -> Rings | None:
    """The division of shared memory that lets the copies run furthest ahead, if any fits."""
    # A stage that is being transformed is neither loading nor being multiplied.
    busy = 1.5 if transforms else 1
    options = []
    for sources in range(2, hardware.MAX_STAGES + 1):
        weights = (room - sources * source_bytes) // weight_bytes
        ahead = (sources - busy) * taps_per_box
        if weights >= steps:
            options.append(Rings(sources, steps, True, ahead))
        elif weights >= 2:
            weights = min(weights, hardware.MAX_STAGES)
            options.append(Rings(sources, weights, False, min(ahead, weights - 1)))
    return max(options, key=lambda r: r.lookahead * (1 + r.resident_weights), default=None)


@dataclasses.dataclass(frozen=True)
class GatherPlan(GpuPlan[ConvProblem]):
    shifted: int  # see walk.py
    blocks: int
    pixels: int
    take_turns: bool
    staged: int  # the pixels that pass through the epilogue's staging area at once
    # Whether a channels-first tensor is taken as it lies, and not transposed by XLA.
    planar_source: bool = False
    planar_target: bool = False

    @property
    def transforms(self) -> bool:
        return self.planar_source or self.problem.prologues[0] is not None

    @functools.cached_property
    def walk(self) -> Walk:
        return walk(self.problem.conv, self.problem.role, self.shifted)

    @property
    def epilogue(self) -> Program:
        return self.problem.epilogue or Program.store(self.problem.out_dtype)

    @property
    def tile_channels(self) -> int:
        return self.blocks * PRODUCT_ROWS * (1 if self.take_turns else 2)

    @property
    def channel_tiles(self) -> int:
        conv = self.problem.conv
        return conv.groups * -(-group_channels(conv, self.problem.target) // self.tile_channels)

    @property
    def point_tiles(self) -> int:
        return -(-self.walk.points // self.pixels)

    @property
    def walkers(self) -> int:
        """The blocks that share a tile of channels."""
        return min(self.point_tiles, max(1, self.device.cores // self.channel_tiles))

    @property
    def source_bytes(self) -> int:
        """Of one pixel of one group."""
        return group_channels(self.problem.conv, self.problem.source) * self.problem.dtype.itemsize

    @property
    def chunks(self) -> int:
        return -(-self.source_bytes // ROW_BYTES)

    @property
    def box_rows(self) -> int:
        return self.pixels + self.walk.halo_rows

    @property
    def source_stage_bytes(self) -> int:
        rows = -(-self.box_rows // 16) * 16
        return operand.copied_inputs(self.problem.prologues[0]) * rows * ROW_BYTES

    @functools.cached_property
    def rings(self) -> Rings | None:
        pitch = self.blocks * PRODUCT_ROWS * self.problem.out_dtype.itemsize + 16
        room = self.device.shared_bytes - hardware.BARRIER_BYTES - 2 * self.staged * pitch
        weight_bytes, steps = self.tile_channels * ROW_BYTES, self.chunks * len(self.walk.taps)
        taps_per_box = len(self.walk.taps) / len(self.walk.boxes)
        return _best_rings(
            room, self.source_stage_bytes, weight_bytes, steps, taps_per_box, self.transforms
        )

    @property
    def vectors_per_thread(self) -> int:
        """In one pass through the staging area."""
        return self.staged * self.blocks * self.problem.out_dtype.itemsize // 32

    @functools.cached_property
    def epilogue_batch(self) -> int:
        """The vectors whose loads a thread has in flight at once; 0 if not even one fits."""
        vector = 16 // self.problem.out_dtype.itemsize
        constant, per_vector = operand.held_registers(self.epilogue, vector)
        sums = vector * len(self.epilogue.sums)
        room = hardware.registers(self.transforms)[1]
        room -= _SPARE_REGISTERS + sums
        if room < self.blocks * self.pixels // 2:
            return 0
        room -= constant + vector + self.blocks * (self.pixels - self.staged) // 2
        most = min(8, room // (per_vector + 6))
        return max((n for n in range(1, most + 1) if self.vectors_per_thread % n == 0), default=0)

    @functools.cached_property
    def seconds(self) -> float:
        problem, rings = self.problem, self.rings
        assert rings is not None
        steps, boxes = self.chunks * len(self.walk.taps), self.chunks * len(self.walk.boxes)
        products = -(-min(self.source_bytes, ROW_BYTES) // PRODUCT_DEPTH_BYTES)
        blocks = self.tile_channels // PRODUCT_ROWS
        source_boxes = boxes * operand.copied_inputs(problem.prologues[0])
        weight_boxes = 0 if rings.resident_weights else steps * blocks
        main_loop = hardware.main_loop_cycles(
            steps,
            blocks * products,
            self.pixels,
            source_boxes + weight_boxes,
            source_boxes * self.box_rows + weight_boxes * PRODUCT_ROWS,
            hardware.transform_cycles(
                problem.prologues[0], problem.dtype.itemsize, boxes * self.box_rows
            )
            + boxes * hardware.SHARE_CYCLES * bool(problem.prologues[0])
            + boxes * self.box_rows * hardware.PLANAR_ROW_CYCLES * self.planar_source,
            rings.lookahead,
        )
        epilogue = len(self.walk.phases) * self._epilogue_cycles()
        if self.take_turns:
            tile = hardware.overlapped(main_loop, (main_loop + epilogue) / 2)
        else:
            tile = main_loop + epilogue
        waves = -(-self.channel_tiles * self.walkers // self.device.cores)
        cycles = waves * (
            -(-self.point_tiles // self.walkers) * tile + self.take_turns * epilogue / 2
        )
        memory = (problem.bytes_moved + self._write_penalty()) / self.device.bandwidth
        others = hardware.START_SECONDS + LAUNCH_SECONDS * bool(self.epilogue.sums)
        if not self.planar_source:
            others += transpose_seconds(self.device, problem.source, problem.dtype.itemsize)
        if not self.planar_target:
            others += transpose_seconds(self.device, problem.target, problem.out_dtype.itemsize)
        return others + hardware.overlapped(cycles / hardware.CLOCK, memory)

    def _write_penalty(self) -> float:
        """In bytes. Memory prefers whole pixels to parts of them that arrive at different times."""
        penalty = hardware.WRITE_COST
        if self.channel_tiles > 1:
            penalty += (
                hardware.SPLIT_WRITE_COST
                * ROW_BYTES
                / (self.tile_channels * self.problem.out_dtype.itemsize)
            )
        return penalty * self.epilogue.bytes_written(self.problem.target)

    def _epilogue_cycles(self) -> float:
        vector = 16 // self.problem.out_dtype.itemsize
        work = hardware.EPILOGUE_CYCLES * hardware.vector_instructions(self.epilogue, vector)
        work += hardware.PLANAR_STORE_CYCLES * self.planar_target
        if operand.held_registers(self.epilogue, vector)[1]:
            work += hardware.LOAD_CYCLES / self.epilogue_batch
        return self.pixels // self.staged * (hardware.PASS_CYCLES + self.vectors_per_thread * work)

    def _add_weights(self, builder: CallBuilder) -> dict[str, Constant]:
        conv, dtype = self.problem.conv, self.problem.dtype
        k_axis, c_axis, *tap_axes = conv.w_axes
        target, source = (k_axis, c_axis) if self.problem.role is Role.FPROP else (c_axis, k_axis)
        # The array's own layout serves if its taps are one run, and wgmma can take its last axis.
        order = list(range(len(conv.w_axes)))
        usable = (source, target) if dtype.itemsize == 2 else (source,)
        if order[-1] not in usable or any(b != a + 1 for a, b in itertools.pairwise(tap_axes)):
            order = [*tap_axes, target, source]
        buffer = builder.buffer(Access.OPERAND, conv.w_shape, dtype, order)
        strides = conv.w_strides(order)
        inner, outer = (k_axis, c_axis) if order[-1] == k_axis else (c_axis, k_axis)
        outer_stride = strides.in_channel if outer == c_axis else strides.out_channel
        tap_stride = strides.taps[-1] if tap_axes else outer_stride
        sizes = {k_axis: conv.group_out_channels, c_axis: conv.group_in_channels}
        tensor_map = TensorMap(
            buffer,
            operand.map_type(dtype),
            dims=(sizes[inner], sizes[outer], conv.taps, conv.groups),
            byte_strides=tuple(
                s * dtype.itemsize for s in (outer_stride, tap_stride, strides.group)
            ),
            box=(ROW_BYTES // dtype.itemsize, PRODUCT_ROWS, 1, 1),
            steps=(1, 1, 1, 1),
        )
        return {"kWeightMap": builder.tensor_map(tensor_map), "kTransposedWeights": inner == target}

    def build(self) -> GpuCall:
        problem, walk, rings, epilogue = self.problem, self.walk, self.rings, self.epilogue
        assert rings is not None
        builder = CallBuilder(problem.label, self.device.arch)
        prologue = problem.prologues[0]
        source = operand.add_operand(
            builder,
            prologue,
            problem.source,
            problem,
            walk,
            self.box_rows,
            self.planar_source,
        )
        weights = self._add_weights(builder)
        parts = self.walkers * (2 if self.take_turns else 1)
        axes = spatial_axes(problem.conv, problem.role)
        stored = [(epilogue.ops[output.value], output.dtype) for output in epilogue.outputs]
        producer_registers, consumer_registers = hardware.registers(self.transforms)
        groups, channels = problem.conv.groups, group_channels(problem.conv, problem.target)
        is_stacked = isinstance(problem.conv, StackedConv)
        pixels = problem.target.pixels // (groups if is_stacked else 1)
        constants: dict[str, Constant] = {
            "Source": builder.group(source),
            "Epilogue": builder.epilogue(epilogue, problem.target, parts, self.planar_target),
            **weights,
            "kGroups": groups,
            "kTargetChannels": channels,
            "kGroupChannels": 0 if is_stacked else channels,
            "kGroupPixels": pixels if is_stacked else 0,
            "kOutType": problem.out_dtype,
            "kStoresAnchor": not self.planar_target
            and stored == [(Op("anchor"), problem.out_dtype)],
            "kBlocks": self.blocks,
            "kPixels": self.pixels,
            "kTakeTurns": self.take_turns,
            "kStagedPixels": self.staged,
            "kEpilogueBatch": self.epilogue_batch,
            "kBoxRows": self.box_rows,
            "kSourceStages": rings.source_stages,
            "kWeightStages": rings.weight_stages,
            "kResidentWeights": rings.resident_weights,
            "kSharedBytes": self.device.shared_bytes,
            "kProducerRegisters": producer_registers,
            "kConsumerRegisters": consumer_registers,
            "kChannelTiles": self.channel_tiles,
            "kPointTiles": self.point_tiles,
            "kGridBlocks": self.channel_tiles * self.walkers,
            "kPhases": len(walk.phases),
            "kGridIsTarget": len(walk.phases) == 1 and walk.points == pixels,
            "target_size": tuple(axis.target_size for axis in axes),
            "target_step": tuple(axis.target_step for axis in axes),
            "phase_starts": Table([start for phase in walk.phases for start in phase.start]),
            "first_boxes": _starts([len(phase.boxes) for phase in walk.phases]),
            "first_taps": _starts([len(box.taps) for box in walk.boxes]),
            "shifts": Table([tap.shift for tap in walk.taps]),
            "weight_taps": Table([tap.number for tap in walk.taps]),
        }
        builder.launch(
            "sm90/gather.cuh",
            "wgmma_gather",
            constants,
            self.channel_tiles * self.walkers,
            hardware.THREADS,
            self.device.shared_bytes,
            takes_tensor_maps=True,
        )
        return builder.finish()


def _starts(counts: list[int]) -> Table:
    return Table(list(itertools.accumulate(counts, initial=0)))


def _planar_options(problem: ConvProblem, tensor: Activation) -> tuple[bool, ...]:
    is_plain = type(tensor) is Activation and problem.conv.groups == 1 and not problem.is_fused
    return (True, False) if is_plain and tensor.is_planar else (False,)


def gather_plans(problem: ConvProblem, device: Device) -> Iterator[GatherPlan]:
    boxes_before, conv = None, problem.conv
    padded_channels = -(-group_channels(conv, problem.target) // PRODUCT_ROWS) * PRODUCT_ROWS
    sources, targets = (_planar_options(problem, each) for each in (problem.source, problem.target))
    for shifted in range(len(problem.conv.in_size) + 1):
        path = walk(problem.conv, problem.role, shifted)
        stacked = problem.source.batch // problem.conv.batch
        if path.refusal or stacked * path.points > MAX_INDEX or len(path.boxes) == boxes_before:
            continue
        boxes_before = len(path.boxes)
        options = itertools.product(_TILES, (False, True), (1, 2, 4), sources, targets)
        for (blocks, pixels), take_turns, passes, planar_source, planar_target in options:
            plan = GatherPlan(
                problem,
                device,
                shifted,
                blocks,
                pixels,
                take_turns,
                pixels // passes,
                planar_source,
                planar_target,
            )
            if (
                plan.staged % 16 == 0
                and plan.staged * blocks >= (64 if passes > 1 else 32)
                and plan.tile_channels < 2 * padded_channels
                and plan.box_rows <= operand.MAX_BOX_ROWS
                and plan.epilogue_batch
                and plan.rings
            ):
                yield plan
