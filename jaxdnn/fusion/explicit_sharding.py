"""Lowers an explicitly sharded function as an automatically sharded one.

The fuser's graph has no shardings. They are stated again at the function's results and around the
equations that are left to XLA, and XLA's partitioner carries them through the kernels between.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import AbstractMesh, PartitionSpec

from jaxdnn.fusion import jaxprs


def _explicit_mesh(atoms: Sequence[Any]) -> AbstractMesh | None:
    meshes = (atom.aval.sharding.mesh for atom in atoms if isinstance(atom.aval, ShapedArray))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _specs(atoms: Sequence[Any]) -> list[PartitionSpec]:
    return [atom.aval.sharding.spec for atom in atoms]


def without_shardings(
    function: Callable[[Sequence[Any]], list[Any]], jaxpr: Jaxpr, operands: Sequence[Any]
) -> list[Any]:
    """Calls `function`, which computes what the jaxpr does, with automatic mesh axes."""
    avals = jaxprs.array_avals(jaxpr)
    mesh = next((aval.sharding.mesh for aval in avals if any(aval.sharding.spec)), None)
    if mesh is None:
        return function(operands)
    with jax.sharding.use_abstract_mesh(mesh):
        specs = _specs(jaxpr.outvars)
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(
            operands
        )


def bind_as_traced(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies the equation. Inside `without_shardings`, its operands first get their types back."""
    mesh = _explicit_mesh([*eqn.invars, *eqn.outvars])
    if mesh is None or not set(mesh.explicit_axes) & set(
        jax.sharding.get_abstract_mesh().auto_axes
    ):
        return jaxprs.bind(eqn, operands)
    return jax.sharding.explicit_axes(
        lambda *args: jaxprs.bind(eqn, args),
        axes=mesh.explicit_axes,
        in_sharding=tuple(_specs(eqn.invars)),
    )(*operands)
