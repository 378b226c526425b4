"""A grid of sliding threads: its sizes, and a model of its time, fitted on an H100."""

import dataclasses
import functools
import math

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu import convolution, cost
from jaxdnn.engines.gpu.plan import GpuPlan
from jaxdnn.engines.gpu.slide_tiles import Tile
from jaxdnn.problems.conv import ConvProblem, Role

P = dict(launch=2.8, cg=0.1, cw=0.36, cv=0.03, idle=0.45, eff=1.0, hy=0.35, hx=0.02, drift=0.25, driftw=0.11, room=13.0, thrash=0.21, l0=0.2, l1=0.25, ls=1.2, ll=0.6, tail=0.8, p=4.5, plane=0.14, cache=1.0, fl=0.45, pf=0.2, l2=0.02)  # fmt: skip # noqa: E501
_SCHEDULERS = 4  # of a core
_CORE_BANDWIDTH = 2.5  # the most that one core gets, in even shares


def slide_rows(problem: ConvProblem, tile: Tile) -> int:
    """What the pieces share out, for one sample: wgrad's steps, and otherwise target positions."""
    return max(1, len(tile.y.reading_steps)) if problem.role is Role.WGRAD else tile.y.rows


def resident_waves(tile: Tile, device: Device) -> int:
    """On a core. Each scheduler has its own registers."""
    each = cost.CORE_REGISTERS // _SCHEDULERS // (device.wave_size * -(-tile.registers // 8) * 8)
    return min(_SCHEDULERS * each, cost.CORE_THREADS // device.wave_size)


def issue_seconds(device: Device) -> float:
    """For a scheduler to issue one instruction of a wave."""
    return 2 * device.cores * _SCHEDULERS * device.wave_size / device.fma_flops


def cache_cycles(problem: ConvProblem, tile: Tile, columns: int) -> float:
    """Of a wave's step: the L1 cache serves one line of 128 bytes at a time."""
    size = problem.dtype.itemsize
    pixel = size if tile.run else size * problem.conv.out_channels
    strips, width = (32, 0) if tile.run else (32 / min(columns, 32), tile.vector * size / 4)
    source, target = (
        max(1, width, strips * min(1, tile.x.tile * step * pixel / 128))
        for step in (tile.x.dimension.source_step, tile.x.dimension.target_step)
    )
    # Stores that fill only part of a sector are not merged on their way to L2.
    is_scattered = tile.run and problem.role is not Role.WGRAD and tile.x.targets > tile.run
    return tile.source_accesses * source + tile.target_accesses * target * (1 + 2 * is_scattered)


@dataclasses.dataclass(frozen=True)
class SlideGrid(GpuPlan[ConvProblem]):
    tile: Tile
    columns: int  # of a block, over channels
    rows: int  # of a block, over strips and pieces
    length: int  # of a piece, in rows
    ahead: int  # steps, for prefetching; 0 for none

    @property
    def is_wgrad(self) -> bool:
        return self.problem.role is Role.WGRAD

    @property
    def period(self) -> int:
        """The rows of a slide, filled up to whole pieces if several pieces nearly divide it."""
        rows = slide_rows(self.problem, self.tile)
        count = -(-rows // self.length)
        return count * self.length if -(-rows // count) == self.length else rows

    @property
    def pieces(self) -> int:
        return -(-self.tile.samples * self.tile.y.spacing * self.period // self.length)

    @property
    def parts(self) -> int:
        return -(-self.pieces * self.tile.strips // self.rows)

    @property
    def lanes(self) -> int:
        return self.problem.conv.out_channels // self.tile.vector

    @property
    def blocks_per_part(self) -> int:
        return -(-self.lanes // self.columns) * (self.tile.loops if self.is_wgrad else 1)

    @property
    def block_waves(self) -> int:
        return -(-self.rows * self.columns // self.device.wave_size)

    @property
    def resident(self) -> int:
        return max(1, resident_waves(self.tile, self.device) // self.block_waves)

    def _thread_work(self) -> tuple[float, float, float]:
        """A thread's stretches, steps (with each loop) and issue slots."""
        tile, y, length, is_wgrad = self.tile, self.tile.y, self.length, self.is_wgrad
        rows = slide_rows(self.problem, tile)
        is_cut = length % rows > 0
        stretches = 1 if self.period % length == 0 else length / rows + is_cut
        steps = finishes = length
        if not is_wgrad:
            finishes += stretches * y.lag
            steps = length / rows * len(y.reading_steps) + is_cut * y.lag
        ragged = stretches * (-round(steps / stretches) % y.tile)
        steps, finishes = (steps + ragged) / y.tile, (finishes + ragged) / y.tile
        # Rows of padding are skipped by whole loops.
        reach = y.loops * y.dimension.dilation / y.dimension.source_size
        steps *= max(1 / y.loops, 1 - reach / 4 if reach < 2 else 1 / reach) if y.loops > 1 else 1
        steps *= 1 if is_wgrad else tile.loops
        # An FMA whose three registers are in one bank takes a second slot.
        each = (
            tile.step_instructions
            + tile.products * (P["cw"] if is_wgrad else P["cg"])
            + tile.products * P["cv"] * (tile.vector > 1)
        )
        each += P["pf"] * bool(self.ahead) * tile.target_accesses * (1 + is_wgrad)
        ring = tile.z.targets * y.targets * tile.x.targets * tile.vector
        slots = steps * each + finishes * tile.finish_instructions + tile.setup_instructions
        return stretches, steps, slots + stretches * (50 + ring * (1 + is_wgrad))

    def _memory_seconds(self, rounds: float, steps: float) -> float:
        problem, tile, y = self.problem, self.tile, self.tile.y
        moved, rows = problem.bytes_moved, slide_rows(problem, tile)
        # Halos come from L2 if neighbours keep in step, which long-lived blocks do not.
        own = (
            tile.z.tile * tile.x.tile * tile.z.dimension.source_step * tile.x.dimension.source_step
        )
        halo = max(0, tile.z.reads * tile.x.reads / own - 1) * (tile.loops == 1)
        waste = P["hy"] * (self.length % rows > 0) * y.lag / (self.length + 4) + P["l2"] * halo
        waste += (
            P["hx"] * halo
            + (P["driftw"] if self.is_wgrad else P["drift"])
            + P["plane"] * bool(tile.run)
        ) / rounds ** P["fl"]
        if self.columns < self.lanes and not tile.run:
            waste += shared_sectors(self.lanes, self.columns, tile.vector * problem.dtype.itemsize)
        # What is prefetched too early is evicted before it is used.
        in_flight = moved / rounds / max(steps, 1) * min(self.ahead + 1, steps)
        waste += P["thrash"] * max(0, in_flight / (P["room"] * 1e6) - 1) * bool(self.ahead)
        return moved * (1 + waste) / (self.device.bandwidth * P["eff"])

    @functools.cached_property
    def seconds(self) -> float:
        problem, tile, device = self.problem, self.tile, self.device
        parts, resident = self.parts, self.resident
        blocks = parts * self.blocks_per_part
        stretches, steps, slots = self._thread_work()
        together = min(-(-blocks // device.cores), resident)
        rounds = max(1, blocks / (device.cores * resident))
        # Blocks of one length end together, so a last round costs more than its share.
        turns = rounds + (math.ceil(rounds) - rounds) / rounds ** P["tail"]
        waves = -(-together * self.block_waves // _SCHEDULERS)
        cache = (
            P["cache"]
            * together
            * self.block_waves
            * steps
            * cache_cycles(problem, tile, self.columns)
        )
        compute = turns * max(slots * (waves + P["idle"]), cache) * issue_seconds(device)
        memory = self._memory_seconds(rounds, steps)
        memory *= max(1, device.cores * together / blocks / _CORE_BANDWIDTH)
        wait = P["ll"] if tile.loops > 1 else P["l0"] + P["l1"] / (1 + self.ahead)
        waiting = turns * (steps * wait + stretches * P["ls"]) * 1e-6
        seconds = P["launch"] * 1e-6 + (
            compute ** P["p"] + memory ** P["p"] + waiting ** P["p"]
        ) ** (1 / P["p"])
        summed = convolution.summed_elements(problem, parts)
        seconds += cost.partial_sums_seconds(device, parts, summed)
        return float(seconds + (0 if tile.run else convolution.transposes_seconds(problem, device)))


def shared_sectors(lanes: int, columns: int, lane_bytes: int) -> float:
    """The share of extra traffic where two blocks fetch the same sector or line of memory."""
    run = columns * lane_bytes
    return sum(size / run / 8 for size in (32, 64, 128) if (run | lanes * lane_bytes) % size)
