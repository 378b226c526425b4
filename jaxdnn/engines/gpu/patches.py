"""Patch embeddings: where windows tile x, each becomes one pixel of a dense 1x1 layer.

XLA rearranges x, which with its few channels is the smaller tensor. Fused work on y is unaffected.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu.plan import LAUNCH_SECONDS, GpuPlan, portable_refusal
from jaxdnn.engines.solver import Plan, Solver
from jaxdnn.problems.conv import Conv, ConvProblem, Role
from jaxdnn.runtime.gpu_call import GpuCall

_MOST_CHANNELS = 16
_MOST_PLANS = 4


def _pointwise(problem: ConvProblem) -> ConvProblem:
    conv, rank = problem.conv, len(problem.conv.in_size)
    ones = (1,) * rank
    inner = Conv(
        batch=conv.batch,
        in_channels=conv.taps * conv.in_channels,
        out_channels=conv.out_channels,
        in_size=conv.out_size,
        filter_size=ones,
        stride=ones,
        dilation=ones,
        padding=((0, 0),) * rank,
        x_axes=(0, rank + 1, *range(1, rank + 1)),
        w_axes=(rank + 1, rank, *range(rank)),
        y_axes=conv.y_axes,
    )
    return dataclasses.replace(problem, conv=inner)


def _pad(x: jax.Array, conv: Conv, sign: int) -> jax.Array:
    """Between x with its channels last and what the windows cover."""
    axes = zip(conv.in_size, conv.out_size, conv.stride, conv.padding, strict=True)
    edges = [(sign * low, sign * (n * step - size - low), 0) for size, n, step, (low, _) in axes]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])


def _to_patches(x: jax.Array, conv: Conv) -> jax.Array:
    rank = len(conv.in_size)
    split = [size for pair in zip(conv.out_size, conv.stride, strict=True) for size in pair]
    x = _pad(x.transpose(conv.x.channels_last), conv, 1).reshape(conv.batch, *split, -1)
    x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(1, rank + 1))
    return x.reshape(conv.batch, *conv.out_size, -1)


def _from_patches(x: jax.Array, conv: Conv) -> jax.Array:
    rank = len(conv.in_size)
    x = x.reshape(conv.batch, *conv.out_size, *conv.stride, -1)
    x = jnp.moveaxis(x, range(1, rank + 1), range(1, 2 * rank, 2))
    covered = map(math.prod, zip(conv.out_size, conv.stride, strict=True))
    x = _pad(x.reshape(conv.batch, *covered, -1), conv, -1)
    return jnp.moveaxis(x, range(x.ndim), conv.x.channels_last)


def _to_matrix(w: jax.Array, conv: Conv) -> jax.Array:
    k_axis, c_axis, *tap_axes = conv.w_axes
    w = (lax.rev(w, tap_axes) if conv.flip else w).transpose(*tap_axes, c_axis, k_axis)
    return w.reshape(*(1 for _ in tap_axes), -1, conv.out_channels)


def _from_matrix(w: jax.Array, conv: Conv) -> jax.Array:
    k_axis, c_axis, *tap_axes = conv.w_axes
    w = w.reshape(*conv.filter_size, conv.in_channels, conv.out_channels)
    w = jnp.moveaxis(w, range(w.ndim), (*tap_axes, c_axis, k_axis))
    return lax.rev(w, tap_axes) if conv.flip else w


@dataclasses.dataclass(frozen=True)
class PatchPlan(Plan[ConvProblem]):
    solver: str
    inner: GpuPlan[ConvProblem]

    @property
    def call(self) -> GpuCall:
        return self.inner.call

    @property
    def _copied_bytes(self) -> int:
        problem = self.problem
        dtype = problem.out_dtype if problem.role is Role.DGRAD else problem.dtype
        return self.inner.problem.conv.x.elements * dtype.itemsize

    @property
    def seconds(self) -> float:
        copying = 2 * self._copied_bytes / (0.7 * self.device.bandwidth)
        return self.inner.seconds + LAUNCH_SECONDS + copying

    @property
    def workspace_bytes(self) -> int:
        return self.inner.workspace_bytes + self._copied_bytes

    @property
    def config(self) -> str:
        return f"{self.solver} {self.inner.config}"

    def start_compiling(self) -> None:
        self.inner.start_compiling()

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        conv, role, arrays = self.problem.conv, self.problem.role, list(operands)
        if role is Role.FPROP:
            arrays[:2] = _to_patches(arrays[0], conv), _to_matrix(arrays[1], conv)
            return self.inner.run(*arrays)
        if role is Role.DGRAD:
            (dx,) = self.inner.run(*arrays[:-1], _to_matrix(arrays[-1], conv))
            return [_from_patches(dx, conv)]
        (dw,) = self.inner.run(*arrays[:-1], _to_patches(arrays[-1], conv))
        return [_from_matrix(dw, conv)]


class Patches(Solver[ConvProblem]):
    name = "patches"
    problem_type = ConvProblem

    def __init__(self, *dense: Solver[ConvProblem]) -> None:
        """`dense` are the solvers of the 1x1 layer, best first."""
        self._dense = dense

    def _solver(self, inner: ConvProblem, device: Device) -> Solver[ConvProblem] | None:
        return next((each for each in self._dense if not each.refusal(inner, device)), None)

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        conv = problem.conv
        if reason := portable_refusal(device, conv.x, conv.y):
            return reason
        if conv.taps < 2 or conv.stride != conv.filter_size or set(conv.dilation) != {1}:
            return "takes windows that tile the input"
        if conv.groups > 1 or conv.in_channels > _MOST_CHANNELS:
            return f"takes one group of up to {_MOST_CHANNELS} input channels"
        first, second = problem.prologues
        if first if problem.role is Role.FPROP else second or problem.epilogue:
            return "fuses no work on x"
        inner = _pointwise(problem)
        return None if self._solver(inner, device) else self._dense[-1].refusal(inner, device)

    def plans(self, problem: ConvProblem, device: Device) -> Sequence[PatchPlan]:
        inner = _pointwise(problem)
        solver = self._solver(inner, device) or self._dense[-1]
        ranked = sorted(solver.plans(inner, device), key=lambda plan: plan.seconds)
        return [
            PatchPlan(problem, device, solver.name, cast(GpuPlan[ConvProblem], plan))
            for plan in ranked[:_MOST_PLANS]
        ]

    def weakness(self, problem: ConvProblem, device: Device) -> str | None:
        inner = _pointwise(problem)
        return (self._solver(inner, device) or self._dense[-1]).weakness(inner, device)
