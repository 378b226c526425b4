"""A built graph: its nodes as one JAX function, fused and jitted."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdnn.engines.choice import UnsupportedError
from jaxdnn.fusion.api import fuse
from jaxdnn.fusion.explain import explain
from jaxdnn.fusion.report import Explanation
from jaxdnn.graph.errors import GraphNotSupportedError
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
        self.input_uids = tuple(tensor.uid for tensor in self.signature.inputs)
        self.output_uids = tuple(tensor.uid for tensor in self.signature.outputs)
        self._function = jax.jit(fuse(self._trace, engine=options.engine))

    def _trace(self, *arguments: Any) -> tuple[jax.Array, ...]:
        # `jit` traces again for any other shape or type, so a run pays nothing for these checks.
        self.signature.check_shapes(arguments)
        self.signature.check_types(arguments)
        values = Values()
        for tensor, array in zip(self.signature.inputs, arguments, strict=True):
            dtype = jax.dtypes.canonicalize_dtype(tensor.dtype)
            values[tensor] = jnp.asarray(array, dtype).reshape(tensor.shape)
        for node in self._nodes:
            node.lower(values, self._options)
        return tuple(values[tensor] for tensor in self.signature.outputs)

    def run(self, keys: tuple[Any, ...], arrays: Sequence[Any]) -> tuple[jax.Array, ...]:
        arguments = self.signature.arguments(keys, arrays)
        try:
            return self._function(*arguments)
        except UnsupportedError as error:
            raise GraphNotSupportedError(str(error)) from error
        except TypeError:
            self.signature.check_shapes(arguments)  # names a thing that `jit` would not trace
            raise

    def explain(self, arch: str | None = None) -> Explanation:
        arguments = (
            jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))
            for tensor in self.signature.inputs
        )
        return explain(self._function, *arguments, arch=arch)

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return self.explain().workspace_bytes
