"""What the plans of all CPU solvers share."""

import abc
import dataclasses
import functools

from jaxdnn.engines.solver import P, Plan
from jaxdnn.runtime import cpu_launcher
from jaxdnn.runtime.cpu_call import CpuCall, InstructionSet

CYCLE_SECONDS = 1 / 3e9
BYTE_CYCLES = 0.15  # to or from memory
CALL_CYCLES = 3_000
TASK_CYCLES = 100_000  # less is not worth waking a thread for


def workers_for(cycles: float) -> int:
    return max(1, min(cpu_launcher.usable_cores(), int(cycles / TASK_CYCLES)))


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
        between = sum(result.nbytes for call in self.calls[:-1] for result in call.results)
        return between + sum(map(cpu_launcher.scratch_bytes, self.calls))
