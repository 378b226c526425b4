"""The drop-in functions against `lax`, and how `lax` convolutions are read as roles."""

import functools
import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import subjaxprs
from jax.extend.core.primitives import conv_general_dilated_p

import jaxdnn
from jaxdnn.ops.conv import PRIMITIVES
from jaxdnn.ops.conv_from_lax import from_lax
from jaxdnn.problems.conv import Role
from jaxdnn.problems.tensor import arrange
from jaxdnn.testing import conv_reference, error_bound, relative_error
from tests.conv_cases import channels_first, channels_last, layer, random_layout

NHWC = ("NHWC", "HWIO", "NHWC")


@pytest.fixture(autouse=True)
def on_cpu():
    """Nothing here depends on the device, and CPU kernels need no compiling."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def integers(*shapes, dtype=np.float32):
    """Sums of small integers are exact in any order."""
    generator = np.random.default_rng(0)
    return [generator.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def problems_in(jaxpr):
    own = [e.params["problem"] for e in jaxpr.eqns if e.primitive in PRIMITIVES.values()]
    return own + [problem for inner in subjaxprs(jaxpr) for problem in problems_in(inner)]


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def by_definition(lhs, rhs, params):
    """XLA's documented semantics in NumPy, since its CPU code is wrong for negative padding."""
    lhs_axes, rhs_axes, out_axes = params["dimension_numbers"]
    shape = jax.eval_shape(functools.partial(lax.conv_general_dilated, **params), lhs, rhs).shape
    out = np.zeros(shape, lhs.dtype)
    x, w, y = lhs.transpose(lhs_axes), rhs.transpose(rhs_axes), out.transpose(out_axes)
    features, batches = params["feature_group_count"], params["batch_group_count"]
    groups = features * batches
    lows = np.array([low for low, _ in params["padding"]], int)
    for position in np.ndindex(y.shape[2:]):
        for tap in np.ndindex(w.shape[2:]):
            read = np.multiply(position, params["window_strides"]) - lows
            read += np.multiply(tap, params["rhs_dilation"])
            index, gap = np.divmod(read, params["lhs_dilation"])
            if gap.any() or (index < 0).any() or (index >= x.shape[2:]).any():
                continue
            xs = np.split(x[:, :, *index.astype(int)], groups, axis=int(features > 1))
            ws = np.split(w[:, :, *tap], groups)
            y[:, :, *position] += np.hstack([a @ b.T for a, b in zip(xs, ws, strict=True)])
    return out


def random_call(seed):
    rng = random.Random(seed)
    rank = rng.choice([0, 1, 1, 1, 2, 2, 2, 3])

    def each_axis(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    def sometimes_above_one():
        return each_axis(1, 2, 2, 3) if rng.random() < 0.45 else each_axis(1)

    axes = list(random_layout(rng, rank).values())
    if seed % 2:  # as in weight gradients
        axes = [(each[1], each[0], *each[2:]) for each in channels_last(rank).values()]
        axes[1] = axes[0]
    features, batches = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (1, 3)])
    n, c, k = (rng.randint(1, 3) for _ in range(3))
    lhs = arrange((n * batches, c * features, *each_axis(2, 3, 4, 5)), axes[0])
    rhs = arrange((k * features * batches, c, *each_axis(1, 2, 3, 4)), axes[1])
    pads = (0, 1, 2, 3, 4, -1)
    return integers(lhs, rhs), {
        "window_strides": sometimes_above_one(),
        "padding": tuple(zip(each_axis(*pads), each_axis(*pads), strict=True)),
        "lhs_dilation": sometimes_above_one(),
        "rhs_dilation": sometimes_above_one(),
        "dimension_numbers": lax.ConvDimensionNumbers(*axes),
        "feature_group_count": features,
        "batch_group_count": batches,
        "precision": None,
        "preferred_element_type": None,
    }


@pytest.mark.parametrize("name", ["conv_general_dilated", "conv_transpose"])
def test_signature_is_that_of_lax(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.default) for each in found]

    assert parameters(jaxdnn) == [*parameters(lax), ("engine", None)]


@pytest.mark.parametrize("seed", range(80))
def test_random_calls(seed):
    (lhs, rhs), params = random_call(seed)
    result = jaxdnn.conv_general_dilated(lhs, rhs, **params, engine="native")
    assert_same(result, by_definition(lhs, rhs, params))


