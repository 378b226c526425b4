"""Tells XLA's partitioner how to run a kernel shard by shard.

Shardings are settled only during compilation. So a kernel is lowered as a placeholder, and the
partitioner calls back for the kernel that suits one device's part of the batch.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxdnn.engines.choice import UnsupportedError, choose
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import Plan
from jaxdnn.problems.batch_split import BatchSplit, batch_split, one_part

MeshAxes = tuple[str, ...]
Devices = tuple[Any, ...]


def is_partitioned(context: Any) -> bool:
    """Whether XLA will split the program that is being lowered among devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


def splitting_devices(context: Any) -> Devices:
    """Stand-ins that number the program's shards, or none where kernels cannot be split."""
    module, axes = context.module_context, context.module_context.axis_context
    # An exported program cannot call back, and the callback cannot nest in a `shard_map`.
    if module.lowering_parameters.for_export or isinstance(axes, mlir.SPMDAxisContext):
        return ()
    if not is_partitioned(context) or not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return ()
    devices = tuple(jax.devices(module.platforms[0])[: axes.num_devices])
    return devices if len(devices) == axes.num_devices else ()


def with_devices(context: Any, devices: Devices) -> Any:
    """The context to lower a `Splitter`'s work in. JAX names devices only to its own primitives."""
    if not devices:
        return context
    module = context.module_context
    axes = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
    return context.replace(module_context=module.replace(axis_context=axes))


class Splitter:
    """`work` lists problems and engines whose parts are worth compiling side by side."""

    def __init__(
        self, device: Device, devices: Devices, work: Sequence[tuple[Any, str | None]]
    ) -> None:
        self._device, self._devices, self._work = device, devices, dict.fromkeys(work)
        self._started: set[int] = set()

    def run(self, problem: Any, engine: str | None, operands: Sequence[Any]) -> list[Any]:
        """Like the `run` of the problem's chosen plan."""
        from jax.experimental.custom_partitioning import custom_partitioning
        from jax.experimental.xla_metadata import set_xla_metadata

        split = batch_split(problem)
        types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in split.results]

        @custom_partitioning
        def kernel(*arrays: Any) -> tuple[Any, ...]:
            # Only its types are used. Tracing the whole problem's plan would compile it.
            return tuple(jax.ffi.ffi_call("jaxdnn_unpartitioned", types)(*arrays))

        def partition(_: Mesh, arrays: Any, results: Any) -> tuple[Any, ...]:
            return self._partition(problem, engine, arrays, results)

        rule = _sharding_rule(split, operands)
        kernel.def_partition(partition, sharding_rule=rule, decode_shardings=False)
        with set_xla_metadata(jaxdnn_work=self._digest(problem, engine)):
            return list(kernel(*operands))

    def _digest(self, problem: Any, engine: str | None) -> str:
        """JAX's compilation cache sees nothing else of what the callback will do."""
        text = repr((problem, engine, self._device, _package_digest()))
        return hashlib.sha256(text.encode()).hexdigest()

    def _plan(self, problem: Any, engine: str | None, parts: int) -> Plan[Any] | None:
        if batch_split(problem).extent % parts:
            return None
        part = one_part(problem, parts)
        try:
            # It is too late to leave the work to XLA, even if that is quicker for a part.
            choice = choose(part, self._device, engine)
            if choice.plan is None and choose(problem, self._device, engine).plan:
                choice = choose(part, self._device, "native" + (engine or ""))
        except UnsupportedError:
            return None
        return choice.plan

    def _start_compiling(self, parts: int) -> None:
        if parts not in self._started:
            self._started.add(parts)
            for plan in filter(None, (self._plan(*work, parts) for work in self._work)):
                plan.start_compiling()

    def _partition(
        self, problem: Any, engine: str | None, operands: Any, results: Any
    ) -> tuple[Mesh, Callable[..., Any], Any, Any]:
        split = batch_split(problem)
        result_axes = [each.axis for each in split.results]
        arrays = zip((*operands, *results), (*split.operand_axes, *result_axes), strict=True)
        found = (
            _mesh_along(array.sharding, array.ndim, axis, self._devices)
            for array, axis in arrays
            if axis is not None and array.sharding is not None
        )
        splits = (each for each in found if each[1])
        for mesh, names in itertools.chain(splits, [_whole_mesh(self._devices)]):
            parts = math.prod(mesh.shape[name] for name in names)
            if plan := self._plan(problem, engine, parts):
                break
        assert plan, "the whole problem has a plan"
        if names:
            self._start_compiling(parts)

        def on_shard(*shards: Any) -> tuple[Any, ...]:
            # The mesh that is set during compilation would put its constraints on the shards.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                pairs = zip(plan.run_named(*shards), result_axes, strict=True)
                return tuple(lax.psum(a, names) if names and n is None else a for a, n in pairs)

        def shardings(axes: Sequence[int | None]) -> tuple[NamedSharding, ...]:
            return tuple(_sharding(mesh, axis, names) for axis in axes)

        return mesh, on_shard, shardings(result_axes), shardings(split.operand_axes)


@functools.cache
def _package_digest() -> str:
    package = pathlib.Path(__file__).parents[1]
    files = sorted([*package.rglob("*.py"), *(package / "kernels").rglob("*.cuh")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _sharding(mesh: Mesh, axis: int | None, names: MeshAxes) -> NamedSharding:
    entries = [] if axis is None else [*[None] * axis, names or None]
    return NamedSharding(mesh, PartitionSpec(*entries))


def _mesh_along(sharding: Any, rank: int, axis: int, devices: Devices) -> tuple[Mesh, MeshAxes]:
    """A mesh, and those of its axes that split the array's axis just as `sharding` does.

    The user's mesh is not known during lowering, so it is read off the order of the shards.
    """
    count = len(devices)

    def starts(sharding: Any) -> list[int]:
        indices = sharding.devices_indices_map((count,) * rank)
        return [indices[device][axis].start or 0 for device in devices]

    # Each mesh axis, from the fastest, is a run of evenly spaced starts.
    wanted, stride = starts(sharding), 1
    sizes: list[int] = []
    steps: dict[str, int] = {}
    while stride < count:
        line = wanted[::stride]
        size = next((i for i, start in enumerate(line) if start != i * line[1]), len(line))
        if size < 2 or len(line) % size:
            return _whole_mesh(devices)
        steps[f"axis{len(sizes)}"] = line[1]
        sizes.append(size)
        stride *= size
    mesh = Mesh(np.array(devices).reshape(sizes[::-1]), tuple(steps)[::-1])
    names = tuple(sorted(filter(steps.get, steps), key=lambda name: -steps[name]))
    return (mesh, names) if starts(_sharding(mesh, axis, names)) == wanted else _whole_mesh(devices)


def _whole_mesh(devices: Devices) -> tuple[Mesh, MeshAxes]:
    return Mesh(np.array(devices), ("copies",)), ()


def _sharding_rule(split: BatchSplit, operands: Sequence[Any]) -> str:
    """As for `einsum`. The batch is the one axis that the arrays have in common."""
    others = (f"a{number}" for number in itertools.count())

    def term(rank: int, axis: int | None) -> str:
        return " ".join("batch" if each == axis else next(others) for each in range(rank))

    pairs = zip(operands, split.operand_axes, strict=True)
    read = ", ".join(term(operand.ndim, axis) for operand, axis in pairs)
    return f"{read} -> " + ", ".join(term(len(each.shape), each.axis) for each in split.results)
