"""What the plans of all CPU solvers share."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence

from jaxdnn.engines.solver import P, Plan
from jaxdnn.problems.conv import ConvProblem
from jaxdnn.runtime import cpu_launcher
from jaxdnn.runtime.cpu_call import CpuCall, InstructionSet

CYCLE_SECONDS = 1 / 3e9
BYTE_CYCLES = 0.15  # to or from memory
CALL_CYCLES = 3_000
TASK_CYCLES = 100_000  # less is not worth waking a thread for
WORKER_BYTES = 2 << 20  # of workspace, which each may have however small the operands are


def workers_for(cycles: float) -> int:
    return max(1, min(cpu_launcher.usable_cores(), int(cycles / TASK_CYCLES)))


def workspace_budget(problem: ConvProblem, workers: int = 1) -> int:
    """What depends on the number of workers must leave the bits as they are."""
    elements = sum(map(math.prod, problem.conv.shapes(problem.role)[:2]))
    return max(elements * problem.dtype.itemsize, workers * WORKER_BYTES)


def workspace_of(calls: Sequence[CpuCall]) -> int:
    between = sum(result.nbytes for call in calls[:-1] for result in call.results)
    return between + sum(map(cpu_launcher.scratch_bytes, calls))


@dataclasses.dataclass(frozen=True)
class CpuPlan(Plan[P]):
    """A few calls. XLA orders them, so that no thread has to wait for a step to end."""

    isa: str

    @property
    def instruction_set(self) -> InstructionSet:
        return cpu_launcher.INSTRUCTION_SETS[self.isa]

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
        return workspace_of(self.calls)
