"""Runs a fused function outside `jit` without compiling it at every call.

The function is traced anew each time, so it sees its closure as it is then. An earlier jaxpr that
computes the same thing then stands in for the new one, and JAX finds its executable.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxdnn.fusion import jaxprs
from jaxdnn.fusion.bodies import fused_p
from jaxdnn.fusion.convolutions import run_convolutions


@dataclasses.dataclass(frozen=True)
class _Computation:
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def run_eagerly(*operands: Any, jaxpr: Jaxpr, engine: str | None) -> list[Any]:
    with jax.disable_jit(False):
        return _jitted(_Computation(_key(jaxpr), jaxpr), engine)(*operands)


@functools.lru_cache(maxsize=256)
def _jitted(computation: _Computation, engine: str | None) -> Any:
    def fused(*operands: Any) -> list[Any]:
        # Having found a NaN, JAX calls this again with arrays to learn which operation made it.
        is_debugging = jax.debug_nans.value or jax.debug_infs.value
        if is_debugging and not any(isinstance(each, jax.core.Tracer) for each in operands):
            return run_convolutions(computation.jaxpr, operands, engine)
        return fused_p.bind(*operands, jaxpr=computation.jaxpr, engine=engine)

    return jax.jit(fused)


def _key(value: Any) -> Hashable:
    if isinstance(value, (Jaxpr, ClosedJaxpr)):
        return _jaxpr_key(value)
    if isinstance(value, (tuple, list)):
        return (type(value), *map(_key, value))
    if isinstance(value, (float, complex)):
        return repr(value)  # tells -0.0 from 0.0
    return value


def _array_key(value: Any) -> Hashable:
    # The cache holds the jaxpr, which holds the array, so its id is not used again.
    return id(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes()


def _jaxpr_key(closed: Any) -> Hashable:
    jaxpr, consts = jaxprs.split_consts(closed)
    numbers = {var: number for number, var in enumerate(jaxpr.invars)}

    def atoms(some: Any) -> Hashable:
        return tuple(
            (atom.aval, _array_key(atom.val)) if isinstance(atom, Literal) else numbers[atom]
            for atom in some
        )

    parts: list[Hashable] = [*map(_array_key, consts), *(var.aval for var in jaxpr.invars)]
    for eqn in jaxpr.eqns:
        body = jaxprs.call_body(eqn)  # a custom derivative is new each time, and is not run
        params = sorted(eqn.params.items()) if body is None else body
        parts.append((eqn.primitive, _key(params), atoms(eqn.invars)))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return (*parts, atoms(jaxpr.outvars))
