"""`lax`'s convolution functions, on jaxdnn's primitives.

`lax` itself reads the arguments: each signature is traced through it once, and the equation that
comes out is translated. So padding rules, defaults and most errors are those of the installed JAX.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxdnn.engines.choice import UnsupportedError, parse_engine
from jaxdnn.engines.xla_conv import swap_channels
from jaxdnn.ops.conv_from_lax import from_lax

DimensionNumbers = Sequence[str] | lax.ConvDimensionNumbers | None
Padding = str | Sequence[tuple[int, int]]


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: DimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    engine: str | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with the same arguments and result.

    `engine` is "native", "deterministic" or "xla", and raises `UnsupportedError` if it cannot run
    the convolution or its gradients. By default jaxdnn's kernels run where they can, and XLA
    elsewhere.
    """
    name = "conv_general_dilated"
    arguments = (
        ("window_strides", _steps(name, "window_strides", window_strides)),
        ("padding", _padding(name, padding)),
        ("lhs_dilation", _steps(name, "lhs_dilation", lhs_dilation, optional=True)),
        ("rhs_dilation", _steps(name, "rhs_dilation", rhs_dilation, optional=True)),
        ("dimension_numbers", _dimension_numbers(dimension_numbers)),
        ("feature_group_count", _count(name, "feature_group_count", feature_group_count)),
        ("batch_group_count", _count(name, "batch_group_count", batch_group_count)),
        ("precision", tuple(precision) if isinstance(precision, list) else precision),
        ("preferred_element_type", preferred_element_type),
        ("out_sharding", out_sharding),
    )
    parse_engine(engine)
    return _conv(lhs, rhs, lax.conv_general_dilated, arguments, engine)


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: DimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    engine: str | None = None,
) -> jax.Array:
    """`jax.lax.conv_transpose`, with the same arguments and result.

    `engine` is as in `conv_general_dilated`.
    """
    name = "conv_transpose"
    arguments = (
        ("strides", _steps(name, "strides", strides)),
        ("padding", _padding(name, padding, names_per_axis=use_consistent_padding)),
        ("rhs_dilation", _steps(name, "rhs_dilation", rhs_dilation, optional=True)),
        ("dimension_numbers", _dimension_numbers(dimension_numbers)),
        ("transpose_kernel", bool(transpose_kernel)),
        ("precision", tuple(precision) if isinstance(precision, list) else precision),
        ("preferred_element_type", preferred_element_type),
        ("use_consistent_padding", bool(use_consistent_padding)),
    )
    parse_engine(engine)
    return _conv(lhs, rhs, lax.conv_transpose, arguments, engine)


# jit's cache also tells apart the settings that lax reads, such as the default precision.
@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _conv(
    lhs: jax.Array,
    rhs: jax.Array,
    lax_function: Callable[..., jax.Array],
    arguments: tuple[tuple[str, Any], ...],
    engine: str | None,
) -> jax.Array:
    keywords = dict(arguments)
    _check_lengths(lax_function.__name__, lhs.shape, rhs.shape, keywords)
    with_lax = functools.partial(lax_function, **keywords)
    if any(map(jax.export.is_symbolic_dim, (*lhs.shape, *rhs.shape))):
        if parse_engine(engine).engine in (None, "xla"):
            return with_lax(lhs, rhs)
        raise UnsupportedError(
            f"engine={engine!r} needs static shapes, got {lhs.shape} and {rhs.shape}."
        )
    traced = jax.make_jaxpr(with_lax)(lhs, rhs)
    (equation,) = (each for each in traced.eqns if each.primitive is conv_general_dilated_p)
    params = equation.params
    # lax flips and transposes such a kernel first, where our kernels read it as it is.
    transposed = keywords.get("transpose_kernel", False)
    if transposed:
        lhs_axes, rhs_axes, out_axes = params["dimension_numbers"]
        params = {**params, "dimension_numbers": (lhs_axes, swap_channels(rhs_axes), out_axes)}
    result = from_lax(lhs, rhs, params, rhs_reversed=transposed).apply(lhs, rhs, engine)
    sharding = traced.out_avals[0].sharding
    if params["out_sharding"] is not None or any(sharding.spec):
        result = jax.sharding.reshard(result, sharding)
    return result


def _steps(function: str, name: str, values: Any, optional: bool = False) -> tuple[int, ...] | None:
    if values is None and optional:
        return None
    try:
        steps = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(
            f"{function}: {name} takes one integer for each spatial dimension, got {values!r}."
        ) from None
    if steps and min(steps) < 1:
        raise ValueError(f"{function}: {name} must be positive, got {steps}.")
    return steps


def _count(function: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{function}: {name} must be an integer, got {value!r}.") from None


def _pair(low: Any, high: Any) -> tuple[int, int]:
    return operator.index(low), operator.index(high)


def _padding(function: str, padding: Any, names_per_axis: bool = False) -> str | tuple[Any, ...]:
    if isinstance(padding, str) and padding.upper() in ("SAME", "SAME_LOWER", "VALID"):
        return padding
    try:
        return tuple(
            axis if names_per_axis and isinstance(axis, str) else _pair(*axis) for axis in padding
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"{function}: padding takes 'SAME', 'SAME_LOWER', 'VALID', or a (low, high) pair of "
            f"integers for each spatial dimension, got {padding!r}."
        ) from None


def _dimension_numbers(numbers: Any) -> DimensionNumbers:
    if isinstance(numbers, lax.ConvDimensionNumbers):
        return lax.ConvDimensionNumbers(*map(tuple, numbers))
    return tuple(numbers) if isinstance(numbers, list) else numbers


def _check_lengths(
    function: str, lhs_shape: Sequence[int], rhs_shape: Sequence[int], keywords: dict[str, Any]
) -> None:
    if len(lhs_shape) != len(rhs_shape) or len(lhs_shape) < 2:
        raise ValueError(
            f"{function}: lhs and rhs need the same number of axes, two more than there are "
            f"spatial dimensions, got shapes {lhs_shape} and {rhs_shape}."
        )
    rank = len(lhs_shape) - 2
    for name in ("window_strides", "strides", "padding", "lhs_dilation", "rhs_dilation"):
        values = keywords.get(name)
        if isinstance(values, tuple) and len(values) != rank:
            raise ValueError(
                f"{function}: {name} is {values}, but lhs of shape {lhs_shape} needs {rank} "
                "entries, one for each spatial dimension."
            )
