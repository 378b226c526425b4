"""The direct_11x11 solver, on the shapes, types and devices that MIOpen's is held to."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdnn
from jaxdnn.engines.choice import choose
from jaxdnn.engines.device import CPU, GPUS, default_device
from jaxdnn.problems.conv import Role
from jaxdnn.testing import conv_reference, random_operands
from tests.conv_cases import BF16, F16, F32, Case, channels_first, layer
from tests.emulator import emulated_gpu

ENGINE = "native/direct_11x11"
HAS_GPU = default_device().is_gpu

eleven = functools.partial(layer, taps=11, stride=4, layout=channels_first)
SMALL = eleven(1, (44, 44), 1, 1)
LARGE = eleven(3, (227, 227), 64, 96)
# LARGE's 55 rows and its many slabs of channels, in a size that the emulator can run.
STRIP = eleven(1, (227, 11), 64, 8)


def problem_of(conv, dtype, role=Role.FPROP):
    return Case("11x11", conv, dtype).problem(role)


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("conv", [SMALL, STRIP, LARGE], ids=["small", "strip", "large"])
def test_rms_error_is_within_the_types_epsilon(conv, dtype):
    if conv is LARGE and not HAS_GPU:
        pytest.skip("too large to emulate")
    x, w = random_operands(problem_of(conv, dtype))

    @jax.jit
    def convolve(x, w):
        return jaxdnn.conv_general_dilated(
            x, w, (4, 4), "VALID", precision="highest", engine=ENGINE
        )

    with contextlib.nullcontext() if HAS_GPU else emulated_gpu():
        actual = np.asarray(convolve(x, w)).astype(np.float64)
    expected = conv_reference(conv, Role.FPROP, x, w)
    magnitude = max(abs(actual).max(), abs(expected).max())
    rms = np.sqrt(np.mean((actual - expected) ** 2)) / magnitude
    assert rms < float(jnp.finfo(dtype).eps) * (3 if dtype == F32 else 1)


@pytest.mark.parametrize("device", GPUS, ids=lambda device: device.arch)
def test_it_applies_on_every_gpu(device):
    for conv in (SMALL, LARGE):
        for dtype in (F16, BF16, F32):
            plan = choose(problem_of(conv, dtype), device, ENGINE).plan
            assert all(each.shared_bytes <= device.shared_bytes for each in plan.call.launches)


@pytest.mark.parametrize("role", [Role.DGRAD, Role.WGRAD])
def test_it_takes_the_gradients_too(role):
    for device in GPUS:
        for conv in (SMALL, LARGE):
            assert choose(problem_of(conv, F16, role), device, ENGINE).solver == "direct_11x11"


@pytest.mark.parametrize(
    ("conv", "device", "reason"),
    [
        (SMALL, CPU, "needs a GPU"),
        (eleven(1, (44, 44), 1, 1, taps=7), GPUS[0], "only 11x11"),
        (eleven(1, (44, 44), 1, 1, stride=2), GPUS[0], "of stride 4"),
        (eleven(1, (44, 44), 1, 1, dilation=2), GPUS[0], "without dilation"),
        (eleven(1, (44, 44), 2, 2, groups=2), GPUS[0], "or groups"),
        (eleven(1, (44,), 1, 1), GPUS[0], "only 11x11"),
    ],
)
def test_refusals(conv, device, reason):
    with pytest.raises(jaxdnn.UnsupportedError, match=reason):
        choose(problem_of(conv, F32), device, ENGINE)
