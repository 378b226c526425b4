"""The methods that add tensors and nodes to a graph."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from jaxdnn.graph import nodes
from jaxdnn.graph.enums import DataType, PointwiseMode
from jaxdnn.graph.errors import GraphError
from jaxdnn.graph.layout import TensorLayout, generate_strides
from jaxdnn.graph.nodes.batchnorm import DEFAULT_EPSILON
from jaxdnn.graph.nodes.conv import VECTORS
from jaxdnn.graph.settings import Settings
from jaxdnn.graph.tensor import TensorAttributes as Tensor

Operand = Tensor | float
Method = Callable[..., Tensor]

# cuDNN has five ways to name a pointwise method's operands.


def _unary(mode: PointwiseMode) -> Method:
    def method(self: "Operations", input: Operand, **options: Any) -> Tensor:
        return self.pointwise(input, mode=mode, **options)

    return method


def _binary(mode: PointwiseMode) -> Method:
    def method(self: "Operations", a: Operand, b: Operand, **options: Any) -> Tensor:
        return self.pointwise(a, b, mode=mode, **options)

    return method


def _numbered(mode: PointwiseMode) -> Method:
    def method(self: "Operations", input0: Operand, input1: Operand, **options: Any) -> Tensor:
        return self.pointwise(input0, input1, mode=mode, **options)

    return method


def _comparison(mode: PointwiseMode) -> Method:
    def method(self: "Operations", input: Operand, comparison: Operand, **options: Any) -> Tensor:
        return self.pointwise(input, comparison, mode=mode, **options)

    return method


def _backward(mode: PointwiseMode) -> Method:
    def method(self: "Operations", loss: Operand, input: Operand, **options: Any) -> Tensor:
        return self.pointwise(loss, input, mode=mode, **options)

    return method


def _relu_options(slope: float | None, low: float | None, high: float | None) -> dict[str, Any]:
    options = {"relu_lower_clip_slope": slope, "relu_lower_clip": low, "relu_upper_clip": high}
    return {key: value for key, value in options.items() if value is not None}


class Operations(Settings):
    """An op takes an attributes object, or that object's settings as keywords, or both."""

    def __init__(self, **defaults: Any) -> None:
        super().__init__(**defaults)
        self._nodes: list[nodes.Node] = []
        self._declared: list[Tensor] = []

    def tensor(
        self,
        dim: Sequence[int] | Tensor | None = None,
        stride: Sequence[int] | None = None,
        data_type: Any = DataType.NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        *,
        name: str = "",
        uid: int | None = None,
        layout: TensorLayout | str | None = None,
        value: Any = None,
    ) -> Tensor:
        """Declares an input: from keywords, or as a copy of a `TensorAttributes`."""
        tensor = Tensor(dim if isinstance(dim, Tensor) else value)
        if name:
            tensor.set_name(name)
        if uid is not None:
            tensor.set_uid(uid)
        if dim is not None and not isinstance(dim, Tensor):
            tensor.set_dim(dim).set_stride(())
        if layout is not None:
            if stride is not None:
                raise GraphError(f"Give tensor {tensor.label} a stride or a layout, not both.")
            stride = generate_strides(tensor.dim, layout)
        if stride is not None:
            tensor.set_stride(stride)
        if data_type is not None and data_type is not DataType.NOT_SET:
            tensor.set_data_type(data_type)
        if is_virtual:
            tensor.set_is_virtual(True)
        if is_pass_by_value:
            tensor.set_is_pass_by_value(True)
        tensor.start_inferring(self)
        if not tensor.stride:
            tensor.fill("stride", tuple(generate_strides(tensor.dim)))
        self._declared.append(tensor)
        return tensor

    def tensor_like(self, input: Any, name: str = "") -> Tensor:
        """A tensor like another but for its uid and name, or one that takes a given array."""
        if isinstance(input, Tensor):
            return self.tensor(input).clear_uid().set_name(name)
        return self.tensor(input.shape or [1], data_type=input.dtype, name=name)

    def _add(
        self, kind: type[nodes.Node], attributes: Any, options: dict[str, Any], **operands: Any
    ) -> tuple[Any, ...]:
        """Returns what is at each of the new node's output ports."""
        if not isinstance(attributes, kind | None):
            got = type(attributes).__name__
            raise TypeError(f"{kind.op} takes a {kind.__name__} or keywords, got {got}.")
        node = kind() if attributes is None else copy.copy(attributes)
        node.update(options).update(operands)
        if not node.name:
            node.set_name(f"{kind.stem}_{len(self._nodes)}")
        outputs = dict.fromkeys(node.output_ports)
        for port in node.wanted_outputs():
            outputs[port] = Tensor().set_name(f"{node.name}::{port.upper()}").set_is_virtual(True)
        self._nodes.append(node._set(**outputs))
        self._set()
        return tuple(outputs.values())

    def _add_conv(
        self, kind: type[nodes.Node], attributes: Any, options: dict[str, Any], **operands: Any
    ) -> Tensor:
        options = {key: value for key, value in options.items() if value is not None}
        if "padding" in options and options.keys() & {"pre_padding", "post_padding"}:
            raise GraphError(f"{kind.op} takes padding or pre_padding and post_padding, not both.")
        defaults = VECTORS if attributes is None else {}
        unset = {key: value for key, value in defaults.items() if key not in options}
        return self._add(kind, attributes, unset | options, **operands)[0]

    def conv_fprop(self, x: Tensor, w: Tensor, attributes: Any = None, **options: Any) -> Tensor:
        return self._add_conv(nodes.ConvFpropAttributes, attributes, options, x=x, w=w)

    def conv_dgrad(self, dy: Tensor, w: Tensor, attributes: Any = None, **options: Any) -> Tensor:
        return self._add_conv(nodes.ConvDgradAttributes, attributes, options, dy=dy, w=w)

    def conv_wgrad(self, dy: Tensor, x: Tensor, attributes: Any = None, **options: Any) -> Tensor:
        return self._add_conv(nodes.ConvWgradAttributes, attributes, options, dy=dy, x=x)

    def batchnorm(
        self, x: Tensor, scale: Tensor, bias: Tensor, attributes: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Returns y, mean, inv_variance, next_running_mean and next_running_variance.

        The last two are None without prev_running_mean, prev_running_variance and momentum.
        """
        if attributes is None:
            options.setdefault("epsilon", DEFAULT_EPSILON)
        kind = nodes.BatchnormAttributes
        return self._add(kind, attributes, options, x=x, scale=scale, bias=bias)

    def batchnorm_inference(
        self,
        x: Tensor,
        mean: Tensor,
        inv_variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        attributes: Any = None,
        **options: Any,
    ) -> Tensor:
        options |= {"mean": mean, "inv_variance": inv_variance}
        kind = nodes.BatchnormInferenceAttributes
        return self._add(kind, attributes, options, x=x, scale=scale, bias=bias)[0]

    def batchnorm_inference_variance_ext(
        self,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        scale: Tensor,
        bias: Tensor,
        epsilon: Operand = DEFAULT_EPSILON,
        attributes: Any = None,
        **options: Any,
    ) -> Tensor:
        options |= {"mean": mean, "variance": variance, "epsilon": epsilon}
        kind = nodes.BatchnormInferenceAttributesVarianceExt
        return self._add(kind, attributes, options, x=x, scale=scale, bias=bias)[0]

    def batchnorm_backward(
        self, dy: Tensor, x: Tensor, scale: Tensor, attributes: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Returns dx, dscale and dbias. Without mean and inv_variance, it computes them again."""
        kind = nodes.BatchnormBackwardAttributes
        return self._add(kind, attributes, options, dy=dy, x=x, scale=scale)

    def pointwise(self, *operands: Any, attributes: Any = None, **options: Any) -> Tensor:
        """Takes up to three operands, and then a `PointwiseAttributes` or `mode=`."""
        if operands and isinstance(operands[-1], nodes.Node):
            operands, attributes = operands[:-1], operands[-1]
        if len(operands) > 3:
            raise GraphError(f"pointwise takes at most 3 operands, got {len(operands)}.")
        ports = {f"in_{index}": operand for index, operand in enumerate(operands)}
        return self._add(nodes.PointwiseAttributes, attributes, options, **ports)[0]

    def bias(self, input: Operand, bias: Operand, **options: Any) -> Tensor:
        return self.add(input, bias, **options)

    def scale(self, input: Operand, scale: Operand, **options: Any) -> Tensor:
        return self.mul(input, scale, **options)

    def binary_select(
        self, input0: Operand, input1: Operand, mask: Operand, **options: Any
    ) -> Tensor:
        return self.pointwise(input0, input1, mask, mode=PointwiseMode.BINARY_SELECT, **options)

    def gen_index(self, input: Tensor, axis: int, **options: Any) -> Tensor:
        return self.pointwise(input, mode=PointwiseMode.GEN_INDEX, axis=axis, **options)

    def relu(
        self,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Any,
    ) -> Tensor:
        options |= _relu_options(negative_slope, lower_clip, upper_clip)
        return self.pointwise(input, mode=PointwiseMode.RELU_FWD, **options)

    def relu_backward(
        self,
        loss: Operand,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Any,
    ) -> Tensor:
        options |= _relu_options(negative_slope, lower_clip, upper_clip)
        return self.pointwise(loss, input, mode=PointwiseMode.RELU_BWD, **options)

    def leaky_relu(self, input: Operand, negative_slope: float, **options: Any) -> Tensor:
        return self.relu(input, negative_slope, **options)

    def leaky_relu_backward(
        self, loss: Operand, input: Operand, negative_slope: float, **options: Any
    ) -> Tensor:
        return self.relu_backward(loss, input, negative_slope, **options)

    def swish(self, input: Operand, swish_beta: float | None = None, **options: Any) -> Tensor:
        return self.pointwise(input, mode=PointwiseMode.SWISH_FWD, swish_beta=swish_beta, **options)

    def swish_backward(
        self, loss: Operand, input: Operand, swish_beta: float | None = None, **options: Any
    ) -> Tensor:
        mode = PointwiseMode.SWISH_BWD
        return self.pointwise(loss, input, mode=mode, swish_beta=swish_beta, **options)

    abs = _unary(PointwiseMode.ABS)
    ceil = _unary(PointwiseMode.CEIL)
    cos = _unary(PointwiseMode.COS)
    erf = _unary(PointwiseMode.ERF)
    exp = _unary(PointwiseMode.EXP)
    floor = _unary(PointwiseMode.FLOOR)
    identity = _unary(PointwiseMode.IDENTITY)
    log = _unary(PointwiseMode.LOG)
    logical_not = _unary(PointwiseMode.LOGICAL_NOT)
    neg = _unary(PointwiseMode.NEG)
    reciprocal = _unary(PointwiseMode.RECIPROCAL)
    rsqrt = _unary(PointwiseMode.RSQRT)
    sin = _unary(PointwiseMode.SIN)
    sqrt = _unary(PointwiseMode.SQRT)
    tan = _unary(PointwiseMode.TAN)

    elu = _unary(PointwiseMode.ELU_FWD)
    elu_backward = _backward(PointwiseMode.ELU_BWD)
    gelu = _unary(PointwiseMode.GELU_FWD)
    gelu_backward = _backward(PointwiseMode.GELU_BWD)
    gelu_approx_tanh = _unary(PointwiseMode.GELU_APPROX_TANH_FWD)
    gelu_approx_tanh_backward = _backward(PointwiseMode.GELU_APPROX_TANH_BWD)
    sigmoid = _unary(PointwiseMode.SIGMOID_FWD)
    sigmoid_backward = _backward(PointwiseMode.SIGMOID_BWD)
    softplus = _unary(PointwiseMode.SOFTPLUS_FWD)
    softplus_backward = _backward(PointwiseMode.SOFTPLUS_BWD)
    tanh = _unary(PointwiseMode.TANH_FWD)
    tanh_backward = _backward(PointwiseMode.TANH_BWD)

    add = _binary(PointwiseMode.ADD)
    add_square = _binary(PointwiseMode.ADD_SQUARE)
    div = _binary(PointwiseMode.DIV)
    logical_and = _binary(PointwiseMode.LOGICAL_AND)
    logical_or = _binary(PointwiseMode.LOGICAL_OR)
    mul = _binary(PointwiseMode.MUL)
    sub = _binary(PointwiseMode.SUB)

    max = _numbered(PointwiseMode.MAX)
    min = _numbered(PointwiseMode.MIN)
    mod = _numbered(PointwiseMode.MOD)
    pow = _numbered(PointwiseMode.POW)

    cmp_eq = _comparison(PointwiseMode.CMP_EQ)
    cmp_ge = _comparison(PointwiseMode.CMP_GE)
    cmp_gt = _comparison(PointwiseMode.CMP_GT)
    cmp_le = _comparison(PointwiseMode.CMP_LE)
    cmp_lt = _comparison(PointwiseMode.CMP_LT)
    cmp_neq = _comparison(PointwiseMode.CMP_NEQ)
