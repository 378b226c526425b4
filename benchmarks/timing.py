"""How everything here is timed, and the floor that the hardware sets."""

import functools
import math
import os
import statistics
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdnn.tuning import clock

ROUNDS = 5
JOBS = os.cpu_count() or 1
_PATIENCE_SECONDS = 3.0  # stock JAX has passes that take many seconds on a CPU
_H100 = "NVIDIA H100 80GB HBM3"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_h100() -> bool:
    """Whether the recorded figures are for this device."""
    return jax.devices()[0].device_kind == _H100


def seconds_per_call(
    call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready
) -> float:
    """The median over rounds of calls queued back to back. `wait` gets a round's last result."""
    one_round = functools.partial(clock.time_round, call, wait=wait)
    one_round(1)
    estimate = one_round(1)
    if estimate > _PATIENCE_SECONDS:
        return estimate
    # A GPU idles while a round's first call is being queued, which further calls dilute.
    round_seconds = 0.05 if on_cpu() else min(max(0.01, 10 * estimate), 0.3)
    calls = math.ceil(round_seconds / estimate)
    return statistics.median(one_round(calls) for _ in range(ROUNDS))


def input_sets(bytes_moved: int) -> int:
    return clock.input_sets(bytes_moved, most=2 if on_cpu() else 8)


class Rates(NamedTuple):
    bandwidth: float  # of a copy, in bytes read and written a second
    flops: float  # of a matrix product: bfloat16 on a GPU, float32 on a CPU


# What the recorded peers' floors were worked out from.
_RECORDED_RATES = {_H100: Rates(3.0e12, 798e12)}


@functools.cache
def rates() -> Rates:
    if recorded := _RECORDED_RATES.get(jax.devices()[0].device_kind):
        return recorded
    size, dtype = (1536, jnp.float32) if on_cpu() else (8192, jnp.bfloat16)
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = seconds_per_call(functools.partial(jax.jit(jnp.matmul), matrix, matrix))

    # In place, since on a CPU the page faults of a fresh result outweigh the copy.
    negate = jax.jit(jnp.negative, donate_argnums=0)
    data = jnp.tile(matrix, (16, 1))

    def copy() -> jax.Array:
        nonlocal data
        data = negate(data)
        return data

    return Rates(2 * data.nbytes / seconds_per_call(copy), 2 * size**3 / product)


def floor_seconds(bytes_moved: int, operations: int, dtype: np.dtype) -> float:
    bandwidth, flops = rates()
    if dtype == np.float32 and not on_cpu():
        flops /= 2  # TF32
    return max(bytes_moved / bandwidth, operations / flops)


def describe_device() -> str:
    return f"{jax.devices()[0].device_kind}, {JOBS} CPU cores, jax {jax.__version__}"


def describe_failure(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f"FAILED {type(error).__name__} at {place}: {error}"[:1000]
