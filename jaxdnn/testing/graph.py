"""Any graph in float64 NumPy, from each op's definition and with no rounding between nodes."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdnn.graph.errors import GraphNotSupportedError
from jaxdnn.graph.graph import Graph
from jaxdnn.graph.nodes import Node, PointwiseAttributes
from jaxdnn.graph.nodes.batchnorm import DEFAULT_EPSILON
from jaxdnn.graph.nodes.conv import ConvAttributes
from jaxdnn.graph.signature import Signature, split_pack
from jaxdnn.testing.conv import conv_reference

Arrays = dict[str, np.ndarray]  # by port, with axes in the order of `dim`
_POSITIVE_PORTS = ("variance", "inv_variance", "prev_running_variance", "epsilon", "momentum")


def graph_reference(graph: Graph, variant_pack: Mapping[Any, Any]) -> dict[int, np.ndarray]:
    """What `graph.execute(variant_pack)` should give. The graph need not be built."""
    signature = Signature(graph.validate().assign_uids().nodes, graph.tensors)
    given = {tensor: tensor.get("value") for tensor in graph.tensors if tensor.value is not None}
    arguments = signature.arguments(*split_pack(variant_pack))
    signature.check_shapes(arguments)
    given |= zip(signature.inputs, arguments, strict=True)
    values = {
        tensor: np.asarray(array, np.float64)
        .reshape(tensor.shape)
        .transpose(np.argsort(tensor.order))
        for tensor, array in given.items()
    }
    for node in graph.nodes:
        if reason := node.unsupported():
            raise GraphNotSupportedError(f"{node.label}: {reason}.")
        ports = {port.name: node.get(port.name) for port in node.ports if node.get(port.name)}
        inputs = {port: values[ports[port]] for port in ports if port not in node.output_ports}
        with np.errstate(all="ignore"):
            results = _evaluate(node, inputs)
        for port in ports.keys() & set(node.output_ports):
            tensor, result = ports[port], np.asarray(results[port], np.float64)
            # A conversion to integers is no matter of precision.
            if tensor.dtype.kind in "biu":
                result = np.trunc(result) if tensor.dtype.kind != "b" else 1.0 * (result != 0)
            values[tensor] = np.broadcast_to(result, tensor.dim)
    return {t.uid: values[t].transpose(t.order).copy() for t in signature.outputs}


def random_variant_pack(graph: Graph, seed: int = 0) -> dict[int, np.ndarray]:
    """An array for each input, by uid: uniform in [-1, 1], or in [0.1, 1] for a variance."""
    generator = np.random.default_rng(seed)
    nodes = graph.validate().assign_uids().nodes
    positive = {n.get(p.name) for n in nodes for p in n.ports if p.name in _POSITIVE_PORTS}
    pack = {}
    for tensor in graph.inputs:
        if tensor.dtype.kind in "biu":
            array = generator.integers(-4 if tensor.dtype.kind == "i" else 0, 5, tensor.shape)
            array = array % 2 if tensor.dtype.kind == "b" else array
            pack[tensor.uid] = array.astype(tensor.dtype)
        else:
            low = 0.1 if tensor in positive else -1
            pack[tensor.uid] = generator.uniform(low, 1, tensor.shape).astype(tensor.dtype)
    return pack


def _evaluate(node: Node, inputs: Arrays) -> Arrays:
    if isinstance(node, ConvAttributes):
        axes = tuple(range(len(node.outputs[0].dim)))
        conv = dataclasses.replace(node.conv, x_axes=axes, w_axes=axes, y_axes=axes)
        first, second = (inputs[port] for port in node.operands)
        return {node.output_ports[0]: conv_reference(conv, node.role, first, second)}
    if isinstance(node, PointwiseAttributes):
        return {"out_0": _pointwise(node, *inputs.values())}
    return _batchnorm(inputs)


def _batchnorm(inputs: Arrays) -> Arrays:
    """All four kinds: the ports that a node has tell which it is."""
    x, dy = inputs["x"], inputs.get("dy")
    axes, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
    per_channel = (1, -1) + (1,) * (x.ndim - 2)
    given: dict[str, Any] = {port: array.reshape(per_channel) for port, array in inputs.items()}
    mean = given.get("mean", x.mean(axes, keepdims=True))
    variance = given.get("variance", x.var(axes, keepdims=True))
    epsilon = given.get("epsilon", DEFAULT_EPSILON)
    inv_variance = given.get("inv_variance", 1 / np.sqrt(variance + epsilon))
    normalised = (x - mean) * inv_variance
    if dy is not None:
        dbias, dscale = dy.sum(axes, keepdims=True), (dy * normalised).sum(axes, keepdims=True)
        dx = given["scale"] * inv_variance * (dy - dbias / count - normalised * dscale / count)
        return {"dx": dx, "dscale": dscale, "dbias": dbias}
    y = given["scale"] * normalised + given["bias"]
    results = {"y": y, "mean": mean, "inv_variance": inv_variance}
    for name, batch in (("mean", mean), ("variance", variance * count / max(count - 1, 1))):
        if "momentum" in given and (previous := given.get(f"prev_running_{name}")) is not None:
            results[f"next_running_{name}"] = previous + given["momentum"] * (batch - previous)
    return results


_erf = np.vectorize(math.erf, otypes=[np.float64])
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ADD_SQUARE": lambda a, b: a + b**2,
    "BINARY_SELECT": lambda a, b, mask: np.where(mask, a, b),
    "CMP_EQ": np.equal,
    "CMP_GE": np.greater_equal,
    "CMP_GT": np.greater,
    "CMP_LE": np.less_equal,
    "CMP_LT": np.less,
    "CMP_NEQ": np.not_equal,
    "DIV": np.divide,
    "ERF": _erf,
    "IDENTITY": np.asarray,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "MOD": np.fmod,
    "MUL": np.multiply,
    "NEG": np.negative,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SUB": np.subtract,
}


def _pointwise(node: PointwiseAttributes, *operands: np.ndarray) -> np.ndarray:
    mode = node.get_mode().name
    if mode == "GEN_INDEX":
        return np.indices(operands[0].shape, sparse=True)[node.get_axis()]
    if mode.endswith(("_FWD", "_BWD")):
        value, slope = _activation(node, mode[:-4], operands[-1])
        return value if mode.endswith("_FWD") else operands[0] * slope
    return (_FUNCTIONS.get(mode) or getattr(np, mode.lower()))(*operands)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _activation(node: PointwiseAttributes, name: str, x: np.ndarray) -> tuple[Any, Any]:
    """f(x) and f'(x)."""

    def number(key: str, default: float) -> float:
        return float(np.float32(node.number(key, default)))

    if name == "RELU":
        low, high = number("relu_lower_clip", 0), number("relu_upper_clip", math.inf)
        slope = number("relu_lower_clip_slope", 0)
        below = low + slope * (x - low) if slope else low
        return np.where(x <= low, below, np.minimum(x, high)), np.where(
            x <= low, slope, ~(x > high)
        )
    if name == "ELU":
        alpha = number("elu_alpha", 1)
        return np.where(x > 0, x, alpha * np.expm1(x)), np.where(x > 0, 1, alpha * np.exp(x))
    if name == "SOFTPLUS":
        beta = number("softplus_beta", 1)
        return np.logaddexp(0, beta * x) / beta, _sigmoid(beta * x)
    if name == "SWISH":
        beta = number("swish_beta", 1)
        s = _sigmoid(beta * x)
        return x * s, s * (1 + beta * x * (1 - s))
    if name == "GELU":
        p = (1 + _erf(x / math.sqrt(2))) / 2
        return x * p, p + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    if name == "GELU_APPROX_TANH":
        c = math.sqrt(2 / math.pi)
        t = np.tanh(c * (x + 0.044715 * x**3))
        return x * (1 + t) / 2, (1 + t) / 2 + x * c * (1 - t**2) * (1 + 0.134145 * x**2) / 2
    if name == "SIGMOID":
        return _sigmoid(x), _sigmoid(x) * _sigmoid(-x)
    return np.tanh(x), 1 - np.tanh(x) ** 2
