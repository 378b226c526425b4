"""Connects primitives to the engines."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdnn.engines import device as devices
from jaxdnn.engines import partitioning
from jaxdnn.engines.choice import UnsupportedError, choose
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import Problem

Work = tuple[Problem, str | None]  # and the engine asked for

# JAX lowers one operation at a time, and each needs its binary there and then. So tracing notes
# what is coming, and the first lowering sets all of it compiling.
_anticipated: collections.deque[Work] = collections.deque(maxlen=1024)


def anticipate(problem: Problem, engine: str | None) -> None:
    """For abstract evaluation rules to call. It costs nothing if the work is never lowered."""
    _anticipated.append((problem, engine))


def _take_anticipated() -> list[Work]:
    work = []
    with contextlib.suppress(IndexError):
        while True:
            work.append(_anticipated.popleft())
    return work


def start_compiling(work: Iterable[Work], device: Device) -> None:
    """Compiles these in parallel, in place of whatever was anticipated."""
    _anticipated.clear()
    for problem, engine in dict.fromkeys(work):
        # Such an error belongs to that work's own lowering, if it ever comes.
        with contextlib.suppress(UnsupportedError):
            if plan := choose(problem, device, engine).plan:
                plan.start_compiling()


def run(
    problem: Problem,
    device: Device,
    engine: str | None,
    with_xla: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.Array],
    split_among: partitioning.Devices,
) -> Sequence[jax.Array]:
    """Traces the chosen plan, or `with_xla` where the choice is the xla engine."""
    plan = choose(problem, device, engine).plan
    if plan is None:
        return with_xla(*operands)
    if split_among:
        splitter = partitioning.Splitter(device, split_among, _take_anticipated())
        return splitter.run(problem, engine, operands)
    start_compiling(_take_anticipated(), device)
    return plan.run_named(*operands)


def register_lowering(primitive: Primitive, implementation: Callable[..., Any]) -> None:
    """Lowers it by tracing `implementation(device, split_among, *operands, **params)`."""

    def rule(platform: str, context: Any, *operands: Any, **params: Any) -> Any:
        split_among = partitioning.splitting_devices(context)
        traced = functools.partial(implementation, devices.local_device(platform), split_among)
        lower = mlir.lower_fun(traced, primitive.multiple_results)
        return lower(partitioning.with_devices(context, split_among), *operands, **params)

    mlir.register_lowering(primitive, functools.partial(rule, "other"))
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)
