"""Walks and rebuilds jaxprs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

T = TypeVar("T")


def split_consts(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr, closed or not, as one that takes its constants first; and those constants."""
    consts = list(getattr(jaxpr, "consts", ()))
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    if inner.constvars:
        inner = inner.replace(constvars=[], invars=[*inner.constvars, *inner.invars])
    return inner, consts


def trace(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    return split_consts(jax.make_jaxpr(function)(*avals))


def result_aval(eqn: JaxprEqn) -> Any:
    """Of an equation with one array as its result."""
    return eqn.outvars[0].aval


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies the equation to new operands."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: Any,
    operands: Sequence[T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]] = bind,
    constant: Callable[[Any], T] = lambda value: value,
) -> list[T]:
    """Evaluates a jaxpr, closed or not, on values of any kind."""
    jaxpr, consts = split_consts(jaxpr)
    values = dict(zip(jaxpr.invars, [*map(constant, consts), *operands], strict=True))

    def read(atom: Any) -> T:
        return constant(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def all_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Those of nested jaxprs included."""
    pending = [getattr(jaxpr, "jaxpr", jaxpr)]
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            pending.extend(jaxprs_in_params(eqn.params))


def plain_call_body(eqn: JaxprEqn) -> Any | None:
    """The body of a call that means just what its body means, to every transformation."""
    if eqn.primitive.name == "jit":
        shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
        if not any(isinstance(each, jax.sharding.Sharding) for each in shardings):
            return eqn.params["jaxpr"]
    return eqn.params["call_jaxpr"] if eqn.primitive.name == "closed_call" else None


def call_body(eqn: JaxprEqn) -> Any | None:
    """The body of a call that can be inlined once nothing will differentiate it any more."""
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.params["call_jaxpr"]
    if eqn.primitive.name == "remat2":
        # A recomputation stays apart, or it would be merged with the values that it replaces.
        stays_apart = eqn.params["differentiated"] and eqn.params["prevent_cse"]
        return None if stays_apart else eqn.params["jaxpr"]
    return plain_call_body(eqn)


def has_only_arrays(jaxpr: Jaxpr) -> bool:
    """False for a jaxpr that takes or makes a mutable reference, say."""
    results = (var for eqn in all_equations(jaxpr) for var in eqn.outvars)
    return not jaxpr.is_high and not any(
        isinstance(var.aval, jax.ref.AbstractRef) for var in (*jaxpr.invars, *results)
    )


def awaits_checkify(jaxpr: Jaxpr) -> bool:
    """Whether it has a `checkify.check`, which `checkify` could not find inside our primitive."""
    checks = (eqn for eqn in all_equations(jaxpr) if eqn.primitive.name == "check")
    return any(not eqn.params["debug"] for eqn in checks)


def array_avals(jaxpr: Jaxpr) -> Iterator[ShapedArray]:
    results = (var for eqn in all_equations(jaxpr) for var in eqn.outvars)
    return (var.aval for var in (*jaxpr.invars, *results) if isinstance(var.aval, ShapedArray))


def mesh_context(jaxpr: Jaxpr) -> contextlib.AbstractContextManager[Any]:
    """For working on a `shard_map`'s body from outside it."""
    meshes = (aval.sharding.mesh for aval in array_avals(jaxpr))
    mesh = next((mesh for mesh in meshes if mesh.manual_axes), None)
    return jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()
