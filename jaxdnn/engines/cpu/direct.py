"""The direct convolution, which runs every unfused problem."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxdnn.engines.cpu.geometry import LANES, SPATIAL_AXES, Geometry
from jaxdnn.engines.cpu.tiling import Tiling, choose_tiling, workers_for
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import Plan, Solver, dtype_refusal
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.problems.tensor import Activation
from jaxdnn.runtime import cpu_launcher
from jaxdnn.runtime.cpu_call import Buffer, CpuCall, Step

CYCLE_SECONDS = 1 / 3e9
FLOAT32 = np.dtype(np.float32)


def _channels_last(activation: Activation, dtype: np.dtype) -> Buffer:
    return Buffer(activation.shape, dtype, activation.channels_last)


@dataclasses.dataclass(frozen=True)
class DirectPlan(Plan[ConvProblem]):
    isa: str
    lanes: str

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.problem, cpu_launcher.INSTRUCTION_SETS[self.isa], self.lanes)

    @property
    def seconds(self) -> float:
        """On one core, so that the choice of plan, and with it the bits, is the same on more."""
        return self.geometry.cycles * CYCLE_SECONDS

    @property
    def workspace_bytes(self) -> int:
        between = sum(FLOAT32.itemsize * call.result.shape[0] for call in self.calls[:-1])
        return between + sum(map(cpu_launcher.scratch_bytes, self.calls))

    @functools.cached_property
    def calls(self) -> tuple[CpuCall, ...]:
        """XLA orders the calls, so that no thread has to wait for a step to end."""
        cores = cpu_launcher.usable_cores()
        workers = workers_for(self.geometry.cycles, cores)
        tiling = choose_tiling(self.geometry, workers)
        build = self._wgrad_calls if self.geometry.is_wgrad else self._gather_calls
        return build(tiling, min(workers, tiling.tasks), cores)

    def _gather_calls(self, tiling: Tiling, workers: int, cores: int) -> tuple[CpuCall, ...]:
        problem, geometry = self.problem, self.geometry
        shared = (geometry.instruction_set, tiling.layout)
        w = Buffer(problem.conv.w_shape, problem.dtype)
        packed = Buffer((geometry.weight_vectors * geometry.instruction_set.lanes,), FLOAT32)
        source = _channels_last(problem.source, problem.dtype)
        target = _channels_last(problem.target, problem.out_dtype)
        return (
            CpuCall(Step.PACK_WEIGHTS, *shared, (w,), packed, workers_for(packed.shape[0], cores)),
            CpuCall(Step.GATHER, *shared, (source, packed), target, workers, tiling.scratch),
        )

    def _wgrad_calls(self, tiling: Tiling, workers: int, cores: int) -> tuple[CpuCall, ...]:
        problem, conv = self.problem, self.problem.conv
        shared = (self.geometry.instruction_set, tiling.layout)
        operands = (_channels_last(conv.x, problem.dtype), _channels_last(conv.y, problem.dtype))
        dw = Buffer(conv.w_shape, problem.out_dtype)
        if tiling.splits == 1:
            return (CpuCall(Step.WGRAD, *shared, operands, dw, workers, tiling.scratch),)
        sums = Buffer((tiling.tasks * tiling.part_floats,), FLOAT32)
        return (
            CpuCall(Step.WGRAD, *shared, operands, sums, workers, tiling.scratch),
            CpuCall(Step.SUM_SPLITS, *shared, (sums,), dw, workers_for(sums.shape[0] / 2, cores)),
        )

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if self.geometry.is_wgrad:
            dy, x = operands
            result = cpu_launcher.launch(self.calls[0], x, dy)
            for call in self.calls[1:]:
                result = cpu_launcher.launch(call, result)
            return [result]
        source, w = operands
        pack, gather = self.calls
        return [cpu_launcher.launch(gather, source, cpu_launcher.launch(pack, w))]


class CpuDirect(Solver[ConvProblem]):
    name = "cpu_direct"
    problem_type = ConvProblem

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if device.platform != "cpu":
            return "runs on CPUs only"
        if problem.is_fused:
            return "fuses no pointwise work"
        if len(problem.conv.in_size) > SPATIAL_AXES:
            return f"takes at most {SPATIAL_AXES} spatial dimensions"
        return dtype_refusal(problem.dtype, problem.out_dtype)

    def plans(self, problem: ConvProblem, device: Device) -> Sequence[DirectPlan]:
        isa = cpu_launcher.instruction_set().name
        useful = [lanes for lanes in LANES if lanes != "groups" or problem.conv.groups > 1]
        return [DirectPlan(problem, device, isa, lanes) for lanes in useful]
