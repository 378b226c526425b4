"""The CPU kernels, on every instruction set that the host has and with every kind of tiling."""

import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdnn.engines.cpu import depthwise, geometry, tiling, winograd
from jaxdnn.engines.cpu import plan as cpu_plan
from jaxdnn.engines.cpu.direct import CpuDirect
from jaxdnn.engines.device import CPU, H100
from jaxdnn.problems.conv import Conv, ConvProblem, Role
from jaxdnn.problems.pointwise import Program
from jaxdnn.runtime import cpu_launcher
from jaxdnn.testing import conv_reference, error_bound, random_operands, relative_error

F32, BF16, F16 = map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16))
SOLVERS = (CpuDirect(), depthwise.CpuDepthwise(), winograd.CpuWinograd())


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def isa(request, monkeypatch):
    if request.param not in cpu_launcher.INSTRUCTION_SETS:
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("JAXDNN_CPU_ISA", request.param)


def layer(batch, size, c, k, taps, stride=1, dilation=1, groups=1, pad=None):
    """Channels last, with SAME padding unless told otherwise."""
    rank = len(size)
    pad = dilation * (taps // 2) if pad is None else pad
    axes = (0, rank + 1, *range(1, rank + 1))
    window = ((taps,) * rank, (stride,) * rank, (dilation,) * rank, ((pad, pad),) * rank)
    return Conv(batch, c, k, size, *window, axes, (rank + 1, rank, *range(rank)), axes, groups)


LAYERS = {
    "dense": layer(2, (9, 11), 32, 64, 3),
    "ragged": layer(3, (7, 5), 19, 83, 3),
    "deep": layer(1, (5, 4), 130, 48, 3),
    "pointwise": layer(2, (9, 7), 48, 80, 1),
    "pointwise_strided": layer(2, (9, 8), 64, 32, 1, stride=2),
    "strided": layer(2, (11, 12), 16, 32, 3, stride=2),
    "unpadded": layer(2, (8, 9), 16, 16, 3, pad=0),
    "stem": layer(1, (19, 20), 3, 32, 7, stride=2),
    "patches": layer(2, (13, 12), 3, 24, 4, stride=4, pad=0),
    "digits": layer(4, (8, 8), 1, 16, 3),
    "dilated": layer(1, (70,), 8, 8, 3, dilation=30),
    "volume": layer(1, (5, 6, 7), 8, 16, 3),
    "depthwise": layer(2, (9, 23), 48, 48, 3, groups=48),
    "depthwise_7x7": layer(1, (9, 17), 21, 21, 7, groups=21),
    "depthwise_strided": layer(2, (12, 21), 32, 32, 5, stride=2, groups=32),
    "depthwise_multiplier": layer(1, (6, 7), 16, 32, 3, groups=16),
    "groups_of_4": layer(1, (6, 7), 128, 128, 3, groups=32),
    "groups_of_8": layer(1, (5, 5), 128, 128, 3, stride=2, groups=16),
    "groups_of_3": layer(2, (6, 5), 57, 95, 3, groups=19),
    "wide": layer(2, (7, 41), 70, 17, 3),
    "few_pixels": layer(1, (3, 3), 40, 80, 3, stride=2),
    "few_pixels_grouped": layer(2, (3,), 96, 96, 1, stride=2, groups=2),
    "no_spatial_axes": layer(11, (), 20, 33, 1),
}


def random_problem(seed):
    pick = random.Random(seed)
    while True:
        rank = pick.randint(0, 3)
        groups = pick.choice([1, 1, 2, 5, 16, 17])
        c, k = (pick.choice([1, 1, 2, 3, 4, 8, 16, 21]) * groups for _ in range(2))

        def per_axis(low, high, rank=rank):
            return tuple(pick.randint(low, high) for _ in range(rank))

        window = (per_axis(1, 4), per_axis(1, 3), per_axis(1, 3))
        padding = tuple(zip(per_axis(-2, 4), per_axis(-2, 4), strict=True))
        orders = (tuple(pick.sample(range(rank + 2), rank + 2)) for _ in range(3))
        flags = (pick.random() < 0.5, pick.random() < 0.5)
        size = per_axis(1, 24 // max(1, rank))
        conv = Conv(pick.randint(1, 3), c, k, size, *window, padding, *orders, groups, *flags)
        if 0 < conv.flops < 2e7:
            dtypes = (pick.choice([F32, F32, BF16, F16]) for _ in range(2))
            return ConvProblem(list(Role)[seed % 3], conv, *dtypes)


def special_problem(seed):
    """For the depthwise solver if the seed is even, and otherwise for Winograd's."""
    pick = random.Random(seed)
    problem = random_problem(seed)
    while len(problem.conv.in_size) < 1 + seed % 2:
        problem = random_problem(pick.randrange(10**6) * 3 + seed % 3)
    conv = problem.conv
    c, k = pick.choices([16, 19, 32, 35, 50], k=2)
    if seed % 2:
        taps, stride, groups = (3, 3), (1,) * len(conv.stride), 1
    else:
        taps, stride = (pick.choice([3, 5, 7]),), (*conv.stride[:-1], pick.randint(1, 2))
        groups = k = c
        problem = dataclasses.replace(problem, dtype=F32, out_dtype=F32)
    kept = len(conv.in_size) - len(taps)
    conv = dataclasses.replace(
        conv,
        in_channels=c,
        out_channels=k,
        groups=groups,
        in_size=tuple(size + 11 * (i >= kept) for i, size in enumerate(conv.in_size)),
        filter_size=(*conv.filter_size[:kept], *taps),
        dilation=(*conv.dilation[:kept], *[1] * len(taps)),
        stride=stride,
    )
    return dataclasses.replace(problem, conv=conv) if conv.flops else special_problem(seed + 6000)


def plans_for(problem):
    able = [solver for solver in SOLVERS if solver.refusal(problem, CPU) is None]
    return [plan for solver in able for plan in solver.plans(problem, CPU)]


def run(plans, operands):
    """In one program, which compiles faster than one for each."""
    with jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(lambda a, b: [plan.run(a, b)[0] for plan in plans])(*operands)
    return [np.asarray(result) for result in results]


def fragmented_plans(problem, monkeypatch):
    """Cut into as many tasks as a problem a thousand times larger would be."""
    with monkeypatch.context() as patch:
        patch.setattr(tiling, "LARGEST_BYTES", 6000)
        patch.setattr(tiling, "SPLIT_PIXELS", 16)
        patch.setattr(geometry, "STREAMED_PIXELS", 0)
        patch.setattr(winograd, "BAND", 7)
        patch.setattr(winograd, "WGRAD_BAND", 5)
        patch.setattr(winograd, "WGRAD_CHANNELS", 16)
        for module in (cpu_plan, tiling, depthwise):
            patch.setattr(module, "TASK_CYCLES", 50)
        plans = plans_for(problem)
        assert all(plan.calls for plan in plans)
    return plans


def check(problem, plans, operands=None):
    operands = operands or random_operands(problem)
    expected = conv_reference(problem.conv, problem.role, *operands)
    for plan, result in zip(plans, run(plans, operands), strict=True):
        assert result.dtype == problem.out_dtype
        assert relative_error(result, expected) < error_bound(problem.out_dtype), plan.config


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, role, isa, monkeypatch):
    problem = ConvProblem(role, LAYERS[name], F32, F32)
    check(problem, [*plans_for(problem), *fragmented_plans(problem, monkeypatch)])


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("ragged", F32),
        ("ragged", F16),
        ("pointwise", F32),
        ("stem", BF16),
        ("depthwise", F32),
        ("groups_of_3", F32),
        ("wide", F32),
    ],
)
def test_channels_first(name, dtype, role, isa, monkeypatch):
    axes = tuple(range(len(LAYERS[name].x_axes)))
    conv = dataclasses.replace(LAYERS[name], x_axes=axes, w_axes=axes, y_axes=axes)
    problem = ConvProblem(role, conv, dtype, dtype)
    check(problem, [*plans_for(problem), *fragmented_plans(problem, monkeypatch)])


