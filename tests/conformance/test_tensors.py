"""Tensor attributes and layouts."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest

from jaxdnn import DataType, ErrorCode, Graph, ScalarType, TensorAttributes, generate_strides
from tests.conformance.graphs import refused


def facts(tensor):
    identity = tensor.has_uid(), tensor.get_uid(), tensor.get_name()
    layout = tensor.get_dim(), tensor.get_stride()
    return (*identity, *layout, tensor.get_data_type(), tensor.get_is_virtual())


def described():
    tensor = TensorAttributes().set_name("maps").set_uid(31).set_data_type(DataType.HALF)
    return tensor.set_dim([2, 5, 3]).set_stride([15, 1, 5]).set_is_virtual(False)


def test_a_new_tensor_has_nothing_set():
    tensor = TensorAttributes()
    assert facts(tensor) == (False, 0, "", [], [], DataType.NOT_SET, False)
    assert (tensor.get_alignment(), tensor.get_ragged_offset()) == (16, None)
    assert not tensor.get_is_pass_by_value()


def test_setters_chain_and_apply():
    assert facts(described()) == (True, 31, "maps", [2, 5, 3], [15, 1, 5], DataType.HALF, False)
    assert described().get_volume() == 30
    assert "name=maps" in repr(described())


def test_an_output_is_a_tensor_that_is_not_virtual():
    assert TensorAttributes().set_output(False).get_is_virtual()
    assert not TensorAttributes().set_is_virtual(True).set_output(True).get_is_virtual()


def test_uid_zero_differs_from_no_uid():
    assert TensorAttributes().set_uid(0).has_uid()
    assert facts(described().clear_uid())[:2] == (False, 0)


@pytest.mark.parametrize("make", [TensorAttributes, copy.copy, copy.deepcopy, Graph().tensor])
def test_a_copy_has_everything_and_shares_nothing(make):
    original = described()
    twin = make(original)
    assert facts(twin) == facts(original)
    twin.set_uid(1).set_dim([4]).get_stride().clear()
    assert facts(original) == facts(described())


def test_tensor_like_drops_the_uid_and_the_name():
    assert facts(Graph().tensor_like(described(), "other"))[:4] == (False, 0, "other", [2, 5, 3])
    tensor = Graph().tensor_like(jnp.zeros((2, 3), jnp.bfloat16))
    assert facts(tensor)[3:6] == ([2, 3], [3, 1], DataType.BFLOAT16)


@pytest.mark.parametrize(
    ("value", "data_type"),
    [
        (0.1, DataType.FLOAT),
        (np.float64(0.1), DataType.DOUBLE),
        (np.float16(0.5), DataType.HALF),
        (jnp.bfloat16(0.5), DataType.BFLOAT16),
        (np.uint8(200), DataType.UINT8),
        (0, DataType.INT32),
        (2**40, DataType.INT64),
        (False, DataType.BOOLEAN),
    ],
)
def test_a_value_makes_a_scalar(value, data_type):
    tensor = TensorAttributes(value)
    assert (tensor.get_data_type(), tensor.get_dim(), tensor.get_stride()) == (data_type, [1], [1])
    assert tensor.get_compile_time_constant() == value
    assert tensor.get_is_pass_by_value()
    assert not tensor.clear_value().get_is_pass_by_value()


def test_a_scalar_is_a_constant_or_a_runtime_parameter():
    tensor = TensorAttributes(2.5, ScalarType.RUNTIME_PARAM)
    assert (tensor.get_pass_by_value(), tensor.get_compile_time_constant()) == (2.5, None)
    tensor.set_compile_time_constant(3.0)
    assert (tensor.get_pass_by_value(), tensor.get_has_compile_time_constant()) == (None, True)
    tensor.set_as_runtime_parameter()
    assert (tensor.get_value(), tensor.get_is_runtime_pass_by_value()) == (None, True)


@pytest.mark.parametrize(
    ("layout", "dim", "stride", "shape"),
    [
        ("NCL", [2, 3, 5], [15, 5, 1], (2, 3, 5)),
        ("NLC", [2, 3, 5], [15, 1, 3], (2, 5, 3)),
        ("NLC", [2, 1, 5], [5, 1, 1], (2, 5, 1)),
        ("NCHW", [2, 1, 4, 5], [20, 20, 5, 1], (2, 1, 4, 5)),
        ("NCHW", [2, 3, 1, 1], [3, 1, 1, 1], (2, 3, 1, 1)),
        ("NHWC", [1, 2, 3, 4], [24, 1, 8, 2], (1, 3, 4, 2)),
        ("NHWC", [2, 1, 4, 5], [20, 1, 5, 1], (2, 4, 5, 1)),
        ("NHWC", [2, 3, 1, 1], [3, 1, 3, 3], (2, 1, 1, 3)),
        ("NCDHW", [2, 3, 4, 5, 6], [360, 120, 30, 6, 1], (2, 3, 4, 5, 6)),
        ("NDHWC", [2, 3, 4, 5, 6], [360, 1, 90, 18, 3], (2, 4, 5, 6, 3)),
    ],
)
def test_strides_carry_the_layout(layout, dim, stride, shape):
    assert generate_strides(dim, layout) == stride
    assert Graph().tensor(dim, stride).shape == shape


@pytest.mark.parametrize(
    ("change", "word", "code"),
    [
        (lambda t: t.set_data_type(None), "data_type", ErrorCode.ATTRIBUTE_NOT_SET),
        (lambda t: t.set_dim([]), "dim", ErrorCode.ATTRIBUTE_NOT_SET),
        (lambda t: t.set_stride([1]), "unequal", ErrorCode.INVALID_VALUE),
        (lambda t: t.set_dim([2, 0, 3]), "at least 1", ErrorCode.INVALID_VALUE),
        (lambda t: t.set_stride([15, -1, 5]), "negative", ErrorCode.INVALID_VALUE),
        (lambda t: t.set_alignment(0), "alignment", ErrorCode.INVALID_VALUE),
        (lambda t: t.set_value(1.0).set_is_virtual(True), "virtual", ErrorCode.INVALID_VALUE),
        (lambda t: t.set_is_pass_by_value(True), "scalar", ErrorCode.INVALID_VALUE),
        (lambda t: t.set_dim([2, 2.5]), "2.5", ErrorCode.INVALID_VALUE),
    ],
)
def test_a_bad_tensor_is_named(change, word, code):
    described().validate()
    with refused("maps", word, code=code):
        change(described()).validate()
