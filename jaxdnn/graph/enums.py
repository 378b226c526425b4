"""hipDNN's front-end enums, with its numbers. Stored graphs number some of them differently."""

import enum
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxdnn.graph.errors import GraphError, GraphNotSupportedError

E = TypeVar("E", bound=enum.Enum)


class DataType(enum.IntEnum):
    NOT_SET = 0
    FLOAT = 1
    HALF = 2
    BFLOAT16 = 3
    DOUBLE = 4
    UINT8 = 5
    INT32 = 6
    INT8 = 7
    FP8_E4M3 = 8
    FP8_E5M2 = 9
    FP8_E8M0 = 10
    FP4_E2M1 = 11
    INT4 = 12
    FP6_E2M3 = 13
    FP6_E3M2 = 14
    INT64 = 15
    BOOLEAN = 16
    FP8_E4M3_FNUZ = 17
    FP8_E5M2_FNUZ = 18


class ConvolutionMode(enum.IntEnum):
    NOT_SET = 0
    CROSS_CORRELATION = 1
    CONVOLUTION = 2


class PointwiseMode(enum.IntEnum):
    NOT_SET = 0
    ABS = 1
    ADD = 2
    ADD_SQUARE = 3
    BINARY_SELECT = 4
    CEIL = 5
    CMP_EQ = 6
    CMP_GE = 7
    CMP_GT = 8
    CMP_LE = 9
    CMP_LT = 10
    CMP_NEQ = 11
    DIV = 12
    ELU_BWD = 13
    ELU_FWD = 14
    ERF = 15
    EXP = 16
    FLOOR = 17
    GELU_APPROX_TANH_BWD = 18
    GELU_APPROX_TANH_FWD = 19
    GELU_BWD = 20
    GELU_FWD = 21
    GEN_INDEX = 22
    IDENTITY = 23
    LOG = 24
    LOGICAL_AND = 25
    LOGICAL_NOT = 26
    LOGICAL_OR = 27
    MAX = 28
    MIN = 29
    MUL = 30
    NEG = 31
    RECIPROCAL = 32
    RELU_BWD = 33
    RELU_FWD = 34
    RSQRT = 35
    SIGMOID_BWD = 36
    SIGMOID_FWD = 37
    SIN = 38
    SOFTPLUS_BWD = 39
    SOFTPLUS_FWD = 40
    SQRT = 41
    SUB = 42
    SWISH_BWD = 43
    SWISH_FWD = 44
    TAN = 45
    TANH_BWD = 46
    TANH_FWD = 47
    MOD = 48
    POW = 49
    COS = 50


class HeuristicMode(enum.IntEnum):
    FALLBACK = 0
    A = 1
    B = 2
    OPENSOURCE = 3


class BuildPlanPolicy(enum.IntEnum):
    HEURISTICS_CHOICE = 0
    ALL = 1


class ScalarType(enum.IntEnum):
    RUNTIME_PARAM = 0
    COMPILE_TIME_CONST = 1


DTYPES: dict[DataType, np.dtype] = {
    DataType.FLOAT: np.dtype(np.float32),
    DataType.HALF: np.dtype(np.float16),
    DataType.BFLOAT16: np.dtype(jnp.bfloat16),
    DataType.DOUBLE: np.dtype(np.float64),
    DataType.UINT8: np.dtype(np.uint8),
    DataType.INT32: np.dtype(np.int32),
    DataType.INT8: np.dtype(np.int8),
    DataType.FP8_E4M3: np.dtype(jnp.float8_e4m3fn),
    DataType.FP8_E5M2: np.dtype(jnp.float8_e5m2),
    DataType.INT64: np.dtype(np.int64),
    DataType.BOOLEAN: np.dtype(np.bool_),
    DataType.FP8_E4M3_FNUZ: np.dtype(jnp.float8_e4m3fnuz),
    DataType.FP8_E5M2_FNUZ: np.dtype(jnp.float8_e5m2fnuz),
}
_BY_DTYPE_NAME = {dtype.name: data_type for data_type, dtype in DTYPES.items()}


def as_member(kind: type[E], value: Any) -> E:
    """`value` is a member, or its name in any case."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.upper() in kind.__members__:
        return kind[value.upper()]
    raise GraphError(f"{value!r} is no {kind.__name__}: expected {', '.join(kind.__members__)}.")


def as_data_type(value: Any) -> DataType:
    """Takes a DataType, its name, None, or a dtype of JAX, NumPy or PyTorch."""
    if value is None:
        return DataType.NOT_SET
    name = np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    return _BY_DTYPE_NAME.get(name) or as_member(DataType, value)


def as_dtype(data_type: DataType) -> np.dtype:
    if data_type not in DTYPES:
        raise GraphNotSupportedError(f"No array can have the type {data_type.name}.")
    return DTYPES[data_type]
