"""Runs a convolution whose operands are explicitly sharded, as one smaller problem per device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxdnn.problems.conv import Conv, ConvProblem, Role

# Each role's two operands, and then its result.
TENSORS = {Role.FPROP: "xwy", Role.DGRAD: "ywx", Role.WGRAD: "yxw"}

MeshAxes = tuple[Any, ...]


def over_shards(
    convolve: Callable[[ConvProblem, jax.Array, jax.Array], jax.Array],
    problem: ConvProblem,
    first: jax.Array,
    second: jax.Array,
) -> jax.Array:
    """Keeps the splits of the batch, of groups and of dense channels. The rest is gathered."""
    conv, tensors = problem.conv, TENSORS[problem.role]
    shardings = [jax.typeof(operand).sharding for operand in (first, second)]
    mesh = next(each.mesh for each in shardings if not each.mesh.empty)
    places = [_splittable_axes(conv)[tensor] for tensor in tensors]

    splits: dict[str, MeshAxes] = {}
    part = conv
    for sharding, place in zip(shardings, places, strict=False):
        for dimension, axis in place.items():
            entry = sharding.spec[axis] or ()
            names = entry if isinstance(entry, tuple) else (entry,)
            taken = dimension in splits or any(set(names) & set(each) for each in splits.values())
            smaller = _divided(part, dimension, math.prod(mesh.shape[name] for name in names))
            if names and smaller and not taken:
                splits[dimension], part = names, smaller

    def spec(place: dict[str, int]) -> PartitionSpec:
        entries = {axis: splits.get(dimension) for dimension, axis in place.items()}
        return PartitionSpec(*map(entries.get, range(first.ndim)))

    summed = tuple(name for each in splits if each not in places[2] for name in splits[each])

    def on_device(first: jax.Array, second: jax.Array) -> jax.Array:
        result = convolve(dataclasses.replace(problem, conv=part), first, second)
        return lax.psum(result, summed) if summed else result

    operands = [
        jax.sharding.reshard(operand, NamedSharding(mesh, spec(place)))
        for operand, place in zip((first, second), places, strict=False)
    ]
    return jax.shard_map(
        on_device, mesh=mesh, out_specs=spec(places[2]), axis_names=set(mesh.explicit_axes)
    )(*operands)


def _splittable_axes(conv: Conv) -> dict[str, dict[str, int]]:
    """For each tensor, the array axis of each dimension that devices can share out."""
    x, w, y = conv.x_axes, conv.w_axes, conv.y_axes
    if conv.groups > 1:
        return {
            "x": {"batch": x[0], "groups": x[1]},
            "w": {"groups": w[1 if conv.groups_on_w_input else 0]},
            "y": {"batch": y[0], "groups": y[1]},
        }
    return {
        "x": {"batch": x[0], "in_channels": x[1]},
        "w": {"out_channels": w[0], "in_channels": w[1]},
        "y": {"batch": y[0], "out_channels": y[1]},
    }


def _divided(conv: Conv, dimension: str, shards: int) -> Conv | None:
    if getattr(conv, dimension) % shards:
        return None
    fields = ("groups", "in_channels", "out_channels") if dimension == "groups" else (dimension,)
    return dataclasses.replace(conv, **{name: getattr(conv, name) // shards for name in fields})
