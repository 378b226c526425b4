"""cuDNN's front end over jaxdnn: `from jaxdnn.compat import cudnn`.

The attribute classes and enums are jaxdnn's own, under cuDNN's names. JAX's arrays cannot be
written into, so `execute` returns the outputs.
"""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdnn.graph import enums, errors, nodes
from jaxdnn.graph.graph import Graph
from jaxdnn.graph.layout import memory_order
from jaxdnn.graph.tensor import TensorAttributes

Tensor_attributes = tensor = TensorAttributes
Conv_fprop_attributes = nodes.ConvFpropAttributes
Conv_dgrad_attributes = nodes.ConvDgradAttributes
Conv_wgrad_attributes = nodes.ConvWgradAttributes
Batchnorm_attributes = nodes.BatchnormAttributes
Batchnorm_inference_attributes = nodes.BatchnormInferenceAttributes
Batchnorm_backward_attributes = nodes.BatchnormBackwardAttributes
Pointwise_attributes = nodes.PointwiseAttributes

DataType_t = data_type = enums.DataType
PointwiseMode_t = enums.PointwiseMode
ConvolutionMode_t = convolution_mode = enums.ConvolutionMode
HeurMode_t = heur_mode = enums.HeuristicMode
BuildPlanPolicy_t = build_plan_policy = enums.BuildPlanPolicy
cudnnGraphNotSupportedError = errors.GraphNotSupportedError

# The C++ front end keeps its classes in this namespace.
graph = types.SimpleNamespace(
    Graph=Graph,
    TensorAttributes=TensorAttributes,
    **{name: kind for name, kind in globals().items() if name.endswith("_attributes")},
)


@dataclasses.dataclass
class Handle:
    """XLA owns the device and its streams, so a handle only remembers what it was told."""

    stream: Any = None


def create_handle() -> Handle:
    return Handle()


def destroy_handle(handle: Handle) -> None:
    handle.stream = None


def set_stream(handle: Handle, stream: Any) -> None:
    handle.stream = stream


def get_stream(handle: Handle) -> Any:
    return handle.stream


def backend_version() -> int:
    """Programs compare this with the first release that had an op. All of ours are in 9.0."""
    return 90000


def _is_torch(array: Any) -> bool:
    return callable(getattr(array, "stride", None))


