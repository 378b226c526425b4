"""The batchnorm nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxdnn import BatchnormAttributes, BatchnormBackwardAttributes, ErrorCode, Graph
from jaxdnn import TensorAttributes as Tensor
from jaxdnn.testing import random_variant_pack, relative_error
from tests.conformance.graphs import (
    BFLOAT16,
    FLOAT,
    HALF,
    assert_close,
    assert_match_reference,
    channel_tensors,
    refused,
)


def with_outputs(g, *tensors):
    for tensor in tensors:
        tensor.set_output(True)
    return g


def training(dim, layout=None, data_type=FLOAT, epsilon=1e-3, momentum=0.25):
    g = Graph(io_data_type=data_type)
    x = g.tensor(dim, name="x", layout=layout)
    scale, bias, *running = channel_tensors(g, x, "scale", "bias", "mean", "variance")
    attributes = BatchnormAttributes().set_name("norm").set_epsilon(Tensor(epsilon))
    attributes.set_previous_running_stats(*running, Tensor(momentum))
    return with_outputs(g, *g.batchnorm(x, scale, bias, attributes))


def inference(dim, layout, data_type):
    g = Graph(io_data_type=data_type)
    x = g.tensor(dim, layout=layout)
    parameters = channel_tensors(g, x, "mean", "variance", "scale", "bias")
    return with_outputs(
        g,
        g.batchnorm_inference(x, *parameters),
        g.batchnorm_inference_variance_ext(x, *parameters, Tensor(np.float64(0.01))),
    )


def backward(dim, layout=None, data_type=FLOAT, saved=False):
    g = Graph(io_data_type=data_type)
    dy, x = (g.tensor(dim, name=name, layout=layout) for name in ("dy", "x"))
    attributes = BatchnormBackwardAttributes()
    if saved:
        attributes.set_saved_mean_and_inv_variance(*channel_tensors(g, x, "mean", "inv_variance"))
    return with_outputs(
        g, *g.batchnorm_backward(dy, x, *channel_tensors(g, x, "scale"), attributes)
    )


@pytest.mark.parametrize(
    "case",
    [([4, 3, 5], "NLC", FLOAT), ([3, 8, 1, 6], "NCHW", HALF), ([2, 5, 2, 3, 4], "NDHWC", BFLOAT16)],
)
def test_all_four_kinds(case):
    saved = backward(*case, saved=True)
    assert_match_reference(training(*case), inference(*case), backward(*case), saved)


def test_statistics_worked_by_hand():
    """1 and 5 have mean 3, variance 4 and unbiased variance 8. Momentum weighs the batch."""
    outputs = training([2, 1], epsilon=0.0)(np.float32([1, 5]), 2.0, 10.0, 7.0, 100.0)
    y, mean, inv_variance, running_mean, running_variance = (np.ravel(a) for a in outputs)
    np.testing.assert_allclose(y, [8, 12], rtol=1e-6)
    np.testing.assert_allclose(
        [*mean, *inv_variance, *running_mean, *running_variance], [3, 0.5, 6, 77], rtol=1e-6
    )


def test_backward_is_the_gradient_of_training():
    forward, adjoint = training([3, 4, 5], epsilon=1e-5), backward([3, 4, 5])
    x, scale, bias, *running = random_variant_pack(forward).values()
    dy = jnp.cos(3 * x)
    expected = jax.vjp(lambda *a: forward(*a, *running)[0], x, scale, bias)[1](dy)
    for got, wanted in zip(adjoint(dy, x, scale), expected, strict=True):
        assert relative_error(got.reshape(wanted.shape), wanted) < 3e-6


@pytest.mark.skipif(len(jax.devices("cpu")) < 2, reason="needs two CPU devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_statistics_cover_a_sharded_batch(axis_type):
    g = training([4, 3, 5], "NLC").build()
    pack, x = random_variant_pack(g), g.inputs[0].uid
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        outputs = g.execute(pack | {x: jax.device_put(pack[x], jax.P("batch"))})
    assert_close(g, pack, outputs)


def test_inference_then_relu_backward_then_backward():
    g = Graph(io_data_type=HALF, intermediate_data_type=FLOAT)
    x, dy = g.tensor([2, 8, 3, 3], layout="NHWC"), g.tensor([2, 8, 3, 3], layout="NHWC")
    mean, inv_variance, scale, bias = channel_tensors(g, x, "mean", "inv", "scale", "bias")
    y = g.batchnorm_inference(x, mean, inv_variance, scale, bias)
    masked = g.relu_backward(dy, y, lower_clip=0.1, upper_clip=0.5)
    results = g.batchnorm_backward(masked, x, scale, mean=mean, inv_variance=inv_variance)
    assert_match_reference(with_outputs(g, *results))


def test_statistics_are_channels_last_and_running_ones_are_optional():
    g = Graph(io_data_type=BFLOAT16)
    x = g.tensor([2, 3, 4, 5])
    y, mean, inv_variance, *running = g.batchnorm(x, *channel_tensors(g, x, "scale", "bias"))
    g.validate()
    assert running == [None, None]
    assert (y.stride, y.data_type) == (x.stride, BFLOAT16)
    assert (mean.dim, mean.stride, mean.data_type) == ([1, 3, 1, 1], [3, 1, 3, 3], FLOAT)
    assert inv_variance.name == "Batchnorm_0::INV_VARIANCE"


@pytest.mark.parametrize(
    ("change", "word", "code"),
    [
        (lambda n: n.get_x().set_dim([1, 3, 1]), "one value", ErrorCode.INVALID_VALUE),
        (lambda n: n.get_bias().set_dim([1, 4, 1]), '"bias"', ErrorCode.INVALID_VALUE),
        (lambda n: n.set_epsilon(-1.0), "negative", ErrorCode.INVALID_VALUE),
        (lambda n: n.set_epsilon(n.get_bias()), "scalar", ErrorCode.INVALID_VALUE),
        (lambda n: n.set_epsilon(None), "epsilon", ErrorCode.ATTRIBUTE_NOT_SET),
        (lambda n: n.set_momentum(None), "momentum", ErrorCode.ATTRIBUTE_NOT_SET),
        (lambda n: n.set_peer_stats([n.get_bias()]), "peer_stats", ErrorCode.GRAPH_NOT_SUPPORTED),
    ],
)
def test_bad_training_nodes(change, word, code):
    g = training([2, 3, 4])
    change(g.nodes[0])
    with refused('batchnorm "norm"', word, code=code):
        g.build()


def test_saved_statistics_come_as_a_pair():
    g = backward([2, 3, 4], saved=True)
    g.nodes[0].set_mean(None)
    with refused("lacks mean", code=ErrorCode.ATTRIBUTE_NOT_SET):
        g.validate()
