"""How a call is timed."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax

_UNCACHED_BYTES = 200e6  # four times an H100's L2
_ROUNDS = 3


def input_sets(bytes_moved: int, most: int) -> int:
    """How many sets of inputs to rotate through, so that a GPU's L2 cache does not hold them."""
    return min(most, max(2, math.ceil(_UNCACHED_BYTES / bytes_moved)))


def time_round(
    call: Callable[[], Any], calls: int, wait: Callable[[Any], Any] = jax.block_until_ready
) -> float:
    """Seconds for each of some calls queued back to back. `wait` gets the last one's result."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) / calls


def least_seconds(call: Callable[[], Any], budget: float) -> float:
    """The quickest of a few rounds that take about `budget` seconds. The call has run before."""
    least = time_round(call, 1)
    for _ in range(min(_ROUNDS, int(2 * budget / least))):
        least = min(least, time_round(call, max(1, round(budget / _ROUNDS / least))))
    return least