def _strides(array: Any) -> Sequence[int] | None:
    """In elements, for the kinds of array that can be views."""
    if isinstance(array, np.ndarray):
        return [stride // array.itemsize for stride in array.strides]
    return array.stride() if _is_torch(array) else None


def _is_view_of(array: Any, strides: Sequence[int], tensor: TensorAttributes) -> bool:
    """The strides of axes of size 1 mean nothing."""
    if list(array.shape) != tensor.dim:
        return False
    orders = memory_order(tuple(array.shape), tuple(strides)), tensor.order
    theirs, ours = ([axis for axis in order if array.shape[axis] != 1] for order in orders)
    return theirs == ours


def _in_memory_order(array: Any, tensor: TensorAttributes) -> Any:
    """cuDNN's users hold a channels-last tensor as a strided view whose shape is `dim`."""
    strides = _strides(array)
    if strides is None:
        return array
    order = tensor.order if _is_view_of(array, strides, tensor) else tuple(range(array.ndim))
    if not _is_torch(array):
        return array.transpose(order)
    # A copy, since JAX may run after PyTorch has written to the original again.
    result = jnp.from_dlpack(array.detach().permute(order).contiguous().clone())
    # Scalars such as epsilon stay on the host, and must not pin the work there.
    return np.asarray(result) if array.device.type == "cpu" else result


class pygraph(Graph):
    """A `Graph` whose methods have cuDNN's argument names and orders."""

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: Any = data_type.NOT_SET,
        intermediate_data_type: Any = data_type.NOT_SET,
        compute_data_type: Any = data_type.NOT_SET,
        handle: Handle | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name, io_data_type, intermediate_data_type, compute_data_type, **options)

    def tensor(  # type: ignore[override]
        self,
        dim: Any,
        stride: Sequence[int] | None = None,
        data_type: Any = data_type.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: TensorAttributes | None = None,
        reordering_type: Any = None,
        name: str = "",
        uid: int = -1,
    ) -> TensorAttributes:
        if reordering_type:
            raise cudnnGraphNotSupportedError(f'Tensor "{name}": reordering is not supported.')
        flags = is_virtual, is_pass_by_value
        result = super().tensor(
            dim, stride, data_type, *flags, name=name, uid=None if uid == -1 else uid
        )
        return result.set_ragged_offset(ragged_offset) if ragged_offset else result

    def tensor_like(
        self, input: Any, name: str = "", is_virtual: bool = False, is_pass_by_value: bool = False
    ) -> TensorAttributes:
        result = super().tensor_like(input, name)
        if (strides := _strides(input)) and min(strides) > 0:
            result.set_stride(strides)
        if is_pass_by_value:
            result.set_is_pass_by_value(True)
        return result.set_is_virtual(True) if is_virtual else result

    def _conv(self, method: Any, first: Any, second: Any, vectors: Any, options: Any) -> Any:
        """cuDNN's vectors may come by position, and an empty one means the default."""
        if vectors and isinstance(vectors[-1], convolution_mode):
            *vectors, options["convolution_mode"] = vectors
        names = ["padding"] if len(vectors) <= 3 else ["pre_padding", "post_padding"]
        names += ["stride", "dilation"]
        options = dict(zip(names[: len(vectors)], vectors, strict=True), **options)
        given = {k: v for k, v in options.items() if not (isinstance(v, list | tuple) and not v)}
        return method(first, second, **given)

    def conv_fprop(self, image: Any, weight: Any, *vectors: Any, **options: Any) -> Any:  # type: ignore[override]
        return self._conv(super().conv_fprop, image, weight, vectors, options)

    def conv_dgrad(self, loss: Any, filter: Any, *vectors: Any, **options: Any) -> Any:  # type: ignore[override]
        return self._conv(super().conv_dgrad, loss, filter, vectors, options)

    def conv_wgrad(self, image: Any, loss: Any, *vectors: Any, **options: Any) -> Any:  # type: ignore[override]
        return self._conv(super().conv_wgrad, loss, image, vectors, options)

    def batchnorm(  # type: ignore[override]
        self,
        input: Any,
        scale: Any,
        bias: Any,
        in_running_mean: Any = None,
        in_running_var: Any = None,
        epsilon: Any = None,
        momentum: Any = None,
        peer_stats: Sequence[Any] = (),
        **options: Any,
    ) -> tuple[Any, ...]:
        options |= {"prev_running_mean": in_running_mean, "prev_running_variance": in_running_var}
        options |= {"epsilon": epsilon, "momentum": momentum, "peer_stats": peer_stats}
        return super().batchnorm(input, scale, bias, **options)

    def batchnorm_inference(  # type: ignore[override]
        self, input: Any, mean: Any, inv_variance: Any, scale: Any, bias: Any, **options: Any
    ) -> TensorAttributes:
        return super().batchnorm_inference(input, mean, inv_variance, scale, bias, **options)

    def batchnorm_backward(  # type: ignore[override]
        self,
        grad: Any,
        input: Any,
        scale: Any,
        mean: Any = None,
        inv_variance: Any = None,
        peer_stats: Sequence[Any] = (),
        **options: Any,
    ) -> tuple[Any, ...]:
        options |= {"mean": mean, "inv_variance": inv_variance, "peer_stats": peer_stats}
        return super().batchnorm_backward(grad, input, scale, **options)

    def deselect_workspace_greater_than(self, size: int) -> "pygraph":
        build = self._build
        self.set_workspace_limit(size)
        return self.create_execution_plans() if build and build.plan else self

    def execute(
        self, variant_pack: Mapping[Any, Any], workspace: Any = None, handle: Handle | None = None
    ) -> dict[int, jax.Array]:
        """Returns each output by uid, in memory order. Buffers given for outputs stay untouched."""
        signature = self._executable().signature
        pack = {}
        for key, array in variant_pack.items():
            tensor = signature.find(key)
            if tensor not in signature.outputs:
                pack[key] = _in_memory_order(array, tensor)
        return super().execute(pack)
