"""The convolution primitives under JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdnn
from jaxdnn.ops.conv import PRIMITIVES, convolve
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.testing import conv_reference, random_operands, relative_error
from tests.conv_cases import F32, layer

GEOMETRY = {
    "window_strides": (2, 1),
    "padding": "SAME",
    "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
    "feature_group_count": 2,
    "precision": "highest",
}
CONV = layer(4, (5, 4), 4, 6, (3, 2), (2, 1), 1, groups=2)
X, W = random_operands(ConvProblem(Role.FPROP, CONV, F32, F32))
ours = functools.partial(jaxdnn.conv_general_dilated, **GEOMETRY, engine="native")
theirs = functools.partial(lax.conv_general_dilated, **GEOMETRY)


def loss_of(conv):
    return lambda x, w: jnp.sum(jnp.sin(conv(x, w) / 4))


def gradient_of(conv):
    return jax.grad(loss_of(conv), (0, 1))


def penalised(function):
    return lambda x, w: sum(jnp.sum(each**2) for each in function(x, w))


def scanned(conv):
    def total(x, w):
        def step(carry, scale):
            return carry + loss_of(conv)(x * scale, w), None

        return lax.scan(step, 0.0, jnp.arange(3.0))[0]

    return jax.grad(total, (0, 1))


def third_order(conv):
    return jax.grad(penalised(jax.grad(penalised(gradient_of(conv)), (0, 1))), (0, 1))


TRANSFORMATIONS = {
    "jvp": lambda conv: lambda x, w: jax.jvp(conv, (x, w), (x * x, w * w)),
    "grad": gradient_of,
    "third_order": third_order,
    "hessian": lambda conv: jax.hessian(loss_of(conv), 1),
    "transpose": lambda conv: (
        lambda x, w: jax.linear_transpose(lambda x: conv(x, w), x)(conv(x, w))
    ),
    "remat": lambda conv: gradient_of(jax.checkpoint(conv)),
    "scan": scanned,
    "per_example": lambda conv: lambda x, w: jax.vmap(gradient_of(conv), (0, None))(x[:, None], w),
}


def expected_of(function, *operands):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*operands)


def assert_close(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        assert relative_error(got, wanted) < 1e-5


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_jit(name):
    transform = TRANSFORMATIONS[name]
    lowered = jax.jit(transform(ours)).lower(X, W)
    assert "stablehlo.convolution" not in lowered.as_text()
    assert_close(lowered.compile()(X, W), expected_of(transform(theirs), X, W))


@pytest.mark.parametrize("name", ["jvp", "grad", "remat", "per_example"])
def test_eagerly(name):
    transform = TRANSFORMATIONS[name]
    assert_close(transform(ours)(X, W), expected_of(transform(theirs), X, W))


def test_with_jit_disabled():
    with jax.disable_jit():
        result = ours(X, W)
    assert_close(result, expected_of(theirs, X, W))


def test_debug_nans_names_the_primitive():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="jaxdnn_conv_fprop"):
        ours(X * np.nan, W)


@pytest.mark.parametrize("groups_on_w_input", [False, True])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 2), (3, 0)])
@pytest.mark.parametrize("role", Role)
def test_vmap_folds_into_one_call(role, in_axes, groups_on_w_input):
    conv = dataclasses.replace(CONV, groups_on_w_input=groups_on_w_input)
    problem = ConvProblem(role, conv, F32, F32)
    draws = [random_operands(problem, seed) for seed in range(3)]
    columns = [
        [draw[i] if axis is not None else draws[0][i] for draw in draws]
        for i, axis in enumerate(in_axes)
    ]
    operands = [
        column[0] if axis is None else np.stack(column, axis)
        for column, axis in zip(columns, in_axes, strict=True)
    ]
    mapped = jax.vmap(functools.partial(convolve, problem, engine="native"), in_axes)
    primitives = [equation.primitive for equation in jax.make_jaxpr(mapped)(*operands).eqns]
    assert primitives.count(PRIMITIVES[role]) == 1
    expected = [conv_reference(conv, role, *pair) for pair in zip(*columns, strict=True)]
    assert relative_error(expected_of(mapped, *operands), np.stack(expected)) < 3e-6


def test_vmap_over_nothing():
    result = jax.vmap(ours)(X[None][:0], W[None][:0])
    assert result.shape == (0, *jax.eval_shape(theirs, X, W).shape)


def test_an_empty_batch_has_a_zero_gradient():
    dx, dw = jax.jit(gradient_of(ours))(X[:0], W)
    assert dx.shape == X[:0].shape
    np.testing.assert_array_equal(dw, np.zeros_like(W), strict=True)


def test_operands_must_fit_the_problem():
    with pytest.raises(TypeError, match=r"takes operands .*\(4, 5, 4, 4\).* got .*\(1, 5, 4, 4\)"):
        convolve(ConvProblem(Role.FPROP, CONV, F32, F32), X[:1], W)


def mesh_of(axis_type):
    devices = jax.devices("cpu")[:2]
    if len(devices) < 2:
        pytest.skip("needs two CPU devices")
    return jax.make_mesh((2,), ("data",), (axis_type,), devices=devices)


def placed(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def test_shard_map():
    mesh = mesh_of(AxisType.Auto)
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    result = jax.jit(gradient_of(sharded))(placed(mesh, X, "data"), placed(mesh, W))
    assert_close(result, expected_of(gradient_of(theirs), X, W))


def test_automatic_sharding():
    mesh = mesh_of(AxisType.Auto)
    result = jax.jit(gradient_of(ours))(placed(mesh, X, "data"), placed(mesh, W))
    assert_close(result, expected_of(gradient_of(theirs), X, W))


@pytest.mark.parametrize("name", ["grad", "third_order", "per_example"])
def test_explicit_batch_sharding_gathers_nothing(name):
    mesh, transform = mesh_of(AxisType.Explicit), TRANSFORMATIONS[name]
    with jax.set_mesh(mesh):
        operands = placed(mesh, X, "data"), placed(mesh, W)
        program = jax.jit(transform(ours)).lower(*operands).compile()
        result = program(*operands)
    assert "all-gather" not in program.as_text()
    assert result[0].sharding.spec[0] == "data"
    assert_close(result, expected_of(transform(theirs), X, W))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_over_an_explicitly_sharded_axis(in_axes, groups):
    mesh, single = mesh_of(AxisType.Explicit), (X[..., : 2 * groups], W)
    operands = [
        a if axis is None else np.stack([a, a * a]) for a, axis in zip(single, in_axes, strict=True)
    ]

    def mapped(conv):
        return jax.vmap(gradient_of(functools.partial(conv, feature_group_count=groups)), in_axes)

    with jax.set_mesh(mesh):
        sharded = [placed(mesh, a, "data" if a.ndim == 5 else None) for a in operands]
        result = jax.jit(mapped(ours))(*sharded)
    assert [each.sharding.spec[0] for each in result] == ["data", "data"]
    assert_close(result, expected_of(mapped(theirs), *operands))


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_sharding"),
    [
        ((), (), None),
        ((None, None, "data"), (), None),
        (("data",), (), P()),
        ((), (None, None, None, "data"), P(None, None, None, "data")),
    ],
)
def test_explicit_sharding_gives_the_type_that_lax_does(x_spec, w_spec, out_sharding):
    mesh = mesh_of(AxisType.Explicit)
    conv = functools.partial(ours, out_sharding=out_sharding)
    with jax.set_mesh(mesh):
        operands = placed(mesh, X, *x_spec), placed(mesh, W, *w_spec)
        types = jax.make_jaxpr(functools.partial(theirs, out_sharding=out_sharding))(*operands)
        assert [jax.typeof(conv(*operands))] == types.out_avals
        result = jax.jit(gradient_of(conv))(*operands)
    assert_close(result, expected_of(gradient_of(theirs), X, W))
