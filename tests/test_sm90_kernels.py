"""Every variant of the Hopper kernels, many of which small layers would never be given."""

import dataclasses

import pytest

from jaxdnn.engines.choice import ranked_plans
from jaxdnn.engines.device import H100
from jaxdnn.engines.gpu.sm90.solver import WgmmaSolver
from jaxdnn.problems.conv import Role
from jaxdnn.problems.pointwise import Varies
from jaxdnn.runtime import compiler, nvrtc
from tests.conv_cases import channels_first, layer
from tests.programs import (
    BF16,
    DEVICE,
    F16,
    F32,
    Writer,
    assert_results,
    masked_with_sums,
    run_plan,
    scale_shift_relu,
    statistics,
)
from tests.test_gpu_conv_programs import fused, operands_and_results


def norm_gradient(dtype):
    op = Writer()
    scaled = op("mul", op.input(dtype), op.input(dtype, Varies.SAMPLE | Varies.CHANNEL))
    return op.program((op("sub", op.input(dtype), scaled), dtype))


def bare(conv, dtype):
    return [fused(role, conv, dtype, tf32=True) for role in Role]


def with_programs(conv, dtype):
    return [
        fused(Role.FPROP, conv, dtype, norm_gradient, epilogue=statistics, tf32=True),
        fused(Role.DGRAD, conv, dtype, norm_gradient, epilogue=masked_with_sums, tf32=True),
        fused(Role.WGRAD, conv, dtype, norm_gradient, scale_shift_relu, tf32=True),
    ]


STEM = layer(2, (30, 33), 3, 64, 7, 2, 3)
PROBLEMS = [
    *bare(layer(21, (9, 14), 72, 136, 3, (1, 2), 1, flip=True), BF16),
    *bare(layer(3, (13, 11), 40, 72, 3, pad=1, layout=channels_first), F32),
    *bare(layer(4, (8, 8), 72, 120, 3, pad=1, groups=3, groups_are_mapped=True), F16),
    fused(Role.WGRAD, layer(19, (14, 14), 144, 168, (3, 2), 1, 1, 2, groups=3), F16),
    *with_programs(layer(3, (15, 14), 136, 200, 3, 2, 1), BF16),
    *with_programs(layer(3, (9, 7), 144, 96, 3, pad=1, groups=3), F16),
    *with_programs(layer(5, (13, 9), 96, 40, 1), F32),
    fused(Role.FPROP, STEM, BF16, epilogue=statistics),
    fused(Role.WGRAD, STEM, BF16, norm_gradient),
]
_SIZES = {"problem", "device", "pixels", "staged", "width", "splits", "run_pixels"}


def traits(plan):
    if hasattr(plan, "inner"):
        return {type(plan.inner.problem.conv), *traits(plan.inner)}
    names = {field.name for field in dataclasses.fields(plan)} - _SIZES
    return {(name, getattr(plan, name)) for name in names}


def varied_plans(problem):
    """The best plan with each trait."""
    seen = set()
    for plan in ranked_plans(WgmmaSolver(), problem, H100):
        if not traits(plan) <= seen:
            seen |= traits(plan)
            yield plan


def test_the_problems_reach_every_variant():
    assert not any(WgmmaSolver().refusal(problem, H100) for problem in PROBLEMS)
    seen = set().union(*(traits(plan) for problem in PROBLEMS for plan in varied_plans(problem)))
    switches = ("take_turns", "planar_source", "planar_target", "x_on_rows")
    assert {(name, value) for name in switches for value in (False, True)} <= seen
    assert {
        ("shifted", 0),
        ("shifted", 1),
        ("shifted", 2),
        ("dy_boxes", 1),
        ("dy_boxes", 2),
    } <= seen


@pytest.mark.skipif(DEVICE.arch != "sm_90", reason="needs a Hopper GPU")
@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.label)
def test_variants_match_the_reference(problem):
    operands, expected = operands_and_results(problem)
    plans = list(varied_plans(problem))
    for plan in plans:
        plan.start_compiling()
    for plan in plans:
        assert_results(run_plan(plan, operands), expected, plan)


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_float32_results_leave_the_sums_in_their_registers(role, dtype):
    """Copies of them make ptxas add waits of its own, which `compile_cubin` refuses."""
    problem = fused(role, layer(48, (28, 28), 32, 32, 1), dtype, out=F32, tf32=True)
    call = ranked_plans(WgmmaSolver(), problem, H100)[0].call
    assert "injected" not in nvrtc.compile_cubin(call.source, compiler.headers(), call.arch).log
