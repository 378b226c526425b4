"""What the plans of all GPU solvers share."""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax

from jaxdnn.engines.solver import P, Plan
from jaxdnn.runtime import compiler, launcher
from jaxdnn.runtime.gpu_call import Access, GpuCall

LAUNCH_SECONDS = 2.5e-6


@dataclasses.dataclass(frozen=True)
class GpuPlan(Plan[P]):
    @abc.abstractmethod
    def build(self) -> GpuCall: ...

    @functools.cached_property
    def call(self) -> GpuCall:
        return self.build()

    @property
    def workspace_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.call.buffers_of(Access.WORKSPACE))

    def start_compiling(self) -> None:
        compiler.start(self.call.source, self.call.arch)

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return launcher.launch(self.call, operands)
