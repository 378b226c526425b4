"""What the plans of all CPU solvers share."""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxdnn.engines.cpu.geometry import SPATIAL_AXES, Geometry
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import Plan, dtype_refusal
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.problems.tensor import Activation
from jaxdnn.runtime import cpu_launcher
from jaxdnn.runtime.cpu_call import Buffer, CpuCall, InstructionSet, Layout, Scratch, Step

FLOAT32 = np.dtype(np.float32)
CYCLE_SECONDS = 1 / 3e9
TASK_CYCLES = 100_000  # less is not worth waking a thread for


def common_refusal(problem: ConvProblem, device: Device) -> str | None:
    if device.platform != "cpu":
        return "runs on CPUs only"
    if problem.is_fused:
        return "fuses no pointwise work"
    if len(problem.conv.in_size) > SPATIAL_AXES:
        return f"takes at most {SPATIAL_AXES} spatial dimensions"
    return dtype_refusal(problem.dtype, problem.out_dtype)


def workers_for(cycles: float) -> int:
    return max(1, min(cpu_launcher.usable_cores(), int(cycles / TASK_CYCLES)))


def _channels_last(activation: Activation, dtype: np.dtype) -> Buffer:
    return Buffer(activation.shape, dtype, activation.channels_last)


@dataclasses.dataclass(frozen=True)
class CpuPlan(Plan[ConvProblem]):
    """One or two calls. XLA orders them, so that no thread has to wait for a step to end."""

    isa: str

    @property
    def instruction_set(self) -> InstructionSet:
        return cpu_launcher.INSTRUCTION_SETS[self.isa]

    @property
    @abc.abstractmethod
    def geometry(self) -> Geometry: ...

    @property
    @abc.abstractmethod
    def cycles(self) -> float:
        """On one core, so that the choice of plan, and with it the bits, is the same on more."""

    @abc.abstractmethod
    def build(self) -> tuple[CpuCall, ...]: ...

    @functools.cached_property
    def calls(self) -> tuple[CpuCall, ...]:
        return self.build()

    @property
    def seconds(self) -> float:
        return self.cycles * CYCLE_SECONDS

    @property
    def workspace_bytes(self) -> int:
        between = sum(FLOAT32.itemsize * call.result.shape[0] for call in self.calls[:-1])
        return between + sum(map(cpu_launcher.scratch_bytes, self.calls))

    def _w(self, dtype: np.dtype) -> Buffer:
        return Buffer(self.problem.conv.w_shape, dtype, self.geometry.w_order)

    def _call(
        self, step: Step, layout: Layout, operands: tuple[Buffer, ...], result: Buffer, workers: int
    ) -> CpuCall:
        return CpuCall(step, self.instruction_set, layout, operands, result, workers)

    def gather_calls(
        self,
        step: Step,
        layout: Layout,
        scratch: Scratch,
        tasks: int,
        packing: tuple[Step, int] | None = None,
    ) -> tuple[CpuCall, ...]:
        """`packing` is the step that prepares the weights, and the floats that it leaves."""
        problem, w = self.problem, self._w(self.problem.dtype)
        calls = []
        if packing:
            pack, floats = packing
            packed = Buffer((floats,), FLOAT32)
            calls.append(self._call(pack, layout, (w,), packed, workers_for(floats)))
            w = packed
        source = _channels_last(problem.source, problem.dtype)
        target = _channels_last(problem.target, problem.out_dtype)
        main = self._call(step, layout, (source, w), target, min(tasks, workers_for(self.cycles)))
        return (*calls, main._replace(scratch=scratch))

    def wgrad_calls(
        self, step: Step, layout: Layout, scratch: Scratch, tasks: int, part_floats: int
    ) -> tuple[CpuCall, ...]:
        """Each task sums `part_floats` of dw over its split."""
        problem, conv = self.problem, self.problem.conv
        operands = (_channels_last(conv.x, problem.dtype), _channels_last(conv.y, problem.dtype))
        dw = self._w(problem.out_dtype)
        main = self._call(step, layout, operands, dw, min(tasks, workers_for(self.cycles)))
        if layout.blocking.splits == 1:
            return (main._replace(scratch=scratch._replace(sums=FLOAT32.itemsize * part_floats)),)
        sums = Buffer((tasks * part_floats,), FLOAT32)
        total = self._call(Step.SUM_SPLITS, layout, (sums,), dw, workers_for(sums.shape[0] / 2))
        return main._replace(result=sums, scratch=scratch), total

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if self.geometry.is_wgrad:
            dy, x = operands
            result = cpu_launcher.launch(self.calls[0], x, dy)
            for call in self.calls[1:]:
                result = cpu_launcher.launch(call, result)
            return [result]
        source, w = operands
        for call in self.calls[:-1]:
            w = cpu_launcher.launch(call, w)
        return [cpu_launcher.launch(self.calls[-1], source, w)]
