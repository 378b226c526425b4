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
    CORE_REGISTERS,
    MOST_REGISTERS,
    partial_sums_seconds,
    transpose_seconds,
)
from jaxdnn.engines.gpu.geometry import conv_index_type
from jaxdnn.engines.gpu.halo import CHUNK_BYTES, Access, Layout
from jaxdnn.engines.gpu.halo_slab import (
    FRAGMENT_M,
    FRAGMENT_N,
    Budget,
    Cut,
    Slab,
    even_share,
    four_axes,
    shared_reads,
    slabs,
)
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.programs import FLOAT32, footprint
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.runtime.gpu_call import GpuCall

_LANES = 32
_MOST_PLANS = 12
_BUDGETS_ON_UNITS = (
    Budget(1, 8, 36),
    Budget(1, 12, 24),
    Budget(2, 8, 14),
    Budget(2, 4, 36),
    Budget(3, 4, 20),
)
_BUDGETS_OF_FMA = (Budget(1, 8, 4), Budget(2, 4, 4))
_MOST_ZERO_BYTES = 2048
# The most steps in one running sum, whose errors a float32 result would show.
_LONGEST_SUM, _LONGEST_ROUNDED_SUM = 1024, 16384

_MEMORY_EFFICIENCY = 0.96
_CACHE_OVER_MEMORY = 1.8  # in bandwidth
_SECTOR_BYTES = 32
_MEMORY_LATENCY = 9e-7
_SLOTS_PER_READ = 4  # instructions that a core issues during one pass over shared memory's banks
_WARPS_FOR_HALF_SPEED = 2
_ROW_PIXELS = 0.5  # what starting a row of a tile costs

Sizes = tuple[int, ...]


class Costs(NamedTuple):
    """For a block, in the time that a core takes to issue one instruction."""

    step: float  # of all warps
    source_pixel: float
    target_pixel: float
    tile: float


