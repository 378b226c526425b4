"""Every solver. Among plans of equal cost, the earlier solver's wins."""

from typing import Any

from jaxdnn.engines.cpu.direct import CpuDirect
from jaxdnn.engines.solver import Solver

SOLVERS: tuple[Solver[Any], ...] = (
    CpuDirect(),
)
