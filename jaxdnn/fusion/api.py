"""`fuse`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax

from jaxdnn.engines.choice import parse_engine
from jaxdnn.fusion import jaxprs
from jaxdnn.fusion.nnx_state import NnxObjects
from jaxdnn.fusion.primitive import apply_fused

Params = ParamSpec("Params")
Result = TypeVar("Result")


@overload
def fuse(
    fn: Callable[Params, Result], *, engine: str | None = None
) -> Callable[Params, Result]: ...


@overload
def fuse(
    *, engine: str | None = None
) -> Callable[[Callable[Params, Result]], Callable[Params, Result]]: ...


def fuse(fn: Any = None, *, engine: str | None = None) -> Any:
    """`fn`, with its convolutions, its pools and the pointwise work around them on our kernels.

    It takes the same arguments and gives the same results, and composes with every transformation.
    Put `jax.jit` around it: on its own, it traces `fn` at each call.

    `engine` is "native", "deterministic" or "xla", and raises `UnsupportedError` if it cannot run
    a convolution. By default jaxdnn's kernels run where they can, and XLA elsewhere.
    """
    parse_engine(engine)
    if fn is None:
        return functools.partial(fuse, engine=engine)
    if not callable(fn):
        raise TypeError(f"fuse takes a function, got {fn!r}.")

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        objects = NnxObjects(fn, args, kwargs)
        result, updates = _call(objects.call_on_copies, engine)
        return objects.write_back(result, updates)

    return fused


def _call(thunk: Callable[[], Result], engine: str | None) -> Result:
    """Arrays that the thunk closes over become operands. Other leaves of its result pass by."""
    leaves: list[Any] = []
    structures = []

    def arrays() -> list[jax.Array]:
        found, structure = jax.tree.flatten(thunk())
        leaves.extend(_Traced if isinstance(leaf, jax.core.Tracer) else leaf for leaf in found)
        structures.append(structure)
        return [leaf for leaf in found if isinstance(leaf, jax.core.Tracer)]

    jaxpr, operands = jaxprs.trace(arrays, ())
    results = iter(apply_fused(jaxpr, operands, engine))
    return jax.tree.unflatten(structures[0], [next(results) if x is _Traced else x for x in leaves])


class _Traced:
    """Stands for a leaf that the jaxpr computes."""
