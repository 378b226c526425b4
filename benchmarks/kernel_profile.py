"""Where a step's time goes on the device, from `jax.profiler`."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import timing

_STEPS = 3


def _kernel_events(profile: Any) -> Iterator[Any]:
    for plane in profile.planes:
        for line in plane.lines:
            if timing.on_cpu():
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:") and line.name.startswith("Stream"):
                yield from line.events


def kernel_microseconds(step: Callable[[], Any]) -> dict[str, list[float]]:
    """Each kernel's durations over a few steps. XLA's are pooled by kind."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    durations = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_STEPS):
                jax.block_until_ready(step())
        (trace,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace))
        for event in _kernel_events(profile):
            name = event.name
            if not name.startswith("jaxdnn"):
                name = re.sub(r"([_.]\d+)+$", "", name)
            durations[name].append(event.duration_ns / 1e3)
    if not durations:
        found = {plane.name: [line.name for line in plane.lines] for plane in profile.planes}
        raise RuntimeError(f"the trace holds no kernels, only {found}")
    return durations


def _print_line(name: str, durations: list[float]) -> None:
    if durations:
        total, count = sum(durations), len(durations)
        print(f"{total / _STEPS / 1e3:8.3f} {count / _STEPS:5.0f} {total / count:8.1f}  {name:.90}")


def print_profile(step: Callable[[], Any], top: int) -> None:
    ranked = sorted(kernel_microseconds(step).items(), key=lambda item: -sum(item[1]))
    print(" ms/step calls  us/call")
    for name, durations in ranked[:top]:
        _print_line(name, durations)
    sums = {
        f"the other {len(ranked) - top} kernels": ranked[top:],
        "jaxdnn's kernels": [item for item in ranked if item[0].startswith("jaxdnn")],
        "XLA's kernels": [item for item in ranked if not item[0].startswith("jaxdnn")],
        "all kernels": ranked,
    }
    for title, items in sums.items():
        _print_line(f"({title})", [each for _, durations in items for each in durations])
