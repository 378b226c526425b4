"""The oracle and the error measure, which every other test trusts."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdnn.problems.conv import Role
from jaxdnn.testing import conv_reference, error_bound, relative_error
from tests.conv_cases import RANDOM_CASES, channels_first, layer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [21, 32, 43]),
        ({"flip": True}, [12, 23, 34]),
        ({"stride": 2, "pad": 1}, [10, 32, 4]),
        ({"dilation": 2, "pad": ((-1, 1),)}, [42, 3]),
        ({"pad": ((0, -3),)}, []),
    ],
)
def test_worked_examples(options, expected):
    conv = layer(1, (4,), 1, 1, 2, layout=channels_first, **options)
    assert conv_reference(conv, Role.FPROP, [[[1, 2, 3, 4]]], [[[1, 10]]]).tolist() == [[expected]]


def test_the_roles_are_adjoint():
    generator = np.random.default_rng(0)
    for case in RANDOM_CASES[:40]:
        x, w, y = map(generator.standard_normal, case.conv.shapes(Role.FPROP))
        form = pytest.approx(np.vdot(conv_reference(case.conv, Role.FPROP, x, w), y))
        assert np.vdot(conv_reference(case.conv, Role.DGRAD, y, w), x) == form
        assert np.vdot(conv_reference(case.conv, Role.WGRAD, y, x), w) == form


def test_nan_stays_in_its_windows():
    conv = layer(1, (5,), 1, 1, 2, dilation=2, layout=channels_first)
    y = conv_reference(conv, Role.FPROP, [[[1, 1, np.nan, 1, 1]]], [[[1, 1]]])
    np.testing.assert_array_equal(y, [[[np.nan, 2, np.nan]]])


def test_an_empty_batch():
    conv = layer(0, (4,), 2, 3, 2)
    dw = conv_reference(conv, Role.WGRAD, np.zeros(conv.y.shape), np.zeros(conv.x.shape))
    np.testing.assert_array_equal(dw, np.zeros((2, 2, 3)), strict=True)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([3, 5, np.nan, np.inf], [3, 4, np.nan, np.inf], 0.2),
        ([3, np.nan], [3, 4], math.inf),
        ([3, 4], [3, np.nan], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([0], [0], 0),
        ([1], [0], math.inf),
        ([], [], 0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == error


def test_relative_error_does_not_broadcast():
    with pytest.raises(ValueError, match=r"shape \(2,\), got \(1,\)"):
        relative_error([1], [1, 1])


def test_the_coarsest_type_sets_the_bound():
    assert error_bound(jnp.float32) == 3e-6
    assert error_bound(jnp.float32, allow_tf32=True) == error_bound(jnp.float16) == 1e-3
    assert error_bound(jnp.float32, jnp.bfloat16) == 6e-3
    with pytest.raises(ValueError, match="int32"):
        error_bound(jnp.int32)
