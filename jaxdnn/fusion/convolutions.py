"""Takes over a jaxpr's convolutions and nothing else, where there are no fused kernels."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxdnn.fusion import jaxprs
from jaxdnn.fusion.bodies import CONVOLUTIONS, fused_p, with_fused_bodies
from jaxdnn.ops.conv_from_lax import from_lax


def reverses_filter(rev: JaxprEqn, conv: JaxprEqn) -> bool:
    """Whether `rev`, whose result is the convolution's rhs, flips just the filter's taps."""
    shape, taps = jaxprs.result_aval(rev).shape, conv.params["dimension_numbers"][1][2:]
    return all(shape[axis] == 1 for axis in set(rev.params["dimensions"]) ^ set(taps))


def convolve(
    eqn: JaxprEqn, lhs: Any, rhs: Any, engine: str | None, rhs_reversed: bool = False
) -> Any:
    result = from_lax(lhs, rhs, eqn.params, rhs_reversed=rhs_reversed).apply(lhs, rhs, engine)
    sharding = jaxprs.result_aval(eqn).sharding
    return jax.sharding.reshard(result, sharding) if any(sharding.spec) else result


def run_convolutions(
    jaxpr: Jaxpr, operands: Sequence[Any], engine: str | None, *, is_final: bool = True
) -> list[Any]:
    """Unless this `is_final`, it may yet be differentiated, and keeps its custom derivatives."""
    reversals: dict[int, tuple[JaxprEqn, Any, Any]] = {}

    def apply(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "conv_general_dilated":
            rev, unreversed, _ = reversals.get(id(args[1]), (None, None, None))
            if rev and reverses_filter(rev, eqn):
                return [convolve(eqn, args[0], unreversed, engine, rhs_reversed=True)]
            return [convolve(eqn, args[0], args[1], engine)]
        if name in CONVOLUTIONS or eqn.primitive is fused_p:
            eqn = eqn.replace(params={**eqn.params, "engine": eqn.params["engine"] or engine})
        body = jaxprs.call_body(eqn) if is_final else jaxprs.plain_call_body(eqn)
        if body is not None:
            return jaxprs.interpret(body, args, apply)
        results = jaxprs.bind(with_fused_bodies(eqn, engine), args)
        if name == "rev":  # holding the result keeps its id from being used again
            reversals[id(results[0])] = (eqn, args[0], results[0])
        return results

    return jaxprs.interpret(jaxpr, operands, apply)
