"""The primitives fprop, dgrad and wgrad.

Each has the parameters `problem` (a `ConvProblem` with nothing fused), `engine`, and `precision`,
which only the xla engine reads. A bound problem is never empty, and has a spatial dimension.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jaxdnn.engines import lowering
from jaxdnn.engines.choice import UnsupportedError, parse_engine
from jaxdnn.engines.device import Device
from jaxdnn.engines.partitioning import Devices
from jaxdnn.engines.solver import dtype_refusal
from jaxdnn.engines.xla_conv import xla_conv
from jaxdnn.ops.conv_sharding import TENSORS, as_divided, divide, is_sharded, over_shards
from jaxdnn.problems.conv import Conv, ConvProblem, Role

Precisions = tuple[lax.Precision, lax.Precision]

conv_fprop_p = Primitive("jaxdnn_conv_fprop")
conv_dgrad_p = Primitive("jaxdnn_conv_dgrad")
conv_wgrad_p = Primitive("jaxdnn_conv_wgrad")
PRIMITIVES = {Role.FPROP: conv_fprop_p, Role.DGRAD: conv_dgrad_p, Role.WGRAD: conv_wgrad_p}

_ROLE_OF_RESULT = {tensors[2]: role for role, tensors in TENSORS.items()}


def convolve(
    problem: ConvProblem,
    first: jax.Array,
    second: jax.Array,
    engine: str | None = None,
    precision: Precisions | None = None,
) -> jax.Array:
    """fprop(x, w), dgrad(dy, w) or wgrad(dy, x). `precision` follows `allow_tf32` by default."""
    _check(problem, first, second, engine)
    if precision is None:
        level = lax.Precision.DEFAULT if problem.allow_tf32 else lax.Precision.HIGHEST
        precision = (level, level)
    first, second = _vary_alike(first, second)
    if is_empty(problem.conv):
        shape = problem.conv.shapes(problem.role)[2]
        return _vary_alike(jnp.zeros(shape, problem.out_dtype), first)[0]
    if not problem.conv.in_size:
        problem = dataclasses.replace(problem, conv=_with_unit_axis(problem.conv))
        return convolve(problem, first[..., None], second[..., None], engine, precision)[..., 0]
    if is_sharded(jax.typeof(first), jax.typeof(second)):
        first, second = as_divided(problem, first, second)
    primitive = PRIMITIVES[problem.role]
    return primitive.bind(first, second, problem=problem, engine=engine, precision=precision)


def is_empty(conv: Conv) -> bool:
    """Whether there is nothing to multiply, so that every role's result is all zeros."""
    return 0 in (conv.x.elements, conv.y.elements, math.prod(conv.w_shape))


def allows_tf32(dtype: jnp.dtype, precision: Precisions | None) -> bool:
    return dtype == jnp.float32 and lax.Precision.HIGHEST not in (precision or ())


def _check(problem: ConvProblem, first: jax.Array, second: jax.Array, engine: str | None) -> None:
    if problem.is_fused:
        raise ValueError(f"{problem.label}: the convolution primitives take no fused problem.")
    wanted = [(shape, problem.dtype.name) for shape in problem.conv.shapes(problem.role)[:2]]
    given = [(each.shape, each.dtype.name) for each in map(jax.typeof, (first, second))]
    if given != wanted:
        raise TypeError(f"{problem.label} takes operands {wanted}, got {given}.")
    # The device is known only at lowering, but no device has kernels for these types.
    reason = dtype_refusal(problem.dtype, problem.out_dtype)
    if parse_engine(engine).engine not in (None, "xla") and reason:
        raise UnsupportedError(
            f"engine={engine!r} cannot run {problem.label}: it {reason}. "
            "Leave `engine` out to let XLA run it."
        )


def _with_unit_axis(conv: Conv) -> Conv:
    return dataclasses.replace(
        conv,
        in_size=(1,),
        filter_size=(1,),
        stride=(1,),
        dilation=(1,),
        padding=((0, 0),),
        x_axes=(*conv.x_axes, 2),
        w_axes=(*conv.w_axes, 2),
        y_axes=(*conv.y_axes, 2),
    )


