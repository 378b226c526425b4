"""The tolerance resolver, which looks at nothing but the kinds of a graph's nodes."""

import jax.numpy as jnp
import pytest

from jaxdnn import DataType, Graph
from jaxdnn.testing import max_across_nodes, output_op_tolerance


def of_kinds(kinds):
    names = [
        kind if "Attributes" in kind or kind == "NONE" else kind + "Attributes" for kind in kinds
    ]
    return Graph.from_json({"tensors": [], "nodes": [{"type": name} for name in names]})


@pytest.mark.parametrize(
    ("kinds", "dtype", "loosest", "last"),
    [
        (["ConvolutionFwd"], DataType.FLOAT, 1e-5, 1e-5),
        (["BatchnormInference", "ConvolutionFwd"], DataType.FLOAT, 2e-4, 1e-5),
        (["ConvolutionWrw", "ConvolutionBwd", "Pointwise"], jnp.float32, 2e-4, 8.5e-6),
        (["Pointwise"], DataType.FLOAT, 1e-5, 1e-5),
        (["Pointwise", "Pointwise"], jnp.bfloat16, 1e-2, 1e-2),
        (["BatchnormBackward", "Pointwise"], jnp.float16, 1e-3, 4e-4),
        (["Batchnorm", "BatchnormInferenceAttributesVarianceExt"], jnp.bfloat16, 8e-3, 7e-3),
        (["Reduction", "Matmul"], DataType.BFLOAT16, 5e-2, 1e-2),
        (["Batchnorm"], DataType.DOUBLE, 4e-3, 4e-3),
        ([], DataType.FLOAT, 1e-3, 1e-3),
        (["NONE"], DataType.FLOAT, 1e-3, 1e-3),
        (["CustomOp", "ConvolutionFwd"], DataType.FLOAT, 1e-3, 1e-5),
        (["ConvolutionFwd"], DataType.INT8, 1e-3, 1e-3),
        (["ConvolutionFwd"], DataType.FP8_E4M3, 2**-3, 2**-3),
        (["Pointwise"], DataType.FP8_E5M2, 2**-2, 2**-2),
    ],
)
def test_the_two_policies(kinds, dtype, loosest, last):
    graph = of_kinds(kinds)
    assert (max_across_nodes(graph, dtype), output_op_tolerance(graph, dtype)) == (loosest, last)
