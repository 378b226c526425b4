"""The cost model of halo_gather.cuh."""

import math

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import cost
from jaxdnn.engines.gpu.builder import FLOAT32
from jaxdnn.engines.gpu.convolution import (
    summed_elements,
)
from jaxdnn.engines.gpu.halo_schedule import Schedule
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS
from jaxdnn.problems.conv import ConvProblem


def _blend(*times: float) -> float:
    """Of things that overlap, but not wholly where they are close."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def seconds(problem: ConvProblem, device: Device, schedule: Schedule) -> float:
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