def _vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """For `shard_map`. The cast transposes into the sum that a shared filter needs."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own, key=str)) for own in varying]
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]


def _abstract_eval(
    first: ShapedArray, second: ShapedArray, *, problem: ConvProblem, engine: str | None, **_: Any
) -> ShapedArray:
    placed = second if first.sharding.mesh.empty else first
    shape = problem.conv.shapes(problem.role)[2]
    weak_type = first.weak_type and second.weak_type
    sharding = placed.sharding
    if is_sharded(first, second):
        division = divide(problem, first, second)
        problem, sharding = dataclasses.replace(problem, conv=division.part), division.shardings[2]
    lowering.anticipate(problem, engine)
    return placed.update(
        shape=shape, dtype=problem.out_dtype, weak_type=weak_type, sharding=sharding
    )


# The three roles are the partial derivatives of one trilinear form, sum(y * fprop(x, w)). So the
# transpose for an operand is the role that computes it, with the cotangent in the result's place.
def _transpose(
    position: int,
    cotangent: jax.Array,
    *operands: Any,
    problem: ConvProblem,
    engine: str | None,
    precision: Precisions,
) -> jax.Array:
    tensors = TENSORS[problem.role]
    known = {tensors[1 - position]: operands[1 - position], tensors[2]: cotangent}
    role = _ROLE_OF_RESULT[tensors[position]]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(problem.dtype, problem.out_dtype)
    transposed = ConvProblem(
        role, problem.conv, dtype, problem.dtype, allows_tf32(dtype, precision)
    )
    first, second = (lax.convert_element_type(known[name], dtype) for name in TENSORS[role][:2])
    return convolve(transposed, first, second, engine, precision)


def _folding(
    conv: Conv, unmapped: str | None, size: int
) -> tuple[Conv, dict[str, tuple[int, int]]]:
    """The convolution that does `size` of `conv` at once, when one tensor or none is shared.

    For each other tensor: the axis that takes the mapped one, and the groups that stay outside it.
    """
    groups, replace = conv.groups, functools.partial(dataclasses.replace, conv)
    k_groups, c_groups = (1, groups) if conv.groups_on_w_input else (groups, 1)
    in_channels, out_channels = conv.in_channels * size, conv.out_channels * size
    if unmapped == "w":
        places = {"x": (conv.x_axes[0], 1), "y": (conv.y_axes[0], 1)}
        return replace(batch=conv.batch * size), places
    if unmapped == "x":
        places = {"w": (conv.w_axes[0], k_groups), "y": (conv.y_axes[1], groups)}
        return replace(out_channels=out_channels), places
    if unmapped == "y":
        places = {"w": (conv.w_axes[1], c_groups), "x": (conv.x_axes[1], groups)}
        return replace(in_channels=in_channels), places
    w_axis = conv.w_axes[1 if conv.groups_on_w_input else 0]
    places = {"x": (conv.x_axes[1], 1), "w": (w_axis, 1), "y": (conv.y_axes[1], 1)}
    return replace(in_channels=in_channels, out_channels=out_channels, groups=groups * size), places


def _fold(array: jax.Array, mapped: int, axis: int, groups: int) -> jax.Array:
    array = jnp.moveaxis(array, mapped, axis)
    before, (size, extent), after = (
        array.shape[:axis],
        array.shape[axis : axis + 2],
        array.shape[axis + 2 :],
    )
    if groups > 1:
        array = array.reshape(*before, size, groups, extent // groups, *after)
        array = array.swapaxes(axis, axis + 1)
    return array.reshape(*before, size * extent, *after)


def _unfold(array: jax.Array, size: int, axis: int, groups: int) -> jax.Array:
    before, extent, after = array.shape[:axis], array.shape[axis] // size, array.shape[axis + 1 :]
    if groups > 1:
        array = array.reshape(*before, groups, size, extent // groups, *after)
        array = array.swapaxes(axis, axis + 1)
    return array.reshape(*before, size, extent, *after)


def _batch(
    operands: tuple[jax.Array, jax.Array],
    mapped_axes: tuple[int | None, int | None],
    *,
    problem: ConvProblem,
    engine: str | None,
    precision: Precisions,
) -> tuple[jax.Array, int]:
    *names, result_name = tuple(TENSORS[problem.role])
    entries = list(zip(names, operands, mapped_axes, strict=True))
    size = next(array.shape[axis] for _, array, axis in entries if axis is not None)
    if size == 0:
        zeros = jnp.zeros((0, *problem.conv.shapes(problem.role)[2]), problem.out_dtype)
        return _vary_alike(zeros, operands[0])[0], 0
    unmapped = next((name for name, _, axis in entries if axis is None), None)
    sharded = any(axis is not None and jax.typeof(a).sharding.spec[axis] for _, a, axis in entries)
    if sharded and problem.conv.groups > 1 and unmapped in ("x", "y"):
        # A sharded axis can only be folded outermost, and so into the groups.
        entries = [(n, batching.bdim_at_front(a, axis, size), 0) for n, a, axis in entries]
        unmapped = None
    conv, places = _folding(problem.conv, unmapped, size)
    if unmapped is None and problem.conv.groups == 1:
        leading = all(axis == 0 for name, _, axis in entries if name != "w")
        conv = dataclasses.replace(conv, groups_are_mapped=leading)
    first, second = (
        array if axis is None else _fold(array, axis, *places[name])
        for name, array, axis in entries
    )
    result = convolve(dataclasses.replace(problem, conv=conv), first, second, engine, precision)
    return _unfold(result, size, *places[result_name]), places[result_name][0]


def _lower(
    device: Device,
    split_among: Devices,
    *operands: jax.Array,
    problem: ConvProblem,
    engine: str | None,
    precision: Precisions,
) -> jax.Array:
    def with_xla(first: jax.Array, second: jax.Array) -> list[jax.Array]:
        return [xla_conv(problem, first, second, precision)]

    if is_sharded(*map(jax.typeof, operands)):
        on_shard = functools.partial(convolve, engine=engine, precision=precision)
        return over_shards(on_shard, problem, *operands)
    (result,) = lowering.run(problem, device, engine, with_xla, operands, split_among)
    return result


for _primitive in PRIMITIVES.values():
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_abstract_eval)
    ad.defbilinear(_primitive, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
    batching.primitive_batchers[_primitive] = _batch
    lowering.register_lowering(_primitive, _lower)
