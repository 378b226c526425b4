"""Programs written for cuDNN's front end."""

import numpy as np
import pytest

import jaxdnn
from jaxdnn.compat import cudnn
from jaxdnn.testing import random_variant_pack, relative_error
from tests.conformance.graphs import assert_close, assert_match_reference, refused


def new_graph():
    float_type = cudnn.data_type.FLOAT
    return cudnn.pygraph("g", float_type, float_type, float_type, handle=cudnn.create_handle())


def test_the_classes_and_enums_are_jaxdnns_own():
    assert cudnn.Tensor_attributes is cudnn.graph.Tensor_attributes is jaxdnn.TensorAttributes
    assert cudnn.graph.TensorAttributes is jaxdnn.TensorAttributes
    for name in ["Conv_fprop", "Conv_dgrad", "Conv_wgrad", "Pointwise"]:
        ours = getattr(jaxdnn, name.title().replace("_", "") + "Attributes")
        assert getattr(cudnn, f"{name}_attributes") is ours
    assert cudnn.Batchnorm_attributes is jaxdnn.BatchnormAttributes
    assert cudnn.Batchnorm_inference_attributes is jaxdnn.BatchnormInferenceAttributes
    assert cudnn.Batchnorm_backward_attributes is jaxdnn.BatchnormBackwardAttributes
    assert cudnn.DataType_t is cudnn.data_type is jaxdnn.DataType
    assert cudnn.HeurMode_t is cudnn.heur_mode is jaxdnn.HeuristicMode
    assert cudnn.PointwiseMode_t is jaxdnn.PointwiseMode
    assert cudnn.ConvolutionMode_t is jaxdnn.ConvolutionMode
    assert cudnn.BuildPlanPolicy_t is cudnn.build_plan_policy is jaxdnn.BuildPlanPolicy


def conv_program(x, w, b):
    g = new_graph()
    X, W, B = map(g.tensor_like, (x, w, b))
    Y = g.conv_fprop(image=X, weight=W, padding=[1, 1], stride=[1, 1], dilation=[1, 1])
    Y = g.relu(name="relu", input=g.bias(name="bias", input=Y, bias=B))
    Y.set_output(True).set_data_type(x.dtype)
    g.validate()
    g.build_operation_graph()
    g.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    g.check_support()
    g.build_plans(cudnn.build_plan_policy.HEURISTICS_CHOICE)
    workspace = np.empty(g.get_workspace_size(), np.uint8)
    return g, g.execute({X: x, W: w, B: b, Y: x}, workspace, handle=cudnn.create_handle())


def channels_last_views():
    generator = np.random.default_rng(0)
    shapes = [(2, 4, 4, 4), (6, 3, 3, 4), (1, 1, 1, 6)]
    return [generator.normal(size=s).astype("f4").transpose(0, 3, 1, 2) for s in shapes]


def test_a_convolution_on_strided_views():
    views = channels_last_views()
    g, outputs = conv_program(*views)
    assert g.outputs[0].shape == (2, 4, 4, 6)
    pack = {t: view.transpose(0, 2, 3, 1) for t, view in zip(g.inputs, views, strict=True)}
    assert_close(g, pack, outputs)


def test_a_convolution_on_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x, w, b = map(torch.from_numpy, channels_last_views())
    (y,) = conv_program(x, w, b)[1].values()
    expected = torch.relu(torch.nn.functional.conv2d(x, w, padding=1) + b)
    assert relative_error(y, expected.permute(0, 2, 3, 1).numpy()) < 3e-6


def test_wgrad_takes_the_image_first():
    g = new_graph()
    image, loss = g.tensor([2, 3, 6], [18, 6, 1], uid=5), g.tensor([2, 4, 6], [24, 6, 1])
    dw = g.conv_wgrad(image, loss, [1], [1], []).set_output(True)
    g.conv_dgrad(loss=loss, filter=dw, pre_padding=[1], post_padding=[1]).set_output(True)
    assert_match_reference(g)
    assert (g.nodes[0].get_x().uid, dw.dim) == (5, [4, 3, 3])


@pytest.mark.parametrize("paddings", [([2],), ([2], [0])])
def test_the_mode_may_follow_either_form_of_padding(paddings):
    g, mode = new_graph(), cudnn.convolution_mode.CONVOLUTION
    g.conv_fprop(g.tensor([2, 3, 9]), g.tensor([4, 3, 2]), *paddings, [3], [4], mode)
    (node,) = g.nodes
    assert (node.get_pre_padding(), node.get_post_padding()) == (paddings[0], paddings[-1])
    assert (node.get_stride(), node.get_dilation(), node.get_convolution_mode()) == ([3], [4], mode)


def test_batchnorm_with_scalars_passed_by_value():
    g = new_graph()
    x = g.tensor(dim=[4, 3, 2, 2], stride=[12, 1, 6, 3])
    scale, bias, mean, variance = (g.tensor([1, 3, 1, 1], [3, 1, 3, 3]) for _ in range(4))
    epsilon, momentum = (g.tensor([1] * 4, [1] * 4, is_pass_by_value=True) for _ in range(2))
    results = g.batchnorm(
        input=x,
        scale=scale,
        bias=bias,
        in_running_mean=mean,
        in_running_var=variance,
        epsilon=epsilon,
        momentum=momentum,
    )
    y, *saved = results[:3]
    results += g.batchnorm_backward(g.sin(y), x, scale, *saved)
    for tensor in (*results, g.batchnorm_inference(y, *saved, scale, bias)):
        tensor.set_output(True)
    g.build([cudnn.heur_mode.A])
    pack = random_variant_pack(g) | {epsilon.uid: np.full((1, 1, 1, 1), 0.01), momentum.uid: 0.1}
    assert_close(g, pack, g.execute(pack, None), slack=3)


def test_what_cannot_run_raises_cudnns_error():
    g = new_graph()
    g.neg(g.tensor([4], [1], ragged_offset=g.tensor([2], [1]), name="rows")).set_output(True)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match=r"rows.*ragged"):
        g.build([cudnn.heur_mode.A])
    with refused("no nodes"):
        new_graph().build()