def test_direct_translations_need_only_their_problem():
    roles = set()
    for seed in range(100, 700):
        (lhs, rhs), params = random_call(seed)
        reverse = seed % 3 == 0
        translation = from_lax(lhs, rhs, params, rhs_reversed=reverse)
        if translation.is_direct:
            problem = translation.problem
            operands = (rhs, lhs) if translation.swapped else (lhs, rhs)
            read = np.flip(rhs, params["dimension_numbers"].rhs_spec[2:]) if reverse else rhs
            result = conv_reference(problem.conv, problem.role, *operands)
            assert_same(result.astype(np.float32), by_definition(lhs, read, params))
            roles.add((problem.role, problem.conv.flip))
    assert len(roles) == 6


@pytest.mark.parametrize("seed", range(1, 16, 2))
def test_reversed_rhs(seed):
    (lhs, rhs), params = random_call(seed)
    read = np.flip(rhs, params["dimension_numbers"].rhs_spec[2:])
    result = jax.jit(from_lax(lhs, rhs, params, rhs_reversed=True).apply)(lhs, rhs)
    assert_same(result, by_definition(lhs, read, params))


@pytest.mark.parametrize("layout", [channels_last, channels_first])
@pytest.mark.parametrize(
    ("size", "taps", "stride", "pad", "upsampling", "groups", "roles"),
    [
        (56, 3, 1, 1, 1, 1, "fprop wgrad fprop"),
        (2, 3, 1, 1, 1, 1, "fprop wgrad fprop"),
        (56, 1, 2, 0, 1, 1, "fprop wgrad dgrad"),
        (7, 7, 1, 0, 1, 1, "fprop wgrad fprop"),
        (224, 16, 16, 0, 1, 1, "fprop wgrad dgrad"),
        (28, 3, 2, 1, 1, 4, "fprop wgrad dgrad"),
        (8, 4, 1, 2, 2, 1, "dgrad wgrad fprop"),
        (8, 2, 1, 1, 2, 4, "dgrad wgrad fprop"),
    ],
)
def test_gradients_are_recognised(layout, size, taps, stride, pad, upsampling, groups, roles):
    conv = layer(2, (size, size), 8, 12, taps, stride, pad, layout=layout, groups=groups)
    axes = lax.ConvDimensionNumbers(conv.x_axes, conv.w_axes, conv.y_axes)

    def loss(x, w):
        geometry = (conv.stride, conv.padding, (upsampling,) * 2)
        return lax.conv_general_dilated(x, w, *geometry, None, axes, groups).sum()

    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in conv.shapes(Role.FPROP)[:2]]
    found = []
    for equation in jax.make_jaxpr(jax.grad(loss, (0, 1)))(*operands).eqns:
        if equation.primitive is conv_general_dilated_p:
            translation = from_lax(*(each.aval for each in equation.invars), equation.params)
            read = translation.problem.conv
            assert translation.is_direct
            assert (read.x_axes, read.y_axes) == (conv.x_axes, conv.y_axes)
            assert (read.batch, read.filter_size) == (conv.batch, conv.filter_size)
            found.append(translation.problem.role.value)
    assert sorted(found) == sorted(roles.split())


