"""Dense 3x3 and Nx3x3 layers by Winograd's F(2x2, 3x3), as csrc/cpu/winograd.h computes it."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jaxdnn.engines.cpu.convolution import ConvPlan, common_refusal, with_flags
from jaxdnn.engines.cpu.direct import Repeat
from jaxdnn.engines.cpu.geometry import Channels, Geometry, ceil_div
from jaxdnn.engines.cpu.plan import workers_for, workspace_budget, workspace_of
from jaxdnn.engines.cpu.tiling import (
    FLOAT_BYTES,
    INDEX_BYTES,
    LINE_FLOATS,
    chunk_for,
    even_piece,
    splits_for_accuracy,
    splits_for_speed,
    spread,
)
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import Solver
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.runtime import cpu_launcher
from jaxdnn.runtime.cpu_call import Blocking, CpuCall, Layout, Scratch, Side, Step

POINTS, WINDOW = 16, 9
BAND = 48  # patches in a task of fprop or dgrad
STREAMED_CHANNELS = 128  # of the target, in a task
# A task of wgrad's patches at a time and channels of each side, and the same for small operands.
WGRAD_TASKS = (96, 128), (64, 96)
SMALL_OPERAND_BYTES = 6 << 20
TRANSFORM_CYCLES = 50  # for one vector of a patch


def _matrix_pitch(floats: int) -> int:
    """An odd number of cache lines, so that the 16 matrices fall into different sets."""
    return (ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS


@dataclasses.dataclass(frozen=True)
class WinogradPlan(ConvPlan):
    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.problem, self.instruction_set, "target", planes="always")

    @property
    def _patches(self) -> int:
        return math.prod(map(ceil_div, self.geometry.positions, (1, 1, 2, 2)))

    @property
    def _depth(self) -> int:
        return self.geometry.taps // WINDOW

    @property
    def cycles(self) -> float:
        geometry = self.geometry
        terms, targets = self._depth * geometry.source.units, geometry.target.units
        transforms = terms / self.instruction_set.lanes + targets
        products = POINTS * (terms + 8) * geometry.row_cycles(geometry.panel)
        per_patch = 1.1 * products + TRANSFORM_CYCLES * transforms + 60 * self._depth
        lanes = self.instruction_set.lanes
        per_patch += 30 * terms / lanes * bool(geometry.source.plane)
        per_patch += 15 * targets * bool(geometry.target.plane)
        return self._patches * per_patch + 12 * POINTS * terms * targets

    def _side(self, channels: Channels, units: int, floats: int, band: int) -> Side:
        pitch = spread(floats)
        return channels.side(units, False, _matrix_pitch(band * pitch), pitch)

    def _work(
        self, sources: int, targets: int, band: int, splits: int = 1, streamed: bool = False
    ) -> tuple[Layout, Scratch]:
        geometry, lanes = self.geometry, self.instruction_set.lanes
        terms = self._depth * sources
        source = self._side(geometry.source, sources, terms, band)
        target = self._side(geometry.target, targets, targets * lanes, band)
        columns = targets if geometry.is_wgrad or streamed else geometry.target.units
        matrix_pitch = _matrix_pitch(terms * columns * lanes)
        weights = geometry.weights._replace(streamed=streamed, matrix_pitch=matrix_pitch)
        chunk = chunk_for(geometry, terms)
        rows = geometry.block_rows(geometry.panel)
        blocking = Blocking(1, 1, 1, rows, geometry.panel, band, chunk, splits)
        axes = tuple(axis.describe(1, 1, True) for axis in geometry.axes)
        staged = 4 * min(2 * band + 2, geometry.positions[-1] + 3) * max(sources, targets * lanes)
        scratch = Scratch(
            source=FLOAT_BYTES * POINTS * source.block_pitch,
            target=FLOAT_BYTES * POINTS * target.block_pitch,
            taps=INDEX_BYTES * terms,
            pixels=INDEX_BYTES * band,
            outputs=INDEX_BYTES * (terms if geometry.is_wgrad else band),
            points=FLOAT_BYTES * POINTS * matrix_pitch if geometry.is_wgrad else 0,
            weights=FLOAT_BYTES * POINTS * matrix_pitch if streamed else 0,
            lines=FLOAT_BYTES * staged if source.plane or target.plane else 0,
            zeros=FLOAT_BYTES * max(sources, targets * lanes),
        )
        return Layout(source, target, weights, blocking, axes), scratch

    def _gather(self, targets: int, band: int, streamed: bool) -> tuple[CpuCall, ...]:
        layout, scratch = self._work(self.geometry.source.units, targets, band, streamed=streamed)
        tasks = ceil_div(self.geometry.target.units, targets)
        packing = None
        if not streamed:
            tasks *= ceil_div(self._patches, band)
            packing = (Step.WINOGRAD_PACK, POINTS * layout.weights.matrix_pitch)
        *before, main = self.gather_calls(Step.WINOGRAD_GATHER, layout, scratch, tasks, packing)
        return (*before, with_flags(main, tasks))

    def _gathers(self, workers: int) -> Iterator[tuple[CpuCall, ...]]:
        """From the quickest to the smallest. All give the same bits."""
        geometry = self.geometry
        rows, units = geometry.block_rows(geometry.panel), geometry.target.units
        band = even_piece(self._patches, BAND, rows)
        bands = ceil_div(self._patches, band)
        # Cutting the channels repeats the source's transform, so it is only done where it must be.
        pieces = workers // math.gcd(workers, bands) if bands < 2 * workers else 1
        yield self._gather(even_piece(units, ceil_div(units, pieces), geometry.panel), band, False)
        pieces = workers * ceil_div(geometry.target.width, workers * STREAMED_CHANNELS)
        for halvings in range(units.bit_length()):
            targets = even_piece(units, ceil_div(units, pieces << halvings), geometry.panel)
            for most in (BAND, BAND // 2):
                yield self._gather(targets, even_piece(self._patches, most, rows), True)

    def _build_gather(self) -> tuple[CpuCall, ...]:
        workers = workers_for(self.cycles)
        for calls in self._gathers(workers):
            if workspace_of(calls) <= workspace_budget(self.problem, workers):
                break
        return calls

    def _wgrad_channels(self, width: int, most: int, multiple: int) -> int:
        """A part's share, which leaves the last part a whole vector too."""
        piece = even_piece(width, most, multiple)
        while 0 < width % piece < self.instruction_set.lanes:
            piece = min(width, piece + multiple)
        return piece

    def _build_wgrad(self) -> tuple[CpuCall, ...]:
        geometry, lanes = self.geometry, self.instruction_set.lanes
        longest, most = WGRAD_TASKS[workspace_budget(self.problem) < SMALL_OPERAND_BYTES]
        sources = self._wgrad_channels(geometry.source.width, most, lanes)
        targets = self._wgrad_channels(geometry.target.width, most, lanes * geometry.panel)
        parts = ceil_div(geometry.source.width, sources) * ceil_div(geometry.target.width, targets)
        targets = ceil_div(targets, lanes)
        needed = splits_for_accuracy(ceil_div(self._patches, longest))
        splits = min(self._patches, max(needed, splits_for_speed(geometry, parts)))
        band = even_piece(ceil_div(self._patches, splits), longest)
        layout, scratch = self._work(sources, targets, band, splits)
        floats = geometry.taps * sources * targets * lanes
        main, *rest = self.wgrad_calls(Step.WINOGRAD_WGRAD, layout, scratch, parts * splits, floats)
        return (with_flags(main, parts * splits), *rest)

    def build(self) -> tuple[CpuCall, ...]:
        return self._build_wgrad() if self.geometry.is_wgrad else self._build_gather()

    @functools.cached_property
    def repeat(self) -> Repeat:
        return Repeat(self.problem, self.device, self.isa, "target")


class CpuWinograd(Solver[ConvProblem]):
    name = "cpu_winograd"
    problem_type = ConvProblem

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := common_refusal(problem, device):
            return reason
        conv, lanes = problem.conv, cpu_launcher.instruction_set().lanes
        if conv.groups > 1:
            return "takes no groups"
        if conv.filter_size[-2:] != (3, 3) or {*conv.stride, *conv.dilation[-2:]} != {1}:
            return "takes filters that end in 3x3, with no stride or dilation"
        if min(conv.in_channels, conv.out_channels) < lanes:
            return f"needs {lanes} channels to fill a vector"
        return None

    def plans(self, problem: ConvProblem, device: Device) -> Sequence[WinogradPlan]:
        return [WinogradPlan(problem, device, cpu_launcher.instruction_set().name)]
