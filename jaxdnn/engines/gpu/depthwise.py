"""The solver for layers with one input channel in each group: depthwise.cuh."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import convolution, cost
from jaxdnn.engines.gpu.builder import FLOAT32, CallBuilder, Constant
from jaxdnn.engines.gpu.convolution import PortableConvSolver
from jaxdnn.engines.gpu.geometry import conv_index_type
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.programs import anchor_type
from jaxdnn.engines.gpu.slide_tiles import Tile, channel_vectors, programs, tiles
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.runtime.gpu_call import Access, GpuCall

_LONGEST_SUM = 4096  # terms that one thread adds up in float32
_MOST_TAPS = 16384
_SCRATCH = 4096  # floats of shared memory, for a block's sums
_TILES_OFFERED = 5


@dataclasses.dataclass(frozen=True)
class DepthwisePlan(GpuPlan[ConvProblem]):
    tile: Tile
    columns: int  # of a block, over channels
    rows: int  # of a block, over strips and pieces
    length: int  # of a piece, in rows
    ahead: int  # steps, for prefetching; 0 for none

    @property
    def is_wgrad(self) -> bool:
        return self.problem.role is Role.WGRAD

    @functools.cached_property
    def period(self) -> int:
        """The rows of a slide, filled up to whole pieces if several pieces nearly divide it."""
        rows = _slide_rows(self.problem, self.tile)
        count = -(-rows // self.length)
        return count * self.length if _cut(rows, count, self.tile) == self.length else rows

    @functools.cached_property
    def pieces(self) -> int:
        return -(-self.tile.samples * self.tile.y.spacing * self.period // self.length)

    @property
    def parts(self) -> int:
        return -(-self.pieces * self.tile.strips // self.rows)

    @property
    def lanes(self) -> int:
        return self.problem.conv.out_channels // self.tile.vector

    @property
    def blocks(self) -> int:
        loops = self.tile.loops if self.is_wgrad else 1
        return self.parts * -(-self.lanes // self.columns) * loops

    @property
    def resident(self) -> int:
        return _resident(self.tile, self.rows * self.columns, self.device)

    @functools.cached_property
    def seconds(self) -> float:
        problem, tile, device, y = self.problem, self.tile, self.device, self.tile.y
        rows = _slide_rows(problem, tile)
        stretches = (
            1 if self.period % self.length == 0 else self.length / rows + (self.length % rows > 0)
        )
        cuts = self.length % rows > 0
        steps = finishes = min(self.length, rows * stretches)
        if not self.is_wgrad:
            finishes += stretches * y.lag
            steps = self.length / rows * len(y.reading_steps) + cuts * y.lag
        ragged = 0 if y.tile == 1 else stretches * (-round(steps / stretches) % y.tile)
        steps, finishes = (steps + ragged) / y.tile, (finishes + ragged) / y.tile
        steps *= 1 if self.is_wgrad else tile.loops
        ring = tile.z.targets * y.targets * tile.x.targets * tile.vector
        instructions = steps * tile.step_instructions + finishes * tile.finish_instructions
        instructions += (
            steps * bool(self.ahead) * tile.z.tile * y.tile * tile.x.tile * (1 + self.is_wgrad)
        )
        instructions += tile.setup_instructions + stretches * (50 + ring * (1 + self.is_wgrad))

        warps = -(-self.rows * self.columns // device.wave_size)
        busiest = -(-self.blocks // device.cores)
        running = min(busiest, self.resident) * warps / 4
        rate = device.fma_flops / 2 / device.cores / 4 / device.wave_size
        compute = -(-busiest * warps // 4) * instructions / rate * (1 + 0.3 / running)
        halo = cuts * y.lag / self.length / 4
        sector = (
            32
            / (self.columns * tile.vector * problem.dtype.itemsize)
            * (self.columns < self.lanes and not tile.run)
        )
        memory = problem.bytes_moved * (1 + halo + sector / 4) / (device.bandwidth * 0.93)
        compute = max(compute, busiest * warps * steps * tile.cache_cycles / rate)
        memory = max(memory, problem.bytes_moved * busiest / self.blocks / 6e10)
        waves = max(1, busiest / self.resident)
        wait = 3.5e-7 if self.ahead or tile.loops > 1 else 5e-7
        waiting = waves * (steps * wait + (stretches + 1) * 7e-7)
        seconds = LAUNCH_SECONDS + (compute**4 + memory**4 + waiting**4) ** 0.25
        summed = convolution.summed_elements(problem, self.parts)
        seconds += cost.partial_sums_seconds(device, self.parts, summed)
        if not tile.run:
            tensors = (problem.conv.x, problem.conv.y)
            seconds += sum(
                cost.transpose_seconds(device, t, problem.dtype.itemsize) for t in tensors
            )
        return float(seconds)

    def _add_buffers(self, builder: CallBuilder) -> dict[str, Constant]:
        problem, conv, planar = self.problem, self.problem.conv, bool(self.tile.run)
        source, target = programs(problem)
        first = builder.prologue(source, problem.source, planar)
        if not self.is_wgrad:
            return {
                "Source": first,
                "kWeights": builder.buffer(Access.OPERAND, conv.w_shape, problem.dtype),
                "Epilogue": builder.epilogue(target, problem.target, self.parts, planar),
                "kType": problem.dtype,
                "kAnchorType": anchor_type(problem.epilogue, problem.out_dtype),
            }
        second = builder.prologue(target, problem.target, planar)
        dw = builder.buffer(Access.RESULT, conv.w_shape, problem.out_dtype)
        return {
            "Source": first,
            "Target": second,
            "kWeightCount": math.prod(conv.w_shape),
            "kResult": builder.partial_sums([dw], self.parts) if self.parts > 1 else dw,
            "kResultType": FLOAT32 if self.parts > 1 else problem.out_dtype,
        }

    def build(self) -> GpuCall:
        problem, conv, tile, y = self.problem, self.problem.conv, self.tile, self.tile.y
        builder = CallBuilder(problem.label, self.device.arch)
        strides, multiplier = conv.w_strides(), conv.group_out_channels
        are_neighbours = strides.group == multiplier and (
            multiplier == 1 or strides.out_channel == 1
        )
        source_vector, target_vector = channel_vectors(problem, tile.vector)
        steps = y.reading_steps
        first_step = steps.start if self.is_wgrad else min(steps.start, y.lag)
        constants: dict[str, Constant] = {
            **self._add_buffers(builder),
            "Index": conv_index_type(conv, math.prod(conv.w_shape) * self.parts**self.is_wgrad),
            "Z": tile.z.constants(),
            "Y": y.constants(),
            "X": tile.x.constants(),
            "kBatch": tile.samples,
            "kMultiplier": multiplier,
            "kGroupStride": strides.group,
            "kMemberStride": strides.out_channel,
            "kWeightVector": tile.vector if are_neighbours else 1,
            "kVector": tile.vector,
            "kSourceVector": source_vector,
            "kTargetVector": target_vector,
            "kPlanar": bool(tile.run),
            "kRun": max(tile.run, 1),
            "kLanes": self.lanes,
            "kColumns": self.columns,
            "kRows": self.rows,
            "kSlideRows": _slide_rows(problem, tile),
            "kPeriod": self.period,
            "kLength": self.length,
            "kPieces": self.pieces,
            "kLag": y.lag,
            "kFirstStep": first_step,
            "kEndStep": steps.stop,
            "kStepsLeaveSource": y.sources * y.spacing * y.loops > 1 or not steps,
            "kLowestRow": y.origins[0] + first_step * y.spacing * y.dimension.source_step,
            "kUnroll": tile.unroll
            if min(self.length, self.period) >= 2 * tile.unroll * y.tile
            else 1,
            "kAhead": self.ahead,
            "kScratch": _SCRATCH,
        }
        name = "depthwise_wgrad" if self.is_wgrad else "depthwise_gather"
        threads = self.rows * self.columns
        builder.launch("depthwise.cuh", name, constants, self.blocks, threads, 0, self.resident)
        return builder.finish()


def _slide_rows(problem: ConvProblem, tile: Tile) -> int:
    """What the pieces share out, for one sample: wgrad's steps, and otherwise target positions."""
    return max(1, len(tile.y.reading_steps)) if problem.role is Role.WGRAD else tile.y.rows


