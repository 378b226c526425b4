"""The reference and the comparison that candidates are checked with."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxdnn.engines.choice import candidates
from jaxdnn.engines.gpu.expressions import TEMPLATES
from jaxdnn.problems.conv import Conv, ConvProblem, Role
from jaxdnn.problems.map import MapProblem
from jaxdnn.problems.pool import Pool, PoolProblem, Reduction
from jaxdnn.testing import conv_reference
from jaxdnn.tuning import clock, data, reference
from jaxdnn.tuning.trial import trials
from tests import programs
from tests.emulator import emulated_gpu
from tests.programs import BF16, DEVICE, F32, ON_GPU

LAST = (0, 3, 1, 2)
WINDOWS = ((7, 6), (3, 2), (2, 1), (1, 2), ((1, 1), (2, -1)))
CONV = Conv(2, 8, 8, *WINDOWS, LAST, (3, 2, 0, 1), LAST)
MAX_POOL = Pool(Reduction.MAX, 2, 8, *WINDOWS, LAST)


def with_nans_and_infinities():
    op = programs.Writer()
    difference = op("sub", op.input(F32), op.input(F32))
    return op.program((op("log", difference), F32), (op("div", op.constant(1), difference), BF16))


PROLOGUES = (programs.two_tensors(BF16), None)


@pytest.mark.parametrize(
    "problem",
    [
        ConvProblem(Role.DGRAD, CONV, BF16, BF16, False, PROLOGUES, programs.every_broadcast(BF16)),
        MapProblem(CONV.x, with_nans_and_infinities()),
        PoolProblem(MAX_POOL, BF16, False, True, PROLOGUES, programs.statistics(BF16)),
        PoolProblem(MAX_POOL, BF16, is_gradient=True, with_choices=True),
    ],
    ids=lambda problem: problem.label,
)
def test_gpu_kernels_agree_with_the_reference(problem, monkeypatch):
    monkeypatch.setattr(clock, "least_seconds", lambda call, budget: 1.0)
    first = candidates(problem, DEVICE)[0]
    with contextlib.nullcontext() if ON_GPU else emulated_gpu():
        for trial in trials([(problem, [first])]):
            trial.run_reference()
            measured = trial.measure(first)
    assert measured.agreed, measured.fault


def test_mapped_groups_are_the_slowest_axis():
    member = dataclasses.replace(CONV, in_channels=2, out_channels=3)
    conv = dataclasses.replace(member, in_channels=4, out_channels=6, groups=2)
    problem = ConvProblem(Role.WGRAD, dataclasses.replace(conv, groups_are_mapped=True), F32, F32)
    generator = np.random.default_rng(0)
    dy, x = (programs.draw(generator, (2, *each.shape), F32) for each in (member.y, member.x))
    run = data.as_laid_out(problem, functools.partial(reference.reference, problem))
    (dw,) = jax.jit(run)(dy.reshape(conv.y.shape), x.reshape(conv.x.shape))
    expected = [conv_reference(member, Role.WGRAD, *pair) for pair in zip(dy, x, strict=True)]
    assert np.array_equal(dw, np.concatenate(expected))


def test_the_reference_knows_every_operation():
    assert TEMPLATES.keys() <= reference._OPERATIONS.keys()


@pytest.mark.parametrize(
    ("actual", "expected", "distance"),
    [
        ([3, 5, np.nan], [3, 4, np.nan], 0.2),
        ([0, 0, np.inf], [0, 0, np.inf], 0),
        ([1e30, 1, 1], [1e30, 1, 1], 0),
        ([3, 4, np.nan], [3, 4, 5], np.inf),
        ([3, 4, 5], [3, 4, np.nan], np.inf),
        ([1, 0, 0], [0, 0, 0], np.inf),
    ],
)
def test_distance(actual, expected, distance):
    arrays = (np.array(each, F32) for each in (actual, expected))
    assert jax.jit(data.distance)(*arrays) == pytest.approx(distance)


def test_drawn_values_are_spread_and_unrelated():
    operand = data.Operand((4096,), F32, levels=16)
    draw = jax.jit(data.draw, static_argnums=(0, 1))
    first, second = (np.asarray(draw(*operand[:2], *operand.arguments(seed))) for seed in (1, 2))
    assert np.array_equal(np.unique(first), np.arange(-15, 16, 2) / 16)
    assert np.abs(np.corrcoef([first, second, np.roll(first, 1)]) - np.eye(3)).max() < 0.06