@pytest.mark.parametrize(
    ("shapes", "arguments"),
    [
        ([(2, 3, 8, 7), (4, 3, 2, 3)], ([2, 1], "SAME")),
        ([(2, 3, 8, 7), (4, 3, 2, 3)], ((1, 2), "SAME_LOWER")),
        ([(2, 3, 8, 7), (4, 3, 2, 3)], ((1, 1), "valid", None, [2, 2])),
        ([(2, 8, 7, 3), (2, 3, 3, 4)], (np.array([2, 1]), np.eye(2, dtype=int), None, None, NHWC)),
        ([(2, 8, 6), (3, 2, 3)], ([1], [[1, 1]], [2], [1], ["NWC", "WIO", "NCW"], np.int64(3))),
        ([(0, 3, 8), (4, 3, 3)], ((1,), "SAME")),
        ([(2, 0, 8), (4, 0, 3)], ((1,), "SAME")),
        ([(2, 3, 8), (0, 3, 3)], ((1,), "SAME")),
        ([(2, 3, 2), (4, 3, 5)], ((1,), "VALID")),
        ([(2, 3, 0), (4, 3, 2)], ((1,), [(2, 2)])),
        ([(2, 3, 0), (4, 3, 2)], ((1,), [(2, 2)], (2,))),
        ([(2, 3), (4, 3)], ((), "VALID")),
    ],
)
def test_arguments_mean_what_they_do_in_lax(shapes, arguments):
    operands = integers(*shapes)
    result = jaxdnn.conv_general_dilated(*operands, *arguments, engine="native")
    assert_same(result, lax.conv_general_dilated(*operands, *arguments))


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize(
    ("strides", "padding", "options"),
    [
        ((2, 2), "SAME", {}),
        ((1, 1), "SAME", {}),
        ((3, 1), "VALID", {"rhs_dilation": (1, 2)}),
        ((2, 3), ((1, 0), (2, 1)), {}),
        ((2, 2), ((1, 0), (0, 1)), {"use_consistent_padding": True}),
        ((2, 2), ["SAME", (0, 1)], {"use_consistent_padding": True}),
        ((2, 1), "SAME", {"dimension_numbers": ("NHWC", "WHIO", "NCHW")}),
    ],
)
def test_conv_transpose(strides, padding, options, transpose_kernel):
    operands = integers((2, 4, 5, 3), (3, 2, 4, 3) if transpose_kernel else (3, 2, 3, 4))
    options = {"transpose_kernel": transpose_kernel, **options}
    result = jaxdnn.conv_transpose(*operands, strides, padding, engine="native", **options)
    assert_same(result, lax.conv_transpose(*operands, strides, padding, **options))


@pytest.mark.parametrize(
    ("precision", "default", "allowed"),
    [
        (None, None, True),
        ("high", None, True),
        ("float32", None, False),
        (lax.Precision.HIGHEST, None, False),
        (["default", "highest"], None, False),
        (None, "highest", False),
        (None, "tensorfloat32", True),
        ("default", "highest", True),
        (None, "F32_F32_F32", True),
    ],
)
def test_precision_decides_tf32(precision, default, allowed):
    def conv(x, w):
        return jaxdnn.conv_general_dilated(x, w, (2,), "SAME", precision=precision).sum()

    with jax.default_matmul_precision(default):
        traced = jax.make_jaxpr(jax.grad(conv, (0, 1)))(*integers((1, 2, 5), (3, 2, 2)))
    assert [problem.allow_tf32 for problem in problems_in(traced.jaxpr)] == [allowed] * 3


def test_xla_engine_keeps_the_precision():
    conv = jax.jit(
        lambda x, w: jaxdnn.conv_general_dilated(x, w, (1,), "SAME", precision="high", engine="xla")
    )
    assert "precision HIGH>" in conv.lower(*integers((1, 2, 5), (3, 2, 2))).as_text()


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("float64", None), ("int32", None), ("int8", "int32"), ("complex64", None)],
)
def test_other_types_go_to_xla_unless_an_engine_is_named(dtype, preferred):
    operands = integers((2, 3, 6), (4, 3, 2), dtype=dtype)
    arguments = {"window_strides": (2,), "padding": "SAME", "preferred_element_type": preferred}
    with jax.enable_x64():
        result = jaxdnn.conv_general_dilated(*operands, **arguments)
        assert_same(result, lax.conv_general_dilated(*operands, **arguments))
        named = functools.partial(jaxdnn.conv_general_dilated, **arguments, engine="native")
        with pytest.raises(jaxdnn.UnsupportedError, match=f"not {dtype}"):
            jax.eval_shape(named, *operands)


def test_four_spatial_dimensions_go_to_xla():
    arguments = (*integers((1, 2, 3, 3, 3, 3), (2, 2, 2, 2, 2, 2)), (1,) * 4, "VALID")
    assert_same(jaxdnn.conv_general_dilated(*arguments), lax.conv_general_dilated(*arguments))
    with pytest.raises(jaxdnn.UnsupportedError, match="spatial"):
        jaxdnn.conv_general_dilated(*arguments, engine="native")


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("bfloat16", "float32"), ("float16", None), ("float16", "bfloat16")]
)
def test_preferred_element_type(dtype, preferred):
    operands = integers((2, 3, 6), (4, 3, 2), dtype=jnp.dtype(dtype))

    def gradients(conv, **options):
        def loss(x, w):
            y = conv(x, w, (2,), "SAME", preferred_element_type=preferred, **options)
            return (y * y).sum(), y

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*operands))

    ours = gradients(jaxdnn.conv_general_dilated, engine="native")
    for actual, expected in zip(ours, gradients(lax.conv_general_dilated), strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, expected) < error_bound(dtype, preferred or dtype)


