"""Lets a fused function change the Flax NNX objects among its arguments."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class _Argument(NamedTuple):
    """Stands in a result for one of the objects that came in."""

    position: int


class NnxObjects:
    """An NNX object may be changed only in the trace that made it, so the call works on copies."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._nnx = sys.modules.get("flax.nnx")  # without it there are no such objects
        if inspect.ismethod(fn):
            args, fn = (fn.__self__, *args), fn.__func__
        self._call = (fn, args, kwargs)
        leaves = jax.tree.leaves(self._call, self._is_object) if self._nnx else []
        self._objects = [leaf for leaf in leaves if self._is_object(leaf)]

    def call_on_copies(self) -> tuple[Any, Any]:
        """The result, and the variables that the call changed or added."""
        nnx = self._nnx
        if not (nnx and self._objects):
            fn, args, kwargs = self._call
            return fn(*args, **kwargs), None
        copies = nnx.clone(self._objects)
        before = {path: jax.tree.leaves(leaf) for path, leaf in self._state(copies)}
        positions = {id(copy): _Argument(position) for position, copy in enumerate(copies)}
        remaining = iter(copies)
        fn, args, kwargs = self._map(lambda _: next(remaining), self._call)
        result = self._map(lambda leaf: positions.get(id(leaf), leaf), fn(*args, **kwargs))
        changed = [
            (path, leaf)
            for path, leaf in self._state(copies)
            if list(map(id, jax.tree.leaves(leaf))) != list(map(id, before.get(path, ())))
        ]
        return result, nnx.from_flat_state(changed)

    def write_back(self, result: Any, updates: Any) -> Any:
        if not (self._nnx and self._objects):
            return result
        for position, state in updates.items():
            self._nnx.update(self._objects[position], state)
        return jax.tree.map(
            lambda leaf: self._objects[leaf.position] if isinstance(leaf, _Argument) else leaf,
            result,
            is_leaf=lambda leaf: isinstance(leaf, _Argument) or self._is_object(leaf),
        )

    def _is_object(self, leaf: Any) -> bool:
        return self._nnx is not None and isinstance(leaf, (self._nnx.Pytree, self._nnx.Variable))

    def _state(self, objects: list[Any]) -> Any:
        return self._nnx and self._nnx.to_flat_state(self._nnx.state(objects))

    def _map(self, function: Callable[[Any], Any], tree: Any) -> Any:
        return jax.tree.map(
            lambda leaf: function(leaf) if self._is_object(leaf) else leaf,
            tree,
            is_leaf=self._is_object,
        )
