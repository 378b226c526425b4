"""A graph's inputs and outputs, and the checks of a variant pack against them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdnn.graph.errors import ErrorCode, GraphError
from jaxdnn.graph.layout import without_ones
from jaxdnn.graph.nodes import Node
from jaxdnn.graph.tensor import TensorAttributes


def _pack_error(message: str) -> GraphError:
    return GraphError(message, ErrorCode.INVALID_VARIANT_PACK)


def inputs_of(nodes: Sequence[Node], tensors: Sequence[TensorAttributes]) -> list[TensorAttributes]:
    written = {tensor for node in nodes for tensor in node.outputs}
    return [t for t in tensors if t not in written and not t.get_has_compile_time_constant()]


def outputs_of(nodes: Sequence[Node]) -> list[TensorAttributes]:
    return [tensor for node in nodes for tensor in node.outputs if not tensor.is_virtual]


class Signature:
    """Of a validated graph whose tensors have uids."""

    def __init__(self, nodes: Sequence[Node], tensors: Sequence[TensorAttributes]) -> None:
        self._readers = {tensor: node for node in reversed(nodes) for tensor in node.inputs}
        self.inputs, self.outputs = inputs_of(nodes, tensors), outputs_of(nodes)
        self._shapes = {tensor: tensor.shape for tensor in self.inputs}
        self._by_key: dict[int | str, list[TensorAttributes]] = {}
        for tensor in tensors:
            for key in (tensor.uid, tensor.name):
                self._by_key.setdefault(key, []).append(tensor)

    def find(self, key: Any) -> TensorAttributes:
        """The tensor that a key of a variant pack stands for."""
        if isinstance(key, TensorAttributes):
            if not key.has_uid():
                raise GraphError(
                    f"The tensor {key.label} has no uid: no node of the graph uses it."
                )
            found = [t for t in self._by_key.get(key.uid, []) if t.name == key.name]
        elif isinstance(key, int | np.integer | str):
            found = self._by_key.get(key, [])  # type: ignore[arg-type]
        else:
            raise _pack_error(f"A variant pack's keys are tensors, uids or names, got {key!r}.")
        if len(found) > 1:
            found = [tensor for tensor in found if tensor in self._shapes] or found
        if len(found) > 1:
            uids = [tensor.uid for tensor in found]
            raise _pack_error(f'Several tensors are named "{key}": use their uids, {uids}.')
        if not found:
            label = key.label if isinstance(key, TensorAttributes) else repr(key)
            inputs = ", ".join(tensor.label for tensor in self.inputs)
            raise _pack_error(f"The graph has no tensor {label}. Its inputs are {inputs}.")
        return found[0]

    def arguments(self, pack: Mapping[Any, Any]) -> list[Any]:
        """An array for each input. Entries for outputs, which hipDNN's packs have, are ignored."""
        if not isinstance(pack, Mapping):
            raise _pack_error(f"A variant pack maps tensors to arrays, got {type(pack).__name__}.")
        given = {}
        for key, array in pack.items():
            tensor = self.find(key)
            if tensor.is_virtual:
                raise _pack_error(f"Tensor {tensor.label} is virtual, so it takes no array.")
            if tensor.get_has_compile_time_constant():
                raise _pack_error(
                    f"Tensor {tensor.label} holds the constant {tensor.value}, so it takes no "
                    "array. set_is_pass_by_value(True) lets execute() replace the value."
                )
            if tensor in given:
                raise _pack_error(f"The variant pack has two entries for tensor {tensor.label}.")
            given[tensor] = array
        return [self._checked(tensor, given.get(tensor, tensor.value)) for tensor in self.inputs]

    def _checked(self, tensor: TensorAttributes, array: Any) -> Any:
        if array is None:
            raise self._error(tensor, "has no array in the variant pack.")
        shape = self._shapes[tensor]
        if not isinstance(array, jax.Array | np.ndarray | np.generic | int | float):
            raise self._error(tensor, f"takes a JAX or NumPy array, got {type(array).__name__}.")
        given = np.shape(array)
        if given != shape and without_ones(given) != without_ones(shape):
            raise self._error(
                tensor,
                f"takes an array of shape {shape}, got {given}. The array comes in memory order: "
                f"dim {tensor.dim}, sorted by stride {tensor.stride}.",
            )
        return array

    def check_types(self, arguments: Sequence[Any]) -> None:
        """Scalars are converted. Other arrays are not, since that would hide a costly slip."""
        for tensor, array in zip(self.inputs, arguments, strict=True):
            dtype = getattr(array, "dtype", None)
            if dtype is None or dtype == tensor.dtype or tensor.get_is_pass_by_value():
                continue
            if jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != tensor.dtype:
                raise self._error(tensor, f"takes {tensor.dtype.name}, got an array of {dtype}.")

    def _error(self, tensor: TensorAttributes, problem: str) -> GraphError:
        return _pack_error(
            f"Tensor {tensor.label}, read by {self._readers[tensor].label}, {problem}"
        )
