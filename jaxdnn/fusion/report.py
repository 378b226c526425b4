"""What `explain` returns, and how it prints."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxdnn.engines.choice import TUNED


class KernelRow(NamedTuple):
    """One call of jaxdnn's kernels."""

    problem: Any
    engine: str
    solver: str
    config: str
    fused: str
    bytes_moved: int  # with each input read once and each output written once
    workspace_bytes: int
    seconds: float  # the cost model's estimate
    reason: str  # why this solver

    @property
    def label(self) -> str:
        return self.problem.label


class XlaRow(NamedTuple):
    """All operations of one kind that are left to XLA for one reason."""

    operation: str
    reason: str
    calls: int
    largest_bytes: int  # of any array that they read or write
    may_vary: bool  # whether two runs, or two processes, can give different bits


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """A loop's body is listed once, and so is each branch of a `cond`."""

    arch: str
    kernels: tuple[KernelRow, ...]
    left_to_xla: tuple[XlaRow, ...]

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved for kernel in self.kernels)

    @property
    def workspace_bytes(self) -> int:
        """The most that any one kernel needs."""
        return max((kernel.workspace_bytes for kernel in self.kernels), default=0)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __str__(self) -> str:
        return "\n\n".join(part for part in (self._kernel_table(), self._xla_table()) if part)

    __repr__ = __str__

    def _kernel_table(self) -> str:
        if not self.kernels:
            return f"No jaxdnn kernel runs on {self.arch}."
        rows = [("calls", "kernel", "solver", "moves", "workspace", "estimate", "fused")]
        for kernel, calls in collections.Counter(self.kernels).items():
            solver = f"{kernel.engine}/{kernel.solver}" + " (tuned)" * (kernel.reason == TUNED)
            sizes = map(_bytes, (kernel.bytes_moved, kernel.workspace_bytes))
            moved, workspace = sizes
            time = _time(kernel.seconds)
            rows.append((str(calls), kernel.label, solver, moved, workspace, time, kernel.fused))
        title = (
            f"jaxdnn kernels on {self.arch}: {len(self.kernels)}, which move "
            f"{_bytes(self.bytes_moved)} in an estimated {_time(self.seconds)}"
        )
        return "\n".join([title, *_table(rows, "><<>>><")])

    def _xla_table(self) -> str:
        if not self.left_to_xla:
            return ""
        rows = [("calls", "operation", "largest", "why")]
        rows += [
            (str(row.calls), row.operation, _bytes(row.largest_bytes), row.reason)
            for row in self.left_to_xla
        ]
        lines = ["Left to XLA", *_table(rows, "><><")]
        if varying := dict.fromkeys(row.operation for row in self.left_to_xla if row.may_vary):
            lines += [
                "",
                f"Bits may differ between runs or processes in: {', '.join(varying)}.",
                "XLA uses atomics for these, or picks their kernels by timing.",
            ]
        return "\n".join(lines)


def _table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def _bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
