"""`fuse` around and inside JAX's transformations. The fuser's plans are interpreted here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import jaxdnn
from jaxdnn import fuse
from jaxdnn.engines.device import H100
from jaxdnn.problems.conv import ConvProblem, Role
from tests.fusion_support import (
    assert_close,
    conv,
    interpreted_plans,
    kernels_of,
    normal,
    run,
    value_and_gradients,
)

X, W, B = (np.asarray(a) for a in normal(0, (2, 4, 4, 3), (3, 3, 3, 3), (3,)))


@pytest.fixture(scope="module")
def _lowered():
    with interpreted_plans(H100) as problems:
        yield problems


@pytest.fixture
def lowered(_lowered):
    _lowered.clear()
    return _lowered


def has_fused_convolution(problems):
    return any(isinstance(problem, ConvProblem) and problem.is_fused for problem in problems)


def layer(x, w, b):
    y = conv(x, w / 5) + b
    return jax.nn.silu(y - y.mean((0, 1, 2)))


def loss(x, w, b):
    return jnp.sin(layer(x, w, b)).sum()


def stacked(*arrays):
    return [jnp.stack([array, array * 0.5]) for array in arrays]


AROUND = {
    "grad": lambda f: jax.grad(f, (0, 1, 2)),
    "grad of one": lambda f: jax.grad(f, 2),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "hessian": lambda f: jax.hessian(f, 2),
    "grad of grad": lambda f: jax.grad(lambda *args: (jax.grad(f)(*args) ** 2).sum(), 1),
    "vmap": lambda f: lambda x, w, b: jax.vmap(f, (0, None, None))(*stacked(x), w, b),
    "ensemble": lambda f: lambda *args: jax.vmap(f)(*stacked(*args)),
    "vmap of grad": lambda f: (
        lambda x, w, b: jax.vmap(jax.grad(f, 1), (0, None, None))(*stacked(x), w, b)
    ),
    "remat": lambda f: jax.grad(jax.checkpoint(f), 1),
    "scan": lambda f: jax.grad(
        lambda x, w, b: lax.scan(lambda c, x: (c + f(x, w, b), ()), 0.0, *stacked(x))[0], 1
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_inside_a_transformation(name, lowered):
    transform = AROUND[name]
    assert_close(run(transform(fuse(loss)), X, W, B), run(transform(loss), X, W, B), 1e-4)
    assert any(isinstance(problem, ConvProblem) for problem in lowered)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 3 * tangents[0]))


@jax.custom_vjp
def reversed_gradient(x, w, b):
    return layer(x, w, b)


reversed_gradient.defvjp(
    lambda *args: (layer(*args), args),
    lambda args, dy: tuple(-each for each in jax.vjp(layer, *args)[1](dy)),
)

INSIDE = {
    "jit": jax.jit(layer),
    "remat": lambda x, w, b: jax.checkpoint(layer)(layer(x, w, b), w, b),
    "scan": lambda x, w, b: lax.scan(lambda x, b: (layer(x, w, b), x.sum()), x, *stacked(b)),
    "cond": lambda x, w, b: lax.cond(b[0] > 0, layer, lambda x, w, b: -layer(x, w, -b), x, w, b),
    "custom_jvp": lambda x, w, b: straight_through(layer(x, w, b)) * b,
    "custom_vjp": lambda x, w, b: reversed_gradient(x, w, b) * x,
    "stop_gradient": lambda x, w, b: layer(x, w, b) * lax.stop_gradient(layer(x, w, b)),
    "fuse": lambda x, w, b: jnp.tanh(fuse(layer)(x, w, b)),
    "drop-in": lambda x, w, b: jnp.tanh(
        jaxdnn.conv_transpose(x, w, (2, 2), "SAME", precision="highest") + b
    ),
    "dropout": lambda x, w, b: jnp.where(
        jax.random.bernoulli(jax.random.key(1), 0.5, x.shape), layer(x, w, b), 0
    ),
}


@pytest.mark.parametrize("name", INSIDE)
def test_sees_through(name, lowered):
    function = INSIDE[name]
    expected = run(value_and_gradients(function), X, W, B)
    for fused in (fuse(value_and_gradients(function)), value_and_gradients(fuse(function))):
        lowered.clear()
        assert_close(run(fused, X, W, B), expected)
        assert has_fused_convolution(lowered)
        left = jaxdnn.explain(fused, X, W, B, arch="sm_90").left_to_xla
        assert not [row for row in left if "conv" in row.operation.split("_")]


def test_while_loop_forward_mode(lowered):
    def looped(x, w, b):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w, b)), (0, x))[
            1
        ]

    def jvp(function):
        return run(lambda *args: jax.jvp(function, args, args), X, W, B)

    assert_close(jvp(fuse(looped)), jvp(looped))
    assert has_fused_convolution(lowered)


@pytest.mark.parametrize("outside", [True, False])
def test_remat_still_recomputes(outside):
    def count(wrap):
        def function(x, w):
            return wrap(lambda x, w: jnp.sin(conv(x, w)))(x, w).sum()

        step = (
            fuse(jax.value_and_grad(function, 1))
            if outside
            else jax.value_and_grad(fuse(function), 1)
        )
        return sum(getattr(each, "role", None) is Role.FPROP for each in kernels_of(step, X, W))

    assert (count(lambda f: f), count(jax.checkpoint)) == (1, 2)


def test_residuals_are_convolution_results_and_vectors():
    def block(x, w, b):
        return jax.nn.relu(layer(jax.nn.relu(layer(x, w, b)), w, b)).sum()

    def tensors(function):
        residuals = jax.tree.leaves(
            jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], X, W, B)
        )
        return sum(each.shape == X.shape for each in residuals)

    assert tensors(fuse(block)) == 3 < tensors(block)  # x, and one for each convolution


def test_linear_transpose(lowered):
    def linear(x):
        return conv(x * B, W) * 2

    assert_close(*(run(jax.linear_transpose(f, X), X) for f in (fuse(linear), linear)))


def test_integer_and_boolean_values_pass(lowered):
    def function(x, w, index):
        y = layer(x, w, B)
        return y[index].sum(), (y > 0, y.argmax(), index + 1)

    actual, expected = (
        run(jax.grad(f, 1, has_aux=True), X, W, 1) for f in (fuse(function), function)
    )
    assert_close(actual[0], expected[0])
    jax.tree.map(np.testing.assert_array_equal, actual[1], expected[1])


def test_vmap_keeps_its_axis_name_and_unmapped_results(lowered):
    def function(x):
        y = layer(x, W, B)
        mean = lax.pmean(y.mean((0, 1, 2)), "batch")
        return y - mean + lax.axis_index("batch"), mean

    def mapped(f):
        return run(jax.vmap(f, out_axes=(0, None), axis_name="batch"), *stacked(X))

    assert_close(mapped(fuse(function)), mapped(function))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["plain", "grad"])
def test_effects_happen_once_and_in_order(transform, lowered):
    seen = []

    def function(x):
        y = conv(x, W)
        jax.debug.callback(lambda _: seen.append("first"), jnp.tanh(y).sum(), ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return jnp.tanh(y + B).sum()

    run(transform(fuse(function)), X)
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_a_callback_result_is_not_needed_before_an_earlier_callback(lowered):
    seen = []

    def function(x):
        y = conv(x, W)
        io_callback(lambda _: seen.append("first"), None, y, ordered=True)
        return y + io_callback(lambda: seen.append("second") or B, B, ordered=True)

    assert_close(run(fuse(function), X), conv(X, W) + B)
    assert seen == ["first", "second"]


@pytest.mark.parametrize("outside", [True, False])
def test_checkify_finds_its_checks(outside, lowered):
    def function(x):
        y = layer(x, W, B)
        checkify.check(jnp.isfinite(y).all(), "not finite")
        return y

    checked = checkify.checkify(fuse(function)) if outside else fuse(checkify.checkify(function))
    checked = jax.jit(checked)
    assert checked(X)[0].get() is None
    assert "not finite" in checked(X * np.nan)[0].get()
    assert lowered


def test_mutable_references(lowered):
    def function(x, total):
        y = layer(x, W, B)
        scratch = jax.new_ref(y)
        scratch[0] += 1
        total[...] += y.max()
        return scratch[...]

    totals = [jax.new_ref(jnp.zeros(())) for _ in range(2)]
    assert_close(jax.jit(fuse(function))(X, totals[0]), jax.jit(function)(X, totals[1]))
    assert_close(totals[0][...], totals[1][...])
    assert lowered


def test_symbolic_shapes_are_left_to_xla():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 3"), X.dtype)
    exported = jax.export.export(jax.jit(fuse(lambda x: layer(x, W, B))), platforms=["cpu"])(x)
    assert_close(exported.call(X), layer(X, W, B), 1e-4)
    with pytest.raises(jaxdnn.UnsupportedError, match="static shapes"):
        jax.export.export(jax.jit(fuse(lambda x: layer(x, W, B), engine="native")))(x)


def mesh_of(axis_type):
    devices = jax.devices("cpu")[:2]
    if len(devices) < 2:
        pytest.skip("needs two CPU devices")
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=devices)


def synchronised(x, w, b):
    y, _, _ = jaxdnn.batch_norm(conv(x, w), b, b, axis_name="batch")
    return lax.psum(jnp.sin(jax.nn.relu(y)).sum(), "batch")


@pytest.mark.parametrize("where", ["body", "loss", "step"])
def test_shard_map(where, lowered):
    def at(place):
        return fuse if place == where else lambda f: f

    def whole(x, w, b):
        y = conv(x, w)
        y = (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5) * b + b
        return jnp.sin(jax.nn.relu(y)).sum()

    mesh, specs = mesh_of(jax.sharding.AxisType.Auto), (jax.P("batch"), jax.P(), jax.P())
    sharded = jax.shard_map(at("body")(synchronised), mesh=mesh, in_specs=specs, out_specs=jax.P())
    step = at("step")(jax.value_and_grad(at("loss")(sharded), (0, 1, 2)))
    assert_close(run(step, X, W, B), run(jax.value_and_grad(whole, (0, 1, 2)), X, W, B), 1e-4)
    assert has_fused_convolution(lowered)
    assert has_fused_convolution(kernels_of(step, X, W, B))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("outside", [True, False])
def test_sharded_arguments(axis_type, outside, lowered):
    step = fuse(jax.grad(loss, (0, 1))) if outside else jax.grad(fuse(loss), (0, 1))
    expected = run(jax.grad(loss, (0, 1)), X, W, B)
    with jax.set_mesh(mesh_of(getattr(jax.sharding.AxisType, axis_type))):
        x = jax.device_put(X, jax.P("batch"))
        assert_close(run(step, x, W, B), expected, 1e-4)
        assert has_fused_convolution(kernels_of(step, x, W, B))