@pytest.mark.parametrize("preferred", [None, jnp.float32])
@pytest.mark.parametrize("w_dtype", [None, jnp.float32])
def test_the_result_is_weakly_typed_where_that_of_lax_is(w_dtype, preferred):
    arguments = jnp.full((1, 2, 4), 1.0), jnp.full((3, 2, 2), 0.5, w_dtype), (1,), "SAME"
    ours, theirs = (
        module.conv_general_dilated(*arguments, preferred_element_type=preferred)
        for module in (jaxdnn, lax)
    )
    assert jax.typeof(ours) == jax.typeof(theirs)


def test_symbolic_shapes_go_to_xla():
    x, w = integers((2, 3, 6), (4, 3, 2))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 6"), x.dtype)
    conv = functools.partial(jaxdnn.conv_general_dilated, window_strides=(1,), padding="SAME")
    exported = jax.export.export(jax.jit(conv), platforms=["cpu"])(any_batch, w)
    assert_same(exported.call(x, w), conv(x, w))
    with pytest.raises(jaxdnn.UnsupportedError, match="static shapes"):
        jax.eval_shape(functools.partial(conv, engine="native"), any_batch, w)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window_strides": (1, 0)}, ValueError, r"window_strides must be positive, got \(1, 0\)"),
        ({"window_strides": 2}, TypeError, "window_strides takes one integer for each .* got 2"),
        ({"window_strides": (1.0, 1.0)}, TypeError, r"got \(1.0, 1.0\)"),
        ({"window_strides": (1,)}, ValueError, r"window_strides is \(1,\), .* needs 2"),
        ({"lhs_dilation": (-1, 1)}, ValueError, r"lhs_dilation must be positive, got \(-1, 1\)"),
        ({"rhs_dilation": (1, 0)}, ValueError, "rhs_dilation must be positive"),
        ({"rhs_dilation": (1, 1, 1)}, ValueError, r"rhs_dilation is \(1, 1, 1\)"),
        ({"padding": [(1, 1)]}, ValueError, r"padding is \(\(1, 1\),\)"),
        ({"padding": (1, 1)}, ValueError, r"\(low, high\) pair .* got \(1, 1\)"),
        ({"padding": "FULL"}, ValueError, "FULL"),
        ({"padding": [(-4, -4), (0, 0)]}, ValueError, "padding"),
        ({"lhs_dilation": (2, 2)}, ValueError, "String padding"),
        ({"feature_group_count": 2}, ValueError, "feature_group_count"),
        ({"feature_group_count": 0}, ValueError, "got 0"),
        ({"batch_group_count": 1.0}, TypeError, "batch_group_count must be an integer, got 1.0"),
        ({"rhs": np.ones((4, 3, 3), np.float32)}, ValueError, r"\(2, 3, 6, 6\) and \(4, 3, 3\)"),
        ({"rhs": np.ones((4, 3, 3, 3), np.float16)}, TypeError, "float32, float16"),
        ({"engine": "cudnn"}, ValueError, "Unknown engine 'cudnn'"),
        ({"engine": ["native"]}, TypeError, "engine must be a name"),
    ],
)
def test_bad_arguments(change, error, message):
    lhs, rhs = integers((2, 3, 6, 6), (4, 3, 3, 3))
    arguments = {"lhs": lhs, "rhs": rhs, "window_strides": (1, 1), "padding": "SAME", **change}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jaxdnn.conv_general_dilated(**arguments))


def test_conv_transpose_names_its_own_arguments():
    with pytest.raises(ValueError, match=r"conv_transpose: strides is \(2,\)"):
        jaxdnn.conv_transpose(*integers((1, 4, 4, 2), (3, 3, 2, 2)), (2,), "SAME")
