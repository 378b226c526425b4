"""The primitive that holds a jaxpr, and how it reaches into loops and branches.

Its parameters are `jaxpr`, which has no constants, and `engine`. Its rules are in `primitive`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn

from jaxdnn.fusion import jaxprs
from jaxdnn.fusion.anchors import REDUCTIONS
from jaxdnn.ops.conv import PRIMITIVES

fused_p = Primitive("jaxdnn_fused")
fused_p.multiple_results = True

CONVOLUTIONS = frozenset({"conv_general_dilated", *(each.name for each in PRIMITIVES.values())})
POOLS = frozenset({"select_and_scatter_add", *REDUCTIONS})
_WORTH_FUSING = CONVOLUTIONS | POOLS | {fused_p.name}

_BODY_PARAMS = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "jit": ("jaxpr",),
    "shard_map": ("jaxpr",),
}


def call_fused(
    function: Callable[..., Sequence[Any]], operands: Sequence[Any], engine: str | None
) -> list[Any]:
    jaxpr, consts = jaxprs.trace(function, list(map(jax.typeof, operands)))
    return fused_p.bind(*consts, *operands, jaxpr=jaxpr, engine=engine)


def with_fused_bodies(eqn: JaxprEqn, engine: str | None) -> JaxprEqn:
    """Each body of a loop or a branch is then planned on its own, when it is lowered."""
    names = _BODY_PARAMS.get(eqn.primitive.name)
    if not names:
        return eqn
    fused = jax.tree.map(lambda body: _fused(body, engine), {n: eqn.params[n] for n in names})
    return eqn.replace(params={**eqn.params, **fused})


def _fused(body: Any, engine: str | None) -> Any:
    jaxpr, consts = jaxprs.split_consts(body)
    if not any(eqn.primitive.name in _WORTH_FUSING for eqn in jaxprs.all_equations(jaxpr)):
        return body
    outer = getattr(body, "jaxpr", body)
    if jaxprs.has_only_arrays(jaxpr):
        results = [Var(atom.aval) for atom in jaxpr.outvars]
        params = {"jaxpr": jaxpr, "engine": engine}
        with jaxprs.mesh_context(jaxpr):  # an equation notes the mesh that it is made under
            call = new_jaxpr_eqn(list(jaxpr.invars), results, fused_p, params, jaxpr.effects)
        outer = outer.replace(eqns=[call], outvars=results)
    else:
        outer = outer.replace(eqns=[with_fused_bodies(eqn, engine) for eqn in outer.eqns])
    return ClosedJaxpr(outer, consts) if isinstance(body, ClosedJaxpr) else outer