@dataclasses.dataclass(frozen=True)
class Block:
    """A slab with its operands: all that is known before a tile is chosen."""

    problem: ConvProblem
    device: Device
    slab: Slab
    resident: int
    planar: bool

    @property
    def threads(self) -> int:
        return self.slab.warps * _LANES

    @property
    def depth(self) -> int:
        """The pixels of one step of all warps."""
        return self.slab.warps_k * 2 * CHUNK_BYTES // self.problem.dtype.itemsize

    @functools.cached_property
    def on_units(self) -> bool:
        return convolution.uses_matrix_units(self.problem, self.device)

    @property
    def in_pairs(self) -> bool:
        """Whether a lane reads two channels of x at once."""
        return self.on_units and self.problem.dtype == FLOAT32 and self.slab.source.width % 2 == 0

    @functools.cached_property
    def cuts(self) -> tuple[Cut, Cut]:
        return self.slab.source, self.slab.target

    @functools.cached_property
    def accesses(self) -> tuple[Access, ...]:
        conv, dtype = self.problem.conv, self.problem.dtype
        sides = zip(_sides(self.problem), (conv.x, conv.y), self.cuts, strict=True)
        return tuple(
            halo.source_access(side.program, dtype, self.planar and t.is_planar, *cut[:2])
            for side, t, cut in sides
        )

    @functools.cached_property
    def units(self) -> Sizes:
        pairs = zip(self.cuts, self.accesses, strict=True)
        return tuple(self.slab.bundles * cut.padded // access.unit for cut, access in pairs)

    @functools.cached_property
    def pixel_bytes(self) -> Sizes:
        return tuple(self.slab.bundles * c.padded * self.problem.dtype.itemsize for c in self.cuts)

    @functools.cached_property
    def is_async(self) -> bool:
        return all(access.is_async for access in self.accesses)

    @functools.cached_property
    def pixel_registers(self) -> Sizes:
        """Of all threads, while the pixel is in flight."""
        pairs = zip(self.units, self.accesses, strict=True)
        return tuple(0 if access.is_async else units * access.registers for units, access in pairs)

    @functools.cached_property
    def spare_registers(self) -> int:
        """What a thread has left for loads in flight."""
        slab, warps = self.slab, -(-self.slab.warps * self.resident // 4) * 4
        allowed = min(MOST_REGISTERS, CORE_REGISTERS // (warps * _LANES) // 8 * 8)
        m, n = slab.fragments_m, slab.fragments_n
        offsets = m * (1 if slab.source.in_chunks or self.in_pairs else 2)
        fragments = 2 * n + 12 if self.on_units else 16 * n + 64
        prologues = [a.vectors * footprint(a.program, a.vector).held + 8 for a in self.accesses]
        bookkeeping = 24 if self.is_async else 36
        return allowed - 4 * m * n - offsets - max(fragments, *prologues) - bookkeeping

    @functools.cached_property
    def windows(self) -> tuple[tuple[int, int], ...]:
        """The stride and the span of the slab's taps along each axis."""
        conv = self.problem.conv
        axes = zip(four_axes(conv.stride), self.slab.taps, four_axes(conv.dilation), strict=True)
        return tuple((stride, (taps - 1) * dilation + 1) for stride, taps, dilation in axes)

    def halo(self, tile: Sizes) -> Sizes:
        return tuple((t - 1) * s + span for t, (s, span) in zip(tile, self.windows, strict=True))

    @functools.cached_property
    def rates(self) -> tuple[Costs, ...]:
        """What the work takes of each limited thing: issue, shared memory, matrix units, cache."""
        slab, device, dtype = self.slab, self.device, self.problem.dtype
        m, n, warps = slab.fragments_m, slab.fragments_n, slab.warps
        slots = device.fma_flops / 2 / _LANES
        reads = m * shared_reads(slab.source, dtype, self.on_units)[0]
        reads += n * shared_reads(slab.target, dtype, self.on_units)[1]
        uneven = -(-warps * self.resident // 4) * 4 / (warps * self.resident)
        if self.on_units:
            product = 2 * FRAGMENT_M * FRAGMENT_N * 16 / device.matrix_flops * slots
            by_elements = (4 * m * (not slab.source.in_chunks), 2 * n * (not slab.target.in_chunks))
            step = m * n + 2 * m + n + 2.5 * sum(by_elements) + 14
        else:
            product, step = (
                0,
                (m * n * 4 + reads // 8) * self.depth // slab.warps_k + 2 * reads + 80,
            )
        moves, cache = [], []
        totals = (self.problem.conv.in_channels, self.problem.conv.out_channels)
        for access, units, channels in zip(self.accesses, self.units, totals, strict=True):
            needs = footprint(access.program, access.vector)
            each = 4 if access.is_async else needs.instructions + 4
            moves.append(units * (access.vectors * each + 6) / _LANES)
            loaded = units * access.vectors * needs.loaded_bytes
            if units * access.unit < channels and not access.planar:
                loaded += _SECTOR_BYTES * (1 + (loaded % _SECTOR_BYTES > 0))
            cache.append(loaded * slots / (_CACHE_OVER_MEMORY * device.bandwidth))
        writes = [nbytes / 128 * _SLOTS_PER_READ for nbytes in self.pixel_bytes]
        return (
            Costs(warps * step * uneven, moves[0], moves[1], 100 * warps),
            Costs(warps * reads * _SLOTS_PER_READ, writes[0], writes[1], 0),
            Costs(warps * m * n * product * uneven, 0, 0, 0),
            Costs(0, cache[0], cache[1], 0),
        )

    def tile_slots(self, pixels: int, halo_pixels: int) -> float:
        steps, total = -(-pixels // self.depth), 0.0
        for step, source, target, tile in self.rates:
            total += (steps * step + halo_pixels * source + pixels * target + tile) ** 2
        return math.sqrt(total)

    @functools.cached_property
    def shared_bytes(self) -> int:
        share = self.device.core_shared_bytes // self.resident - 1024
        return min(self.device.shared_bytes, share)

    def tiles(self, stages: int) -> list[Sizes]:
        """Those that seem to fit, with the best first."""
        batch, depth, height, width = size = _target_size(self.problem)
        (_, _), (step_z, span_z), (step_y, span_y), (step_x, span_x) = self.windows
        # What one pixel of each box takes of the scarcer of shared memory and registers.
        room = (self.shared_bytes - _MOST_ZERO_BYTES) / stages
        limits = [[(each + CHUNK_BYTES * (each > 16)) / room for each in self.pixel_bytes]]
        if not self.is_async:
            registers = 0.85 * self.threads * max(4, self.spare_registers)
            limits.append([each / registers for each in self.pixel_registers])
        workers = max(1, self.device.cores * self.resident // self.slab.copies(self.problem.conv))
        widths = {-(-width // pieces) for pieces in (1, 2, 3, 4)}
        widths.update(each for each in (4, 8, 16, 32, 64, 128, 256, 512) if each < width)
        scores = {}
        for z in {even_share(depth, most) for most in (1, 2, 4, 6)}:
            for x in widths:
                row, halo_row = z * x, ((z - 1) * step_z + span_z) * ((x - 1) * step_x + span_x)
                most = min(
                    (1 - halo_row * (span_y - step_y) * a) // (halo_row * step_y * a + row * b)
                    for a, b in limits
                )
                # Small problems need small tiles, to have work for every core.
                most = min(int(most), -(-math.prod(size) // (row * workers)))
                if most < 1:
                    continue
                y, n = even_share(height, most), 1
                halo_pixels = halo_row * ((y - 1) * step_y + span_y)
                if (z, y, x) == size[1:]:
                    fit = min(1 // (halo_pixels * a + row * y * b) for a, b in limits)
                    n = even_share(batch, max(1, min(int(fit), most // y)))
                count = -(-batch // n) * -(-depth // z) * -(-height // y) * -(-width // x)
                turns = -(-count // workers) + 0.5
                slots = self.tile_slots(n * y * row, n * halo_pixels)
                scores[n, z, y, x] = turns * slots * (1 + _ROW_PIXELS / x + 0.02 * (x % 16 > 0))
        return sorted(scores, key=scores.__getitem__)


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
        return tuple(-(-s // t) for s, t in zip(_target_size(self.problem), self.tile, strict=True))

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
        aligned = math.gcd(tile[3], _target_size(self.problem)[3], block.depth // slab.warps_k)
        runs, zero_bytes = [], CHUNK_BYTES
        for layout, cut in zip(layouts, block.cuts, strict=True):
            run, pitch = 1 if cut.in_chunks else aligned, layout.offset(3, layout.cells[3])
            while run > 1 and run * pitch > _MOST_ZERO_BYTES:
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
        rate = device.fma_flops / 2 / _LANES / device.cores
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
        side, cut, access = _sides(self.problem)[which], block.cuts[which], block.accesses[which]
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
        target, copies = _sides(problem)[1], slab.copies(conv)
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
            "target_size": _target_size(problem),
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


_sides = functools.lru_cache(maxsize=16)(convolution.sides)


def _target_size(problem: ConvProblem) -> Sizes:
    return (problem.conv.batch, *four_axes(problem.conv.out_size)[1:])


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
    whole = four_axes(conv.filter_size)
    # The halo of a widely dilated axis is mostly unused, so its taps may go to different blocks.
    apart = tuple(1 if d > 4 else f for f, d in zip(whole, four_axes(conv.dilation), strict=True))
    found = [
        plan
        for budget in (_BUDGETS_ON_UNITS if on_units else _BUDGETS_OF_FMA)
        for filter_size in dict.fromkeys((whole, apart))
        for slab in slabs(conv, problem.dtype, on_units, budget, filter_size)
        for planar in dict.fromkeys((False, is_planar))
        for plan in _fitted(Block(problem, device, slab, budget.resident, planar))
    ]
    return tuple(sorted(dict.fromkeys(found), key=lambda plan: plan.seconds)[:_MOST_PLANS])