def _cut(rows: int, count: int, tile: Tile) -> int:
    """The length of about `count` equal pieces."""
    return -(-rows // count)


def _resident(tile: Tile, threads: int, device: Device) -> int:
    """Each of a core's four schedulers has a quarter of the registers, for whole waves."""
    each = cost.CORE_REGISTERS // 4 // (device.wave_size * -(-tile.registers // 8) * 8)
    waves = min(4 * each, cost.CORE_THREADS // device.wave_size)
    return max(1, waves // -(-threads // device.wave_size))


def _block(problem: ConvProblem, tile: Tile, device: Device) -> tuple[int, int]:
    """Columns and rows that leave few threads idle, and read long runs of memory."""
    lanes = problem.conv.out_channels // tile.vector
    if tile.run:
        workers = tile.samples * tile.strips * tile.y.rows
        rows = min(128, 1 << (workers - 1).bit_length())
        return min(lanes, 128 // rows), rows
    has_sums = problem.role is Role.WGRAD or bool(problem.epilogue and problem.epilogue.sums)
    lane_bytes = tile.vector * problem.dtype.itemsize
    return _block_for(lanes, lane_bytes, has_sums, device.wave_size)


@functools.lru_cache(maxsize=1024)
def _block_for(lanes: int, lane_bytes: int, has_sums: bool, wave_size: int) -> tuple[int, int]:
    def merit(block: tuple[int, int]) -> float:
        columns, rows = block
        channel_tiles, run = -(-lanes // columns), columns * lane_bytes
        threads = -(-columns * rows // (4 * wave_size)) * 4 * wave_size
        busy = lanes * rows / (channel_tiles * threads)
        # Where two blocks share a sector or a line of memory, both may have to fetch it.
        shared = sum(size / run / 8 for size in (32, 64, 128) if (run | lanes * lane_bytes) % size)
        return busy - shared * (channel_tiles > 1) - 0.3 * has_sums / rows - threads / 4096

    widths = {-(-lanes // count) for count in range(1, 9)} | {8, 16, 32, 64}
    blocks = [(c, t // c) for c in sorted(widths) for t in (128, 256) if c <= min(t, lanes)]
    return max(blocks, key=merit)


def _one_part_plan(problem: ConvProblem, device: Device, tile: Tile) -> Iterator[DepthwisePlan]:
    """A narrow and tall block for all of its channels' pixels, which saves adding up partials."""
    lanes = problem.conv.out_channels // tile.vector
    columns = 1 if tile.run else min(lanes, max(1, 32 // (tile.vector * problem.dtype.itemsize)))
    threads = min(512, _resident(tile, device.wave_size, device) * device.wave_size)
    rows, slides = _slide_rows(problem, tile), tile.samples * tile.y.spacing
    if pieces := threads // columns // tile.strips:
        length = (
            _cut(rows, pieces // slides, tile) if pieces >= slides else rows * -(-slides // pieces)
        )
        plan = DepthwisePlan(problem, device, tile, columns, 1, length, 0)
        if length * tile.z.targets * tile.x.targets * tile.y.dimension.target_step <= _LONGEST_SUM:
            yield dataclasses.replace(plan, rows=plan.pieces * tile.strips)


def _plans_of(problem: ConvProblem, device: Device, tile: Tile) -> Iterator[DepthwisePlan]:
    """With pieces that fill the GPU once, and a few times."""
    columns, block_rows = _block(problem, tile, device)
    is_wgrad = problem.role is Role.WGRAD
    rows, slides = _slide_rows(problem, tile), tile.samples * tile.y.spacing
    lanes = problem.conv.out_channels // tile.vector
    copies = -(-lanes // columns) * (tile.loops if is_wgrad else 1)
    wave = _resident(tile, columns * block_rows, device) * device.cores
    longest = rows * slides
    if is_wgrad or (problem.epilogue and problem.epilogue.sums):
        terms = tile.z.targets * tile.x.targets * tile.y.dimension.target_step
        longest = max(1, _LONGEST_SUM // terms)
    # Threads of one wave whose pieces end in different places would wait for each other.
    may_straddle = tile.strips % block_rows == 0 or (
        math.gcd(tile.strips, block_rows) * columns % device.wave_size == 0 and not tile.run
    )
    lengths = set()
    for waves in (1, 2, 4, 16):
        pieces = max(1, waves * wave // copies * block_rows // tile.strips)
        length = min(longest, -(-rows * slides // pieces))
        if may_straddle:
            lengths.add(length)
        if length >= rows:
            lengths.add(min(-(-length // rows), max(1, longest // rows)) * rows)
        else:
            lengths.add(min(longest, _cut(rows, rows // length, tile)))
    if tile.loops > 1 and not is_wgrad:
        lengths = {tile.y.tile}
    if is_wgrad:
        yield from _one_part_plan(problem, device, tile)
    for length in sorted(lengths):
        ahead = (
            3
            if tile.loops == 1 and length > 4 * tile.y.tile and tile.step_instructions < 600
            else 0
        )
        yield DepthwisePlan(problem, device, tile, columns, block_rows, length, ahead)


class PortableDepthwise(PortableConvSolver):
    name = "portable_depthwise"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := super().refusal(problem, device):
            return reason
        if (width := problem.conv.group_in_channels) > 1:
            return f"takes groups of one input channel, not {width}"
        if problem.conv.taps > _MOST_TAPS:
            return f"takes up to {_MOST_TAPS} taps, not {problem.conv.taps}"
        return None if tiles(problem) else "has no tile for this stride and channel multiplier"

    def plans(self, problem: ConvProblem, device: Device) -> list[DepthwisePlan]:
        fitting = [each for each in tiles(problem) if each.registers <= cost.most_registers(device)]
        by_tile = [
            sorted(_plans_of(problem, device, tile), key=lambda plan: plan.seconds)
            for tile in fitting or tiles(problem)
        ]
        by_tile.sort(key=lambda plans: plans[0].seconds)
        kinds = [[p for p in by_tile if (p[0].tile.samples == 1) == b] for b in (False, True)]
        offered = [
            plans[0] for plans in sorted(kinds[0][:7] + kinds[1][:3], key=lambda p: p[0].seconds)
        ]
        if problem.role is Role.WGRAD:
            single = sorted(
                (p for ps in by_tile for p in ps if p.parts == 1), key=lambda p: p.seconds
            )
            offered += [p for p in single[:2] if p.seconds < 2 * offered[0].seconds]
        for plans in by_tile[:2]:
            offered += plans[1:4]
        offered += [
            dataclasses.replace(plan, ahead=0 if plan.ahead else 2)
            for plan in offered[:4]
            if plan.tile.loops == 1 and plan.length > 2
        ]
        offered += [
            dataclasses.replace(plan, tile=plan.tile._replace(unroll=1))
            for plan in offered[:2]
            if plan.tile.unroll > 1
        ]
        offered += [dataclasses.replace(plan, ahead=6) for plan in offered[:1] if plan.ahead]
        return list(dict.fromkeys(offered))
