"""Which convolutions Hopper's kernels take."""

import math
from collections.abc import Iterator, Sequence

from jaxdnn.engines.device import Device
from jaxdnn.engines.gpu.builder import FLOAT32
from jaxdnn.engines.gpu.plan import GpuPlan
from jaxdnn.engines.gpu.sm90 import operand
from jaxdnn.engines.gpu.sm90.gather import gather_plans
from jaxdnn.engines.gpu.sm90.repack import RepackedPlan, channel_multiple, repacked_forms
from jaxdnn.engines.gpu.sm90.walk import walk
from jaxdnn.engines.gpu.sm90.wgrad import wgrad_plans
from jaxdnn.engines.solver import Plan, Solver, dtype_refusal
from jaxdnn.problems.conv import ConvProblem, Role

_MAX_TAPS = 2048  # their tables are in constant memory


def _direct_plans(problem: ConvProblem, device: Device) -> Iterator[GpuPlan[ConvProblem]]:
    return (wgrad_plans if problem.role is Role.WGRAD else gather_plans)(problem, device)


def _direct_refusal(problem: ConvProblem, device: Device) -> str | None:
    conv, multiple = problem.conv, channel_multiple(problem)
    if conv.in_channels % multiple or conv.out_channels % multiple:
        return f"fuses work only on tensors with a multiple of {multiple} channels"
    if conv.taps > _MAX_TAPS or math.prod(conv.stride) > _MAX_TAPS:
        return f"takes up to {_MAX_TAPS} taps and phases"
    if max(conv.x.pixels, conv.y.pixels, math.prod(conv.w_shape)) > 2**31 - 2**20:
        return "takes under 2^31 pixels and weights"
    path = walk(conv, problem.role, 0)
    if not path.taps:
        return "no tap reaches the result"
    reasons = (operand.prologue_refusal(each, problem.dtype) for each in problem.prologues)
    reason = path.refusal or next(filter(None, reasons), None)
    if reason is None and next(_direct_plans(problem, device), None) is None:
        return "the fused work does not fit in registers and shared memory"
    return reason


def _forms(problem: ConvProblem) -> list[ConvProblem]:
    return [problem, *repacked_forms(problem)]


class WgmmaSolver(Solver[ConvProblem]):
    name = "sm90_wgmma"
    problem_type = ConvProblem

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if device.arch != "sm_90":
            return f"needs a Hopper GPU (sm_90), not {device.arch}"
        if reason := dtype_refusal(problem.dtype, problem.out_dtype):
            return reason
        if problem.dtype == FLOAT32 and not problem.allow_tf32:
            return "multiplies float32 as TF32, which the precision asked for rules out"
        if problem.conv.groups > 1:
            return f"takes dense layers, not {problem.conv.groups} groups"
        if len(problem.conv.in_size) > 3:
            return "takes up to 3 spatial dimensions"
        reasons = [_direct_refusal(each, device) for each in _forms(problem)]
        return None if None in reasons else reasons[-1]

    def plans(self, problem: ConvProblem, device: Device) -> Sequence[Plan[ConvProblem]]:
        return [
            plan if form is problem else RepackedPlan(problem, device, plan)
            for form in _forms(problem)
            if _direct_refusal(form, device) is None
            for plan in _direct_plans(form, device)
        ]
