"""Plans for halo_gather.cuh: fprop and dgrad of thin and grouped layers, on matrix cores."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import cost
from jaxdnn.engines.gpu.builder import FLOAT32, CallBuilder, Constant
from jaxdnn.engines.gpu.convolution import (
    add_buffers,
    sides,
    summed_elements,
    w_tap_strides,
)
from jaxdnn.engines.gpu.geometry import AXIS_NAMES, axis_constants, in_three_dimensions, three_axes
from jaxdnn.engines.gpu.halo import CHUNK_BYTES, Access, box_constants, lay_out, source_access
from jaxdnn.engines.gpu.halo_band import FRAGMENT_BYTES, Band, bands
from jaxdnn.engines.gpu.halo_tiles import LANES, Cells, Columns, cells_for, column_choices
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan
from jaxdnn.engines.gpu.programs import Footprint, footprint
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.problems.pointwise import Program
from jaxdnn.problems.tensor import Activation
from jaxdnn.runtime import gpu_call

_PACK_THREADS = 256
_BATCH_REGISTERS = 40  # for loads in flight
_MOST_AHEAD_REGISTERS = 112
_UNROLLED_PRODUCTS = 160
_MOST_PRODUCTS = 640  # in one step, which is always unrolled
_MOST_PASSES = 160
_LONGEST_SUM = 2**16
_MOST_PLANS = 12


class Setting(NamedTuple):
    """What all plans for a problem share."""

    on_units: bool
    programs: tuple[Program, ...]  # the source's, then the target's
    planar: tuple[bool, ...]
    transposes: float  # seconds


def _setting(problem: ConvProblem, device: Device) -> Setting:
    on_units = device.matrix_flops > 0 and (problem.dtype != FLOAT32 or problem.allow_tf32)
    tensors = ((problem.source, problem.dtype), (problem.target, problem.out_dtype))
    planar = (problem.source.is_planar, problem.target.is_planar)
    transposes = sum(
        cost.transpose_seconds(device, tensor, dtype.itemsize)
        for tensor, dtype in tensors
        if not tensor.is_planar
    )
    return Setting(on_units, tuple(side.program for side in sides(problem)), planar, transposes)


class Tiling:
    """What follows from a division of the work: the boxes in shared memory, and a tile's work."""

    def __init__(
        self, problem: ConvProblem, setting: Setting, band: Band, columns: Columns, cells: Cells
    ) -> None:
        self.setting, self.band, self.columns, self.cells = setting, band, columns, cells
        itemsize, out_size = problem.dtype.itemsize, problem.out_dtype.itemsize
        z, y, x = band.windows
        counts, rows, reach = cells.counts, cells.rows, band.reach
        self.warps = columns.bundles * columns.warps * cells.warps
        self.threads = LANES * self.warps
        bundles = problem.conv.groups // band.groups
        self.sets = -(-bundles // columns.bundles) * -(-band.targets // columns.slice)
        self.is_ragged = bool(bundles % columns.bundles or band.sources % band.slab)
        self.tiles = math.prod(cells.tiles)
        self.steps = -(-band.chunk_count // 2)

        steps = (1, z.step, rows * y.step, x.step)
        reach = (1, reach[0], reach[1] + (rows - 1) * y.step, reach[2])
        extents = [(n - 1) * step + r for n, step, r in zip(counts, steps, reach, strict=True)]
        self.source_box = lay_out(extents, steps, counts, columns.bundles * band.slab * itemsize)
        spans = (1, z.span, rows * y.span, x.span)
        extents = [count * span for count, span in zip(counts, spans, strict=True)]
        self.target_box = lay_out(
            extents, spans, counts, columns.bundles * columns.slice * out_size
        )

        prologue, epilogue = setting.programs
        self.source = source_access(
            prologue, problem.dtype, setting.planar[0], band.sources, band.slab
        )
        vector = math.gcd(band.targets, columns.slice, CHUNK_BYTES // out_size)
        self.target = Access(epilogue, problem.out_dtype, setting.planar[1], vector, vector, 1)
        self.source_units = columns.bundles * band.slab // self.source.unit
        self.target_units = columns.bundles * columns.slice // vector
        self.source_passes = self._passes(self.source_box.extents, self.source_units)
        self.target_passes = self._passes(self.target_box.extents, self.target_units)
        self.prologue: Footprint = footprint(prologue, self.source.vector)
        self.epilogue: Footprint = footprint(epilogue, vector)

        sums_bytes = 4 * self.threads * vector * bool(epilogue.sums)
        self.box_bytes = -(-max(self.source_box.nbytes, self.target_box.nbytes, sums_bytes) // 128)
        self.box_bytes *= 128
        self.weight_loads = self.steps * len(y.offsets) * columns.fragments  # of a warp, in a slab
        self.slab_bytes = columns.bundles * columns.warps * self.weight_loads * FRAGMENT_BYTES
        self.lines = len(set(band.lines(rows)))
        self.step_products = len(y.offsets) * columns.fragments * rows * cells.fragments

    def _passes(self, extents: Sequence[int], units: int) -> float:
        """An estimate, as lanes seldom fit a box exactly."""
        lanes = self.threads // units
        return 1.1 * math.prod(extents) / lanes + 0.4 if lanes else math.inf

    @property
    def is_compact(self) -> bool:
        """Whether the unrolled code is of a size that compiles quickly."""
        loads = self.source_passes * self.source.vectors
        return max(loads, self.target_passes) <= _MOST_PASSES and (
            self.step_products <= _MOST_PRODUCTS
        )


class Schedule:
    """How a tiling uses a core. With `ahead`, the next slab loads during this one's products."""

    def __init__(self, tiling: Tiling, device: Device, ahead: bool, prefetches: bool) -> None:
        self.tiling, self.ahead, self.prefetches = tiling, ahead, prefetches
        slabs, source = tiling.band.slabs, tiling.source
        boxes = tiling.box_bytes * (2 if ahead and source.is_async else 1)
        kept, streamed = (boxes + n * tiling.slab_bytes for n in (slabs, 1 + ahead))
        self.keeps_weights = kept <= max(streamed, device.shared_bytes)
        self.shared_bytes = kept if self.keeps_weights else streamed
        loading = 0 if source.is_async else tiling.source_passes * source.registers
        self.batches = 1 if ahead else max(1, math.ceil(loading / _BATCH_REGISTERS))
        self.registers = self._registers(loading / self.batches)
        self.fits = (
            self.shared_bytes <= device.shared_bytes
            and self.registers <= cost.MOST_REGISTERS
            and loading / self.batches <= _MOST_AHEAD_REGISTERS
        )
        by_memory = device.core_shared_bytes // (self.shared_bytes + 1024) or 1
        self.resident = min(by_memory, cost.resident_blocks(tiling.threads, self.registers))
        room = max(1, device.cores * self.resident // tiling.sets)
        self.workers = min(tiling.tiles, room)

    def _registers(self, loading: float) -> int:
        tiling, cells = self.tiling, self.tiling.cells
        results = 4 * cells.fragments * cells.rows * tiling.columns.fragments
        a, b = (4, 2) if tiling.setting.on_units else (16, 16)
        live_lines = min(tiling.lines, cells.rows + 2)
        operands = a * cells.fragments * live_lines + 2 * b * tiling.columns.fragments
        staging = loading + tiling.prologue.held * tiling.source.vectors + 16 * bool(loading)
        staging += loading * (self.batches > 1)  # the compiler overlaps batches
        sums = len(tiling.target.program.sums) * tiling.target.unit
        storing = tiling.epilogue.held - sums + 2 * tiling.target.unit
        storing += min(_BATCH_REGISTERS, tiling.target_passes * tiling.epilogue.loaded)
        carried = loading if self.ahead else 0
        most = max(
            results + operands + carried,
            staging + results * (tiling.band.slabs > 1),
            storing + carried,
        )
        return 8 * math.ceil((most + sums + 32) / 8)


def _blend(*times: float) -> float:
    """Of things that overlap, but not wholly where they are close."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _seconds(problem: ConvProblem, device: Device, schedule: Schedule) -> float:
    """Counts a tile's work in the cycles of a core that has 128 float32 lanes."""
    tiling = schedule.tiling
    band, cells, source, target = tiling.band, tiling.cells, tiling.source, tiling.target
    cycle = 2 * 128 * device.cores / device.fma_flops
    warps, slabs = tiling.warps, band.slabs
    products = warps * slabs * tiling.steps * tiling.step_products
    a_loads = warps * slabs * tiling.steps * tiling.lines * cells.fragments
    b_loads = warps * slabs * tiling.weight_loads
    results = warps * cells.fragments * cells.rows * tiling.columns.fragments
    staged = slabs * warps * tiling.source_passes
    stored = warps * tiling.target_passes
    streamed = 0 if schedule.keeps_weights else slabs * tiling.slab_bytes

    if tiling.setting.on_units:
        math_cycles = products * 4096 * device.cores / device.matrix_flops / cycle
        operand_cycles = 4 * a_loads + 2 * b_loads
        issued = products + b_loads + a_loads * (6 if problem.dtype == FLOAT32 else 1.5)
    else:
        issued = products * (8 * band.chunk + 4) + (a_loads + b_loads) * band.chunk * 3
        math_cycles, operand_cycles = issued / 4, 8 * (a_loads + b_loads)
    unit_bytes = source.unit * problem.dtype.itemsize
    out_bytes = target.unit * problem.out_dtype.itemsize
    accesses = 1 + tiling.epilogue.loaded_bytes / out_bytes
    moving_cycles = staged * (unit_bytes / 4 + 1.5 * source.vectors) + streamed / 128
    moving_cycles += results * (2 + 2 * (tiling.columns.slice % 2))
    moving_cycles += stored * (1 + accesses) * max(1, out_bytes / 4, target.unit * target.planar)
    per_vector = 4 if source.is_async else tiling.prologue.instructions + 2
    per_store = 10 + tiling.epilogue.instructions + 3 * target.unit * target.planar
    other = staged * (4 + source.vectors * per_vector) + stored * per_store + streamed / 128
    other += results * (4 + 4 * band.has_zeros) + warps * (90 * slabs + 80)

    source_run = tiling.columns.bundles * min(band.slab, band.sources) * problem.dtype.itemsize
    target_run = tiling.target_units * out_bytes
    if not source.planar and source_run < problem.source.channels * problem.dtype.itemsize:
        source_run = max(source_run + source_run % 32, 48)
    if not target.planar and tiling.sets > 1:
        target_run = max(target_run + 2 * (target_run % 32), 48)
    source_run *= tiling.prologue.loaded_bytes / (source.vector * problem.dtype.itemsize)
    cached = slabs * math.prod(tiling.source_box.extents) * source_run + streamed
    cached += math.prod(tiling.target_box.extents) * target_run * accesses
    core_bandwidth = device.bandwidth * cycle / device.cores
    memory = problem.bytes_moved / (tiling.tiles * tiling.sets) / 0.93
    memory = max(memory, cached / 1.7) / core_bandwidth

    # A block's phases follow one another. Blocks that share a core overlap.
    multiplying = _blend(math_cycles, operand_cycles) * (1 + 2 / warps)
    own = multiplying + _blend(moving_cycles, other / min(3, warps / 2.5)) + 150 * (slabs + 2)
    latency = (1000 if schedule.prefetches else 1300) * slabs * schedule.batches
    own = _blend(own, latency) if schedule.ahead else own + latency
    own += 1000 * bool(tiling.epilogue.loaded)
    blocks = schedule.workers * tiling.sets
    sharing = min(schedule.resident, -(-blocks // device.cores))
    core = _blend(math_cycles, operand_cycles + moving_cycles, (issued + other) / 3)
    waves = -(-blocks // (device.cores * schedule.resident))
    rounds = waves * -(-tiling.tiles // schedule.workers)
    memory *= tiling.tiles * tiling.sets / device.cores
    cycles = _blend(rounds * own, rounds * sharing * core, memory)
    cycles += waves * (2000 + schedule.keeps_weights * slabs * tiling.slab_bytes * sharing / 40)
    packing = 1.5 * LAUNCH_SECONDS + 4 * tiling.sets * slabs * tiling.slab_bytes / device.bandwidth
    summed = summed_elements(problem, schedule.workers)
    return (
        LAUNCH_SECONDS
        + packing
        + cycles * cycle
        + cost.partial_sums_seconds(device, schedule.workers, summed)
        + tiling.setting.transposes
    )


def _grid(counts: Sequence[int], steps: Sequence[int], starts: Sequence[int] = ()) -> Constant:
    return {"count": tuple(counts), "step": tuple(steps), "start": tuple(starts or (0,) * 4)}


def _overruns(
    tensor: Activation,
    tiles: Sequence[int],
    steps: Sequence[int],
    starts: Sequence[int],
    extents: Sequence[int],
) -> list[bool]:
    sizes = (tensor.batch, *in_three_dimensions(tensor.size, 1))
    axes = zip(sizes, tiles, steps, starts, extents, strict=True)
    return [at < 0 or at + (n - 1) * step + extent > size for size, n, step, at, extent in axes]


@dataclasses.dataclass(frozen=True)
class HaloPlan(GpuPlan[ConvProblem]):
    schedule: Schedule

    @functools.cached_property
    def seconds(self) -> float:
        return _seconds(self.problem, self.device, self.schedule)

    @property
    def config(self) -> str:
        tiling = self.schedule.tiling
        band, columns, cells = tiling.band, tiling.columns, tiling.cells
        shapes = {
            "cells": cells.counts,
            "position": [window.span for window in band.windows],
            "channels": (columns.bundles, band.slab, columns.slice),
            "warps": (cells.warps, columns.warps),
            "fragments": (cells.fragments, cells.rows, columns.fragments),
        }
        listed = (f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())
        return f"{' '.join(listed)} ahead={self.schedule.ahead} prefetch={self.schedule.prefetches}"

    def build(self) -> gpu_call.GpuCall:
        problem, schedule, tiling = self.problem, self.schedule, self.schedule.tiling
        band, columns, cells = tiling.band, tiling.columns, tiling.cells
        builder = CallBuilder(problem.label, self.device.arch)
        constants = add_buffers(builder, problem, schedule.workers, tiling.setting.planar)
        words = tiling.sets * band.slabs * tiling.slab_bytes // 4
        axes = zip(three_axes(problem.conv, problem.role), w_tap_strides(problem), strict=True)
        for name, window, axis in zip(AXIS_NAMES, band.windows, axes, strict=True):
            more = {"kSpan": window.span, "kWindowStart": window.start}
            constants[name] = builder.group(axis_constants(*axis) | more)
        constants |= {
            "kOnUnits": tiling.setting.on_units,
            "kPacked": builder.buffer(gpu_call.Access.WORKSPACE, (words,), FLOAT32),
            "kBundleGroups": band.groups,
            "kBundles": columns.bundles,
            "kSlice": columns.slice,
            "kSets": tiling.sets,
            "kSlab": band.slab,
            "kSlabs": band.slabs,
            "kSteps": tiling.steps,
            "kTapsY": len(band.windows[1].offsets),
            "kWarpsN": columns.warps,
            "kFragmentsN": columns.fragments,
        }
        packing = constants | band.weight_tables() | {"kPackThreads": _PACK_THREADS}
        blocks = -(-words // _PACK_THREADS)
        builder.launch("halo_weights.cuh", "halo_weights", packing, blocks, _PACK_THREADS)

        most_steps = max(1, _UNROLLED_PRODUCTS // tiling.step_products * tiling.setting.on_units)
        constants |= self._boxes(constants["Index"])
        constants |= band.source_tables(tiling.source_box, cells.rows)
        constants |= {
            "kThreads": tiling.threads,
            "kWorkers": schedule.workers,
            "kTiles": tiling.tiles,
            "kCells": math.prod(cells.counts),
            "kRows": cells.rows,
            "kWarpsM": cells.warps,
            "kFragmentsM": cells.fragments,
            "kUnroll": max(n for n in range(1, most_steps + 1) if tiling.steps % n == 0),
            "kAhead": schedule.ahead,
            "kPrefetches": schedule.prefetches,
            "kKeepsWeights": schedule.keeps_weights,
            "kBoxBytes": tiling.box_bytes,
            "kHasZeros": band.has_zeros,
        }
        builder.launch(
            "halo_gather.cuh",
            "halo_gather",
            constants,
            schedule.workers * tiling.sets,
            tiling.threads,
            schedule.shared_bytes,
            schedule.resident,
        )
        return builder.finish()

    def _boxes(self, index: Constant) -> dict[str, Constant]:
        problem, tiling = self.problem, self.schedule.tiling
        counts, tiles = tiling.cells.counts, tiling.cells.tiles
        halo_start = (0, *(window.start for window in tiling.band.windows))
        constants: dict[str, Constant] = {}
        for name, tensor, box, access, units, starts in (
            (
                "Source",
                problem.source,
                tiling.source_box,
                tiling.source,
                tiling.source_units,
                halo_start,
            ),
            (
                "Target",
                problem.target,
                tiling.target_box,
                tiling.target,
                tiling.target_units,
                (0,) * 4,
            ),
        ):
            steps = [count * cell for count, cell in zip(counts, box.cells, strict=True)]
            overruns = _overruns(tensor, tiles, steps, starts, box.extents)
            registers = None if name == "Source" and self.schedule.ahead else _BATCH_REGISTERS
            members = box_constants(
                tensor, box, access, units, tiling.threads, overruns, registers, tiling.is_ragged
            )
            constants[f"{name}Box"] = members | {"Index": index}
            constants[f"{name}Tiles"] = _grid(tiles, steps, starts)
            constants[f"{name}Cells"] = _grid(counts, box.cells)
        return constants


def _tilings(
    problem: ConvProblem, setting: Setting, shared_bytes: int, smallest: bool
) -> Iterator[Tiling]:
    conv, itemsize = problem.conv, problem.dtype.itemsize
    widest, budgets = (4, (16, 8, 4)) if setting.on_units else (2, (4, 2))
    for band in bands(conv, problem.role, itemsize):
        for columns in column_choices(band, conv.groups // band.groups, widest, shared_bytes):
            across = columns.bundles * columns.warps
            choices = {
                cells_for(
                    band,
                    conv.batch,
                    max(1, warps // across),
                    1 if smallest else most // columns.fragments,
                )
                for warps in ((2, 4) if smallest else (4, 8))
                for most in budgets
            }
            for cells in sorted(choices):
                yield Tiling(problem, setting, band, columns, cells)


def _varied(ranked: Sequence[HaloPlan]) -> tuple[HaloPlan, ...]:
    """Tuning gains little from near twins, so each plan makes the later ones like it dearer."""
    seen: collections.Counter[object] = collections.Counter()
    prices = []
    for plan in ranked:
        tiling = plan.schedule.tiling
        traits = (
            tiling.band,
            tiling.columns,
            (plan.schedule.ahead, plan.schedule.prefetches),
            tiling.threads,
        )
        prices.append(plan.seconds * (1 + 0.02 * sum(seen[trait] for trait in traits)))
        seen.update(traits)
    return tuple(
        ranked[i] for i in sorted(range(len(ranked)), key=prices.__getitem__)[:_MOST_PLANS]
    )


@functools.lru_cache(maxsize=1024)
def halo_plans(problem: ConvProblem, device: Device) -> tuple[HaloPlan, ...]:
    """The best few; none if sums are too long or no tile fits in shared memory."""
    if sides(problem)[0].channels * problem.conv.taps > _LONGEST_SUM:
        return ()
    setting = _setting(problem, device)
    for smallest in (False, True):
        schedules = (
            Schedule(tiling, device, *ahead)
            for tiling in _tilings(problem, setting, device.shared_bytes, smallest)
            if tiling.is_compact
            for ahead in ((True, False), (False, True), (False, False))
        )
        if plans := [HaloPlan(problem, device, each) for each in schedules if each.fits]:
            break
    return _varied(sorted(plans, key=lambda plan: plan.seconds)[: 5 * _MOST_PLANS])
