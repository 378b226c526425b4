"""The deterministic engine gives the same bits twice, and they are the right ones."""

import jax
import pytest

import jaxdnn
from jaxdnn import Graph, PointwiseAttributes, PointwiseMode
from jaxdnn.testing import random_variant_pack
from tests.conformance.graphs import (
    BFLOAT16,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    FLOAT,
    HALF,
    assert_close,
    channel_tensors,
    conv_graph,
    run_together,
)

ENGINE = "MIOPEN_ENGINE_DETERMINISTIC"
# x's dim, w's dim and padding. Each rank has a dense layer and a grouped one.
LAYERS = [
    ([1, 16, 12, 12], [1, 16, 1, 1], 0),
    ([2, 16, 9, 9], [4, 8, 3, 3], 1),
    ([1, 8, 5, 5, 5], [8, 8, 3, 3, 3], 1),
    ([1, 8, 4, 4, 4], [2, 4, 1, 1, 1], 0),
]
data_types = pytest.mark.parametrize("data_type", [FLOAT, HALF, BFLOAT16], ids=lambda t: t.name)


def assert_repeatable(graphs, slack=1):
    packs = [random_variant_pack(graph.build(), seed) for seed, graph in enumerate(graphs)]
    run = run_together(graphs, packs)
    for graph, pack, first, second in zip(graphs, packs, run(), run(), strict=True):
        assert graph.get_engine_name() == "deterministic"
        assert [a.tobytes() for a in first.values()] == [a.tobytes() for a in second.values()]
        assert_close(graph, pack, first, slack)


@data_types
@pytest.mark.parametrize("role", ["fprop", "dgrad", "wgrad"])
def test_each_pass_in_2d_and_3d_and_both_layouts(role, data_type):
    graphs = [
        conv_graph(role, x, w, layouts[len(x)], data_type, ENGINE, padding=padding)
        for x, w, padding in LAYERS
        for layouts in (CHANNELS_FIRST, CHANNELS_LAST)
    ]
    assert_repeatable(graphs)
    program = jax.jit(graphs[0].execute).lower(random_variant_pack(graphs[0])).as_text()
    assert "custom_call @jaxdnn" in program
    assert "stablehlo.convolution" not in program


def conv_bias_activation(data_type, layout, has_bias, clips):
    g = Graph("", data_type, FLOAT, FLOAT).set_preferred_engine_id_ext(ENGINE)
    x, w = g.tensor([1, 16, 8, 8], layout=layout), g.tensor([8, 16, 3, 3], layout=layout)
    y = g.conv_fprop(x, w, padding=[1, 1])
    if has_bias:
        add = PointwiseAttributes().set_mode(PointwiseMode.ADD).set_compute_data_type(data_type)
        y = g.pointwise(y, g.tensor([1, 8, 1, 1], layout=layout), add)
    g.relu(y, None, *clips).set_output(True)
    return g


@data_types
def test_conv_with_bias_and_clipped_relu(data_type):
    variants = [
        ("NCHW", True, (0.1, 0.5)),
        ("NCHW", False, (None, None)),
        ("NHWC", True, (None, 6)),
        ("NHWC", False, (0.1, 2)),
    ]
    assert_repeatable([conv_bias_activation(data_type, *variant) for variant in variants])


@data_types
def test_batchnorm_is_covered_though_hipdnn_leaves_it_out(data_type):
    g = Graph(io_data_type=data_type).set_preferred_engine_id_ext(ENGINE)
    x, dy = g.tensor([2, 3, 7, 7]), g.tensor([2, 3, 7, 7])
    scale, bias = channel_tensors(g, x, "scale", "bias")
    y, mean, inv_variance, *_ = g.batchnorm(x, scale, bias)
    gradients = g.batchnorm_backward(dy, x, scale, mean=mean, inv_variance=inv_variance)
    for tensor in (y, g.batchnorm_inference(dy, mean, inv_variance, scale, bias), *gradients):
        tensor.set_output(True)
    assert jaxdnn.engine_id("deterministic") in g.build_operation_graph().get_ranked_engine_ids()
    assert_repeatable([g])