@pytest.mark.parametrize("seed", range(48))
def test_random_problems(seed, isa, monkeypatch):
    problem = random_problem(seed)
    check(problem, [*plans_for(problem), *fragmented_plans(problem, monkeypatch)])


@pytest.mark.parametrize("seed", range(48))
def test_random_problems_of_the_special_solvers(seed, isa, monkeypatch):
    problem = special_problem(seed)
    assert SOLVERS[1 + seed % 2].refusal(problem, CPU) is None
    check(problem, [plans_for(problem)[-1], fragmented_plans(problem, monkeypatch)[-1]])


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(
    "conv", [layer(4, (28, 28), 32, 32, 3), layer(4, (40, 40), 64, 64, 3, groups=64)]
)
def test_bits_do_not_depend_on_the_workers(conv, role, isa, monkeypatch):
    problem = ConvProblem(role, conv, F32, F32)
    plans = []
    for cores in (1, 2, 3, 64):
        monkeypatch.setattr(cpu_launcher, "usable_cores", lambda cores=cores: cores)
        plans.append(min(plans_for(problem), key=lambda plan: plan.seconds))
        assert (max(call.workers for call in plans[-1].calls) > 1) == (cores > 1)
    first, *others = run(plans, random_operands(problem))
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_small_problems_use_one_thread():
    for role in Role:
        for plan in plans_for(ConvProblem(role, LAYERS["digits"], F32, F32)):
            assert {call.workers for call in plan.calls} == {1}


