"""The convolution nodes: values, inference and refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdnn import ConvFpropAttributes, ConvolutionMode, DataType, ErrorCode, Graph
from jaxdnn.testing import relative_error
from tests.conformance.graphs import BFLOAT16, FLOAT, assert_match_reference, conv_graph, refused


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(ConvolutionMode.CROSS_CORRELATION, [10, 32]), (ConvolutionMode.CONVOLUTION, [1, 23])],
)
def test_a_small_case_worked_by_hand(mode, expected):
    options = {"pre_padding": [1], "post_padding": [0], "stride": [2], "convolution_mode": mode}
    g = conv_graph("fprop", [1, 1, 3], [1, 1, 2], **options)
    assert g(x=np.float32([1, 2, 3]), w=np.float32([1, 10])).ravel().tolist() == expected


@pytest.mark.parametrize("role", ["fprop", "dgrad", "wgrad"])
def test_geometries(role):
    uneven = {"pre_padding": [0, 2], "post_padding": [1, 0], "stride": [2, 1], "dilation": [1, 2]}
    assert_match_reference(
        conv_graph(role, [2, 3, 11], [4, 3, 3], "NLC", stride=3, padding=2),
        conv_graph(role, [2, 6, 7, 8], [4, 3, 2, 3], "NHWC", **uneven),
        conv_graph(role, [2, 4, 5, 6], [4, 1, 3, 2], "NCHW", convolution_mode="convolution"),
    )


def test_each_tensor_has_its_own_layout_and_type():
    g = Graph(io_data_type=BFLOAT16)
    x = g.tensor([2, 3, 5, 6], layout="NHWC")
    w = g.tensor([4, 3, 2, 2], stride=[1, 4, 24, 12], data_type=FLOAT)
    y = g.conv_fprop(x, w).set_output(True).set_stride([1, 40, 10, 2]).set_data_type(DataType.HALF)
    assert_match_reference(g)
    assert (w.shape, y.shape) == ((2, 2, 3, 4), (4, 4, 5, 2))


def test_dgrad_and_wgrad_are_the_gradients_of_fprop():
    layer = ([2, 4, 6, 5], [6, 2, 3, 2], "NHWC")
    fprop, dgrad, wgrad = (
        conv_graph(role, *layer, stride=[2, 1], convolution_mode="convolution").build()
        for role in ("fprop", "dgrad", "wgrad")
    )
    generator = np.random.default_rng(0)
    x, w, dy = (generator.normal(size=t.shape).astype("f4") for t in fprop.inputs + fprop.outputs)
    dx, dw = jax.vjp(fprop, x, w)[1](jnp.asarray(dy))
    assert relative_error(dgrad(dy, w), dx) < 3e-6
    assert relative_error(wgrad(dy, x), dw) < 3e-6


def test_outputs_are_inferred_in_their_inputs_layout():
    g = Graph(io_data_type=FLOAT)
    x, w = g.tensor([2, 3, 9, 8], layout="NHWC"), g.tensor([5, 3, 3, 3])
    y = g.conv_fprop(x, w, padding=1, stride=[2, 1])
    dx = g.conv_dgrad(y, w, padding=1, stride=[2, 1])
    dw = g.conv_wgrad(g.conv_fprop(x, w), x)
    g.validate()
    assert (y.dim, y.stride) == ([2, 5, 5, 8], [200, 1, 40, 5])
    assert (dx.dim, dx.stride) == (x.dim, x.stride)
    assert (dw.dim, dw.shape) == (w.dim, (5, 3, 3, 3))
    assert [y.name, dx.name] == ["ConvolutionFprop_0::Y", "ConvolutionDgrad_1::DX"]


def test_a_filter_size_that_the_stride_leaves_open_is_not_guessed():
    g = Graph(io_data_type=FLOAT)
    dw = g.conv_wgrad(g.tensor([1, 2, 4]), g.tensor([1, 3, 8]), padding=1, stride=2)
    with refused("set_dim", code=ErrorCode.ATTRIBUTE_NOT_SET):
        g.validate()
    dw.set_dim([2, 3, 3])
    g.validate()


def test_an_attributes_object_is_copied_and_has_no_defaults():
    g = Graph(io_data_type=FLOAT)
    attributes = ConvFpropAttributes().set_padding([1, 0]).set_stride([1, 1]).set_name("c")
    g.conv_fprop(g.tensor([1, 2, 4, 4]), g.tensor([2, 2, 3, 3]), attributes)
    attributes.set_dilation([1, 1])
    assert (attributes.get_x(), g.nodes[0].get_post_padding()) == (None, [1, 0])
    with refused('conv_fprop "c"', "dilation", code=ErrorCode.ATTRIBUTE_NOT_SET):
        g.validate()


@pytest.mark.parametrize(
    ("x_dim", "w_dim", "y_dim", "options", "words"),
    [
        ([1, 8, 5, 5], [4, 3, 3, 3], [], {}, ['"image"', '"filter"', "no multiple"]),
        ([1, 8, 5, 5], [3, 4, 3, 3], [], {}, ["2 groups", "3 filters"]),
        ([1, 8, 5, 5], [4, 8, 3], [], {}, ["rank"]),
        ([1, 8], [4, 8], [], {}, ["spatial"]),
        ([1, 8, 5, 5], [4, 8, 3, 3], [], {"dilation": 3}, ["larger"]),
        ([1, 8, 5, 5], [4, 8, 3, 3], [], {"stride": [1]}, ["stride is [1]"]),
        ([1, 8, 5, 5], [4, 8, 3, 3], [], {"stride": 0}, ["at least 1"]),
        ([1, 8, 5, 5], [4, 8, 3, 3], [], {"padding": [0, -1]}, ["at least 0"]),
        ([1, 8, 5, 5], [4, 8, 3, 3], [1, 4, 5, 5], {}, ["stem::Y", "[1, 4, 3, 3]"]),
    ],
)
def test_bad_convolutions_name_the_node(x_dim, w_dim, y_dim, options, words):
    g = Graph(io_data_type=FLOAT)
    x, w = g.tensor(x_dim, name="image"), g.tensor(w_dim, name="filter")
    g.conv_fprop(x, w, name="stem", **options).set_dim(y_dim)
    with refused('conv_fprop "stem"', *words):
        g.validate()


def test_a_given_dx_must_lead_to_dy():
    g = conv_graph("dgrad", [1, 2, 8], [2, 2, 3], stride=2)
    g.outputs[0].set_dim([1, 2, 9])
    with refused('"out"', '"dy"', "disagrees"):
        g.validate()


def test_slips_in_a_call_are_type_errors():
    g = Graph()
    x = g.tensor([1, 1, 3])
    with pytest.raises(TypeError, match=r"no option 'strides'.*stride"):
        g.conv_fprop(x, x, strides=[1])
    with pytest.raises(TypeError, match="w must be a graph tensor"):
        g.conv_fprop(x, np.ones(3))
    with pytest.raises(TypeError, match="ConvDgradAttributes"):
        g.conv_dgrad(x, x, ConvFpropAttributes())
    assert not g.nodes
