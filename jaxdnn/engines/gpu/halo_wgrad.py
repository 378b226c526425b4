"""Plans wgrad on matrix cores for layers with few channels or narrow groups: halo_wgrad.cuh.

Tuples of sizes have four entries: samples, Z, Y and X.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import convolution, halo
from jaxdnn.engines.gpu.builder import CallBuilder, Constant
from jaxdnn.engines.gpu.cost import (
    partial_sums_seconds,
    transpose_seconds,
)
from jaxdnn.engines.gpu.geometry import conv_index_type
from jaxdnn.engines.gpu.halo import CHUNK_BYTES, Layout
from jaxdnn.engines.gpu.halo_slab import (
    FRAGMENT_M,
    FRAGMENT_N,
    Budget,
    four_axes,
    slabs,
)
from jaxdnn.engines.gpu.halo_wgrad_block import LANES, MOST_ZERO_BYTES, Block, Sizes, target_size
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.programs import FLOAT32
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.runtime.gpu_call import GpuCall

_MOST_PLANS = 12
_BUDGETS_ON_UNITS = (
    Budget(1, 8, 36),
    Budget(1, 12, 24),
    Budget(2, 8, 14),
    Budget(2, 4, 36),
    Budget(3, 4, 20),
)
_BUDGETS_OF_FMA = (Budget(1, 8, 4), Budget(2, 4, 4))
# The most steps in one running sum, whose errors a float32 result would show.
_LONGEST_SUM, _LONGEST_ROUNDED_SUM = 1024, 16384

_MEMORY_EFFICIENCY = 0.96
_MEMORY_LATENCY = 9e-7
_WARPS_FOR_HALF_SPEED = 2


class Memory(NamedTuple):
    """A block's shared memory: zeros, then the two boxes of each stage."""

    layouts: tuple[Layout, ...]
    runs: Sizes  # see kRun
    zero_bytes: int
    stage_bytes: int
    nbytes: int


