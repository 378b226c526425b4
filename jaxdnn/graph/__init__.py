"""The graph API: hipDNN's front end over JAX primitives and the fuser."""

from jaxdnn.graph.engines import (
    MIOPEN_ENGINE_DETERMINISTIC_ID,
    MIOPEN_ENGINE_DETERMINISTIC_NAME,
    MIOPEN_ENGINE_ID,
    MIOPEN_ENGINE_NAME,
    engine_id,
    engine_name,
)
from jaxdnn.graph.enums import (
    BuildPlanPolicy,
    ConvolutionMode,
    DataType,
    HeuristicMode,
    PointwiseMode,
    ScalarType,
)
from jaxdnn.graph.errors import ErrorCode, GraphError, GraphNotSupportedError
from jaxdnn.graph.graph import Graph
from jaxdnn.graph.layout import TensorLayout, generate_strides
from jaxdnn.graph.nodes import (
    BatchnormAttributes,
    BatchnormBackwardAttributes,
    BatchnormInferenceAttributes,
    BatchnormInferenceAttributesVarianceExt,
    ConvDgradAttributes,
    ConvFpropAttributes,
    ConvWgradAttributes,
    PointwiseAttributes,
)
from jaxdnn.graph.tensor import TensorAttributes

__all__ = [
    "MIOPEN_ENGINE_DETERMINISTIC_ID",
    "MIOPEN_ENGINE_DETERMINISTIC_NAME",
    "MIOPEN_ENGINE_ID",
    "MIOPEN_ENGINE_NAME",
    "BatchnormAttributes",
    "BatchnormBackwardAttributes",
    "BatchnormInferenceAttributes",
    "BatchnormInferenceAttributesVarianceExt",
    "BuildPlanPolicy",
    "ConvDgradAttributes",
    "ConvFpropAttributes",
    "ConvWgradAttributes",
    "ConvolutionMode",
    "DataType",
    "ErrorCode",
    "Graph",
    "GraphError",
    "GraphNotSupportedError",
    "HeuristicMode",
    "PointwiseAttributes",
    "PointwiseMode",
    "ScalarType",
    "TensorAttributes",
    "TensorLayout",
    "engine_id",
    "engine_name",
    "generate_strides",
]
