"""The solver for pointwise work and sums on their own: map.cuh."""

import dataclasses
import functools
import math

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu.builder import CallBuilder
from jaxdnn.engines.gpu.cost import KernelWork, copy_seconds, partial_sums_seconds, resident_blocks
from jaxdnn.engines.gpu.lanes import Lanes, lay_out
from jaxdnn.engines.gpu.plan import GpuPlan, portable_refusal
from jaxdnn.engines.gpu.programs import footprint, program_refusal, widest_vector
from jaxdnn.engines.solver import Solver
from jaxdnn.problems.map import MapProblem
from jaxdnn.problems.pointwise import Varies
from jaxdnn.runtime.gpu_call import GpuCall

_THREADS = 128
_BYTES_IN_FLIGHT = 192  # for each thread
_MOST_UNROLLED_INSTRUCTIONS = 1200


@dataclasses.dataclass(frozen=True)
class MapPlan(GpuPlan[MapProblem]):
    vector: int
    unroll: int
    waves: int  # how many times the blocks fill the GPU
    # The kernel before most likely ran forwards, and so left the tensor's end in the L2 cache.
    backwards: bool = True
    planar: bool = False  # then the vector is of pixels

    @functools.cached_property
    def lanes(self) -> Lanes:
        if self.planar:
            return Lanes(self.problem.tensor.channels, 1, 1, _THREADS)
        # Narrow blocks write fewer partial sums.
        most_columns = 16 if self.problem.program.sums else _THREADS
        channels = self.problem.tensor.channels
        return lay_out(channels, self.vector, _THREADS, most_columns, self.device)

    @property
    def run_length(self) -> int:
        return self.vector if self.planar else 1

    @functools.cached_property
    def work(self) -> KernelWork:
        tensor, program, lanes = self.problem.tensor, self.problem.program, self.lanes
        needs = footprint(program, self.vector)
        temporaries = 36 + min(len(program.ops) // 2, 32)
        registers = temporaries + needs.held + self.unroll * (needs.loaded + 1)
        resident = resident_blocks(lanes.threads, registers)
        parts = lanes.parts(
            -(-tensor.pixels // (self.unroll * self.run_length)),
            self.waves * resident * self.device.cores,
            self.unroll * bool(program.sums),
        )
        blocks = parts * lanes.channel_tiles
        instructions = tensor.elements / self.vector * (needs.instructions + 8 / self.unroll)
        instructions += blocks * lanes.threads * (30 + 4 * needs.held)
        in_flight = self.unroll * (needs.loaded_bytes or 16)
        moved = self.problem.bytes_moved
        return KernelWork(blocks, lanes.threads, resident, moved, instructions, in_flight)

    @property
    def parts(self) -> int:
        return self.work.blocks // self.lanes.channel_tiles

    @property
    def seconds(self) -> float:
        sums = len(self.problem.program.sums) * self.problem.tensor.channels
        seconds = self.work.seconds(self.device) + partial_sums_seconds(
            self.device, self.parts, sums
        )
        if self.problem.is_planar and not self.planar:
            seconds += copy_seconds(self.device, self.problem.bytes_moved)
        return seconds

    def build(self) -> GpuCall:
        problem, work = self.problem, self.work
        builder = CallBuilder(problem.label, self.device.arch)
        constants = {
            "Program": builder.epilogue(problem.program, problem.tensor, self.parts, self.planar),
            "kPixels": problem.tensor.pixels,
            "kRun": self.run_length,
            "kUnroll": self.unroll,
            "kBackwards": self.backwards,
            **self.lanes.constants(self.parts),
        }
        builder.launch("map.cuh", "map", constants, work.blocks, work.threads, 0, work.resident)
        return builder.finish()


class PortableMap(Solver[MapProblem]):
    name = "portable_map"
    problem_type = MapProblem

    def refusal(self, problem: MapProblem, device: Device) -> str | None:
        return portable_refusal(device, problem.tensor) or program_refusal(problem.program)

    def plans(self, problem: MapProblem, device: Device) -> list[MapPlan]:
        forms = (True, False) if problem.is_planar else (False,)
        return [plan for planar in forms for plan in self._plans(problem, device, planar)]

    def _plans(self, problem: MapProblem, device: Device, planar: bool) -> list[MapPlan]:
        program = problem.program
        dtypes = [each.dtype for each in program.inputs if each.varies == Varies.FULLY]
        dtypes += [each.dtype for each in program.outputs]
        tensor = problem.tensor
        vector = widest_vector(math.prod(tensor.size) if planar else tensor.channels, *dtypes)
        needs = footprint(program, vector)
        while vector > 1 and needs.held + needs.loaded > 128:
            vector //= 2
            needs = footprint(program, vector)
        most = min(
            _BYTES_IN_FLIGHT // max(1, needs.loaded_bytes),
            _MOST_UNROLLED_INSTRUCTIONS // max(1, needs.instructions),
        )
        unrolls = [each for each in (8, 4, 2) if each <= most] + [1]
        plans = [
            MapPlan(problem, device, vector, unroll, waves, planar=planar)
            for unroll in unrolls[:2]
            for waves in ((1, 2) if program.sums else (1, 4, 32))
        ]
        return [*plans, dataclasses.replace(plans[0], backwards=False)]