@pytest.mark.parametrize(
    ("role", "conv"),
    [
        (Role.WGRAD, layer(4, (500_000,), 1, 2, 1)),
        (Role.FPROP, layer(1, (3,), 300_000, 2, 3, pad=0)),
    ],
)
def test_long_sums_stay_accurate(role, conv, isa):
    problem = ConvProblem(role, conv, F32, F32)
    check(problem, plans_for(problem), [abs(each) for each in random_operands(problem)])


@pytest.mark.parametrize(("role", "operand"), [(Role.FPROP, 0), (Role.DGRAD, 0), (Role.WGRAD, 1)])
@pytest.mark.parametrize("name", ["ragged", "stem", "depthwise", "groups_of_3"])
def test_nan_reaches_only_its_windows(name, role, operand, isa):
    problem = ConvProblem(role, LAYERS[name], F32, F32)
    operands = random_operands(problem)
    operands[operand].flat[[0, operands[operand].size // 2 + 1]] = np.nan
    expected = np.isnan(conv_reference(problem.conv, role, *operands))
    for result in run(plans_for(problem), operands):
        np.testing.assert_array_equal(np.isnan(result), expected)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_conversions_are_exact(dtype, isa):
    def through_identity(values, out_dtype):
        problem = ConvProblem(Role.FPROP, layer(values.size, (), 1, 1, 1), values.dtype, out_dtype)
        operands = (values[:, None], np.ones((1, 1), values.dtype))
        return run(plans_for(problem)[:1], operands)[0][:, 0].astype(F32)

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        # XLA's threads flush float32 subnormals to zero.
        every = every[~(abs(every.astype(F32)) < np.finfo(F32).tiny)]
        wide = every.astype(F32)
        np.testing.assert_array_equal(through_identity(every, F32), wide)
        ties = np.append(wide[:-1] / 2 + wide[1:] / 2, F32.type([65520, 1e30, 2**-25]))
        ties = ties[~(abs(ties) < 4 * np.finfo(F32).tiny)]
        values = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        rounded = values.astype(dtype).astype(F32)
        np.testing.assert_array_equal(through_identity(values, dtype), rounded)


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(
    "conv",
    [
        layer(8, (56, 56), 64, 64, 3),
        layer(8, (224, 224), 3, 64, 7, stride=2),
        layer(8, (56, 56), 96, 96, 7, groups=96),
        layer(8, (65, 65), 256, 256, 3, dilation=24),
        layer(64, (128, 128, 128), 32, 32, 3),
    ],
)
def test_workspace_is_smaller_than_the_operands(conv, role, monkeypatch):
    monkeypatch.setattr(cpu_launcher, "usable_cores", lambda: 8)
    plan = min(plans_for(ConvProblem(role, conv, F32, F32)), key=lambda plan: plan.seconds)
    assert plan.workspace_bytes < 4 * sum(map(math.prod, conv.shapes(role)[:2]))


def test_refusals_give_reasons():
    problem = ConvProblem(Role.FPROP, LAYERS["dense"], F32, F32)
    refusal = CpuDirect().refusal
    assert refusal(problem, CPU) is None
    assert "CPUs only" in refusal(problem, H100)
    assert "float64" in refusal(dataclasses.replace(problem, out_dtype=np.dtype(float)), CPU)
    assert "fuses" in refusal(dataclasses.replace(problem, epilogue=Program.store(F32)), CPU)
    four_axes = dataclasses.replace(problem, conv=layer(1, (2, 2, 2, 2), 1, 1, 1))
    assert "3 spatial" in refusal(four_axes, CPU)


def test_unknown_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXDNN_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match="JAXDNN_CPU_ISA is 'mmx'"):
        plans_for(ConvProblem(Role.FPROP, LAYERS["dense"], F32, F32))


def test_buffers_are_checked_against_the_plan():
    problem = ConvProblem(Role.FPROP, LAYERS["dense"], F32, F32)
    x, w = random_operands(problem)
    with pytest.raises(jax.errors.JaxRuntimeError, match="was planned for"):
        run(plans_for(problem)[:1], (x[:1], w))
