"""A built graph: its nodes as one JAX function, fused and jitted."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdnn.fusion.api import fuse
from jaxdnn.fusion.explain import explain
from jaxdnn.fusion.report import Explanation
from jaxdnn.graph.nodes import Node
from jaxdnn.graph.nodes.base import Options, Values
from jaxdnn.graph.signature import Signature
from jaxdnn.graph.tensor import TensorAttributes


class Executable:
    """Nothing is traced until it is needed, so this keeps its own copy of the graph."""

    def __init__(
        self, nodes: Sequence[Node], tensors: Sequence[TensorAttributes], options: Options
    ) -> None:
        twins = {tensor: copy.copy(tensor) for tensor in tensors}
        self._nodes = [node.with_tensors(twins) for node in nodes]
        self._options = options
        self.signature = Signature(self._nodes, list(twins.values()))
        self._function = jax.jit(fuse(self._trace, engine=options.engine))

    def _trace(self, *arguments: Any) -> tuple[jax.Array, ...]:
        values = Values()
        for tensor, array in zip(self.signature.inputs, arguments, strict=True):
            dtype = jax.dtypes.canonicalize_dtype(tensor.dtype)
            values[tensor] = jnp.asarray(array, dtype).reshape(tensor.shape)
        for node in self._nodes:
            node.lower(values, self._options)
        return tuple(values[tensor] for tensor in self.signature.outputs)

    def __call__(self, pack: Mapping[Any, Any]) -> dict[int, jax.Array]:
        arguments = self.signature.arguments(pack)
        self.signature.check_types(arguments)
        results = zip(self.signature.outputs, self._function(*arguments), strict=True)
        return {tensor.uid: array for tensor, array in results}

    def explain(self, arch: str | None = None) -> Explanation:
        arguments = (
            jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))
            for tensor in self.signature.inputs
        )
        return explain(self._function, *arguments, arch=arch)

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return self.explain().workspace_bytes
