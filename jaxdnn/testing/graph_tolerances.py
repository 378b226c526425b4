"""hipDNN's tolerance for a graph's results. It serves as both atol and rtol."""

from typing import Any

import jax.numpy as jnp

from jaxdnn.graph.enums import DTYPES, DataType, as_data_type
from jaxdnn.graph.graph import Graph
from jaxdnn.graph.nodes import Node, PointwiseAttributes

_FALLBACK = 1e-3
_COLUMNS = {DataType.FLOAT: 0, DataType.DOUBLE: 0, DataType.HALF: 1, DataType.BFLOAT16: 2}
_FAMILIES = {
    "ConvolutionFwd": (1e-5, 1e-1, 1e-1),
    "ConvolutionBwd": (8.5e-6, 2e-2, 2e-2),
    "ConvolutionWrw": (2e-4, 2e-1, 2e-1),
    "BatchnormInference": (2e-4, 5e-4, 8e-3),
    "BatchnormInferenceVarianceExt": (2e-4, 8e-4, 7e-3),
    "Batchnorm RMSNorm RMSNormBackward": (4e-3, 4e-3, 8e-3),
    "BatchnormBackward": (2e-3, 4e-4, 3e-3),
    "Pointwise ResampleFwd ResampleBwd": (1e-5, 1e-3, 1e-2),
    "Matmul Sdpa SdpaBackward MoeGroupedMatmul MoeGroupedMatmulBwd": (1e-5, 1e-2, 1e-2),
    "Reduction": (1e-5, 1e-2, 5e-2),
    "Layernorm LayernormBackward": (1e-4, 1e-3, 1e-2),
}
_ROWS = {kind: row for family, row in _FAMILIES.items() for kind in family.split()}


def _fallback(data_type: DataType) -> float:
    if data_type.name.startswith("FP8") and data_type in DTYPES:
        return float(jnp.finfo(DTYPES[data_type]).eps)
    return _FALLBACK


def _tolerance(node: Node, data_type: DataType) -> float:
    row = _ROWS.get(node.table.replace("Attributes", ""))
    return row[_COLUMNS[data_type]] if row and data_type in _COLUMNS else _fallback(data_type)


def max_across_nodes(graph: Graph, dtype: Any) -> float:
    """The loosest of the nodes' tolerances, for an output of this type."""
    data_type = as_data_type(dtype)
    return max((_tolerance(node, data_type) for node in graph.nodes), default=_fallback(data_type))


def output_op_tolerance(graph: Graph, dtype: Any) -> float:
    """The tolerance of the last node that is not pointwise, or else the loosest."""
    for node in reversed(graph.nodes):
        if not isinstance(node, PointwiseAttributes):
            return _tolerance(node, as_data_type(dtype))
    return max_across_nodes(graph, dtype)
