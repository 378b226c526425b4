"""What a bad graph raises."""

import enum


class ErrorCode(enum.IntEnum):
    """hipDNN's codes, with its numbers."""

    OK = 0
    INVALID_VALUE = 1
    HIPDNN_BACKEND_ERROR = 2
    ATTRIBUTE_NOT_SET = 3
    GRAPH_NOT_SUPPORTED = 4
    SHAPE_DEDUCTION_FAILED = 5
    INVALID_TENSOR_NAME = 6
    INVALID_VARIANT_PACK = 7
    GRAPH_EXECUTION_PLAN_CREATION_FAILED = 8
    GRAPH_EXECUTION_FAILED = 9
    HEURISTIC_QUERY_FAILED = 10
    UNSUPPORTED_GRAPH_FORMAT = 11
    CUDA_API_FAILED = 12
    CUDNN_BACKEND_API_FAILED = 13
    INVALID_CUDA_DEVICE = 14
    HANDLE_ERROR = 15
    NVRTC_COMPILATION_FAILED = 16


class GraphError(ValueError):
    """A graph, a stored graph or a variant pack is wrong. `code` is hipDNN's."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID_VALUE) -> None:
        super().__init__(message)
        self.code = code

    def get_code(self) -> ErrorCode:
        return self.code

    def get_message(self) -> str:
        return str(self)


class GraphNotSupportedError(GraphError):
    """The graph is valid, but cannot run here, or not on the engine that was asked for."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ErrorCode.GRAPH_NOT_SUPPORTED)