@dataclasses.dataclass(frozen=True)
class HaloWgradPlan(GpuPlan[ConvProblem]):
    block: Block
    tile: Sizes
    stages: int

    @property
    def config(self) -> str:
        block, tile = self.block, "x".join(map(str, self.tile))
        choices = f"slab={block.slab} tile={tile} stages={self.stages} resident={block.resident}"
        return f"{choices} parts={self._schedule[1]}" + " planar" * block.planar

    @functools.cached_property
    def tile_counts(self) -> Sizes:
        return tuple(
            -(-s // t) for s, t in zip(target_size(self.problem.conv), self.tile, strict=True)
        )

    @property
    def steps(self) -> int:
        return -(-math.prod(self.tile) // self.block.depth)

    @functools.cached_property
    def memory(self) -> Memory:
        block, tile, slab = self.block, self.tile, self.block.slab
        strides = tuple(stride for stride, _ in block.windows)
        layouts = (
            _lay_out(block.halo(tile), strides, tile, block.pixel_bytes[0]),
            _lay_out(tile, (1, 1, 1, 1), tile, block.pixel_bytes[1]),
        )
        aligned = math.gcd(tile[3], target_size(self.problem.conv)[3], block.depth // slab.warps_k)
        runs, zero_bytes = [], CHUNK_BYTES
        for layout, cut in zip(layouts, block.cuts, strict=True):
            run, pitch = 1 if cut.in_chunks else aligned, layout.offset(3, layout.cells[3])
            while run > 1 and run * pitch > MOST_ZERO_BYTES:
                run //= 2
            runs.append(run)
            zero_bytes = max(zero_bytes, (run - 1) * pitch + CHUNK_BYTES)
        zero_bytes = -(-zero_bytes // 128) * 128
        stage_bytes = sum(layout.nbytes for layout in layouts)
        joining = 16 * block.threads * slab.fragments_n * (slab.warps_k > 1)
        nbytes = max(zero_bytes + self.stages * stage_bytes, joining)
        return Memory(layouts, tuple(runs), zero_bytes, stage_bytes, nbytes)

    @functools.cached_property
    def _schedule(self) -> tuple[float, int]:
        """The seconds, and the parts that the tiles are shared out in."""
        problem, device, block, slab = self.problem, self.device, self.block, self.block.slab
        tiles, copies = math.prod(self.tile_counts), slab.copies(problem.conv)
        rate = device.fma_flops / 2 / LANES / device.cores
        alone = block.tile_slots(math.prod(self.tile), math.prod(block.halo(self.tile))) / rate
        memory = problem.bytes_moved / (device.bandwidth * _MEMORY_EFFICIENCY)
        storing = 30 * slab.warps * slab.fragments_m * slab.fragments_n / rate
        is_exact = problem.out_dtype == FLOAT32 and not problem.allow_tf32
        longest = _LONGEST_SUM if is_exact else _LONGEST_ROUNDED_SUM
        fewest = -(-tiles // max(1, longest // self.steps))
        places = device.cores * block.resident

        def seconds(parts: int) -> float:
            turns, on_core = -(-tiles // parts), -(-parts * copies // device.cores)
            warps = min(on_core, block.resident) * slab.warps
            compute = on_core * (turns * alone + storing) * (1 + _WARPS_FOR_HALF_SPEED / warps)
            waves = -(-on_core // block.resident)
            waiting = waves * turns * _MEMORY_LATENCY / (self.stages - 1)
            summed = convolution.summed_elements(problem, parts)
            ends = LAUNCH_SECONDS + waves * (_MEMORY_LATENCY + alone)
            busy = (compute**4 + memory**4 + waiting**4) ** 0.25
            return busy + ends + partial_sums_seconds(device, parts, summed)

        waves = (0, 0.5, 1, 2, 3) if 8 * copies > places else (0.5, 1)
        counts = {min(tiles, max(fewest, int(each * places) // copies)) for each in waves}
        return min((seconds(parts), parts) for parts in counts)

    @functools.cached_property
    def seconds(self) -> float:
        conv, itemsize = self.problem.conv, self.problem.dtype.itemsize
        operands = zip((conv.x, conv.y), self.block.accesses, strict=True)
        copies = (transpose_seconds(self.device, t, itemsize) for t, a in operands if not a.planar)
        return self._schedule[0] + sum(copies)

    def _side(self, which: int) -> dict[str, Constant]:
        """The constants of x (0) or of dy (1)."""
        conv, block, slab, memory = self.problem.conv, self.block, self.block.slab, self.memory
        side, cut, access = block.sides[which], block.cuts[which], block.accesses[which]
        layout, ones, zeros = memory.layouts[which], (1, 1, 1, 1), (0, 0, 0, 0)
        if which == 0:
            tensor, taps, tap_boxes = conv.x, slab.taps, slab.tap_boxes(conv)
            lines = slab.warps_m * slab.fragments_m * FRAGMENT_M
            tap_strides = four_axes(conv.w_strides().taps, 0)
            window = {
                "start": four_axes(tuple(-low for low, _ in conv.padding), 0),
                "dilation": four_axes(conv.dilation),
                "taps": four_axes(conv.filter_size),
                "tap_stride": tuple(-each if conv.flip else each for each in tap_strides),
            }
        else:
            tensor, taps, tap_boxes = conv.y, ones, ones
            lines = slab.warps_n * slab.fragments_n * FRAGMENT_N
            window = {"start": zeros, "dilation": zeros, "taps": ones, "tap_stride": zeros}
        overruns = []
        for axis, size in enumerate((tensor.batch, *four_axes(tensor.size)[1:])):
            last = (self.tile_counts[axis] - 1) * self.tile[axis] * layout.cells[axis]
            last += (tap_boxes[axis] - 1) * taps[axis] * window["dilation"][axis]
            start = window["start"][axis]
            overruns.append(start < 0 or start + last + layout.extents[axis] > size)
        is_ragged = conv.groups % (slab.bundles * slab.bundle_groups) != 0
        is_ragged |= cut.channels > access.unit and cut.channels % cut.padded != 0
        box = halo.box_constants(
            tensor, layout, access, block.units[which], block.threads, overruns, None, is_ragged
        )
        return {
            **window,
            "Box": {**box, "Index": conv_index_type(conv)},
            "Taps": _grid(taps),
            "stride": layout.cells,
            "pitch": tuple(layout.offset(axis, cell) for axis, cell in enumerate(layout.cells)),
            "kOffset": memory.zero_bytes + which * memory.layouts[0].nbytes,
            "kRun": memory.runs[which],
            "kChannels": side.channels,
            "kWeightStride": side.w_stride,
            "kPadded": cut.padded,
            "kWidth": cut.width,
            "kSlices": cut.slices,
            "kInChunks": cut.in_chunks,
            "kInPairs": which == 0 and block.in_pairs,
            "kSpareLines": lines > math.prod(taps) * cut.width,
        }

    def build(self) -> GpuCall:
        problem, conv, block, slab = self.problem, self.problem.conv, self.block, self.block.slab
        builder, parts = CallBuilder(problem.label, self.device.arch), self._schedule[1]
        planar = (block.accesses[0].planar, block.accesses[1].planar)
        target, copies = block.sides[1], slab.copies(conv)
        taps = zip(conv.filter_size, conv.w_strides().taps, strict=True)
        is_small = slab.fragments_m * slab.fragments_n <= 10 and block.on_units
        constants: dict[str, Constant] = {
            **convolution.add_buffers(builder, problem, parts, planar),
            "kOnUnits": block.on_units,
            "SourceSide": self._side(0),
            "TargetSide": self._side(1),
            "Pixels": _grid(self.tile),
            "Tiles": _grid(self.tile_counts),
            "TapBoxes": _grid(slab.tap_boxes(conv)),
            "target_size": target_size(conv),
            "kFirstTap": sum((size - 1) * stride for size, stride in taps) if conv.flip else 0,
            "kThreads": block.threads,
            "kBundleGroups": slab.bundle_groups,
            "kBundles": slab.bundles,
            "kWarpsM": slab.warps_m,
            "kWarpsN": slab.warps_n,
            "kWarpsK": slab.warps_k,
            "kFragmentsM": slab.fragments_m,
            "kFragmentsN": slab.fragments_n,
            "kSlabs": copies,
            "kParts": parts,
            "kStages": self.stages,
            "kStageBytes": self.memory.stage_bytes,
            "kZeroBytes": self.memory.zero_bytes,
            "kUnroll": 2 if is_small else 1,
            "kResultVector": math.gcd(2, target.channels, slab.target.padded)
            if target.w_stride == 1
            else 1,
        }
        shape = (parts * copies, block.threads, self.memory.nbytes, block.resident)
        builder.launch("halo_wgrad.cuh", "halo_wgrad", constants, *shape)
        return builder.finish()


def _grid(counts: Sizes) -> dict[str, Constant]:
    return {"count": counts, "kTotal": math.prod(counts)}


def _lay_out(extents: Sizes, cells: Sizes, counts: Sizes, pixel_bytes: int) -> Layout:
    if cells[3] * pixel_bytes >= CHUNK_BYTES:
        return halo.lay_out(extents, cells, counts, pixel_bytes)
    # Neighbouring windows share banks without conflict. A few rows of them must not.
    pitches = [pixel_bytes]
    for extent in reversed(extents):
        size = extent * pitches[0]
        pitches.insert(0, size + (48 - size) % (128 if size > 128 else 32))
    return Layout(extents, cells, tuple(pitches[1:]), (0, 0, 0, 0), pitches[0])


def _fitted(block: Block) -> Iterator[HaloWgradPlan]:
    """The best tile that fits with two stages, and with more if copies need no registers."""
    if max(block.units) > block.threads or block.spare_registers < (0 if block.is_async else 12):
        return
    for stages in (2, 4 if block.resident == 1 else 3)[: 1 + block.is_async]:
        for tile in block.tiles(stages):
            plan = HaloWgradPlan(block.problem, block.device, block, tile, stages)
            if plan.memory.nbytes <= block.shared_bytes:
                yield plan
                break


@functools.lru_cache(maxsize=256)
def plans(problem: ConvProblem, device: Device) -> tuple[HaloWgradPlan, ...]:
    """The best first. There are none if no tile fits."""
    conv, on_units = problem.conv, convolution.uses_matrix_units(problem, device)
    is_planar = (conv.x.is_planar or conv.y.is_planar) and not problem.is_fused
    sides, whole = convolution.sides(problem), four_axes(conv.filter_size)
    # The halo of a widely dilated axis is mostly unused, so its taps may go to different blocks.
    apart = tuple(1 if d > 4 else f for f, d in zip(whole, four_axes(conv.dilation), strict=True))
    found = [
        plan
        for budget in (_BUDGETS_ON_UNITS if on_units else _BUDGETS_OF_FMA)
        for filter_size in dict.fromkeys((whole, apart))
        for slab in slabs(conv, problem.dtype, on_units, budget, filter_size)
        for planar in dict.fromkeys((False, is_planar))
        for plan in _fitted(Block(problem, device, slab, budget.resident, planar, sides))
    ]
    return tuple(sorted(dict.fromkeys(found), key=lambda plan: plan.seconds)[:_MOST_PLANS])
