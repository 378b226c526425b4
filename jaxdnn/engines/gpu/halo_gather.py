"""Plans for halo_gather.cuh: fprop and dgrad of thin and grouped layers, on matrix cores."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import halo_cost
from jaxdnn.engines.gpu.builder import FLOAT32, CallBuilder, Constant
from jaxdnn.engines.gpu.convolution import (
    add_buffers,
    sides,
    w_tap_strides,
)
from jaxdnn.engines.gpu.geometry import AXIS_NAMES, axis_constants, in_three_dimensions, three_axes
from jaxdnn.engines.gpu.halo import box_constants
from jaxdnn.engines.gpu.halo_band import bands
from jaxdnn.engines.gpu.halo_schedule import BATCH_REGISTERS, Schedule, Setting, Tiling, setting_of
from jaxdnn.engines.gpu.halo_tiles import cells_for, column_choices
from jaxdnn.engines.gpu.plan import GpuPlan
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.problems.tensor import Activation
from jaxdnn.runtime import gpu_call

_PACK_THREADS = 256
_UNROLLED_PRODUCTS = 160
_LONGEST_SUM = 2**16
_MOST_PLANS = 12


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
        return halo_cost.seconds(self.problem, self.device, self.schedule)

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
            registers = None if name == "Source" and self.schedule.ahead else BATCH_REGISTERS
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
    setting = setting_of(problem, device)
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
