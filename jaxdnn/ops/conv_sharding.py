"""Runs a convolution whose operands are explicitly sharded, as one smaller problem per device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxdnn.problems.conv import Conv, ConvProblem, Role

# Each role's two operands, and then its result.
TENSORS = {Role.FPROP: "xwy", Role.DGRAD: "ywx", Role.WGRAD: "yxw"}

MeshAxes = tuple[Any, ...]


class Division(NamedTuple):
    """How devices share out a convolution."""

    part: Conv
    shardings: list[NamedSharding]  # of the two operands and the result
    summed: MeshAxes


def is_sharded(*avals: Any) -> bool:
    return any(any(aval.sharding.spec) for aval in avals)


def divide(problem: ConvProblem, first: ShapedArray, second: ShapedArray) -> Division:
    """Keeps the splits of the batch, of groups and of dense channels. The rest is gathered."""
    conv, tensors = problem.conv, TENSORS[problem.role]
    shardings = [first.sharding, second.sharding]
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
    return Division(part, [NamedSharding(mesh, spec(place)) for place in places], summed)


def as_divided(problem: ConvProblem, *operands: jax.Array) -> list[jax.Array]:
    """The operands, sharded as `divide` has them."""
    shardings = divide(problem, *map(jax.typeof, operands)).shardings
    return [
        operand if jax.typeof(operand).sharding == wanted else jax.sharding.reshard(operand, wanted)
        for operand, wanted in zip(operands, shardings, strict=False)
    ]


def over_shards(
    convolve: Callable[[ConvProblem, jax.Array, jax.Array], jax.Array],
    problem: ConvProblem,
    *operands: jax.Array,
) -> jax.Array:
    part, (*_, out), summed = divide(problem, *map(jax.typeof, operands))

    def on_device(first: jax.Array, second: jax.Array) -> jax.Array:
        result = convolve(dataclasses.replace(problem, conv=part), first, second)
        return lax.psum(result, summed) if summed else result

    return jax.shard_map(
        on_device, mesh=out.mesh, out_specs=out.spec, axis_names=set(out.mesh.explicit_axes)
    )(*as_divided(problem, *operands))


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
