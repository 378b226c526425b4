"""jaxdnn.nn's layers against Flax's, loaded from Flax's checkpoints."""

import jax
import jax.numpy as jnp
import pytest

import jaxdnn
from tests.fusion_support import assert_close, kernels_of, normal

nnx = pytest.importorskip("flax.nnx")

(X,) = normal(0, (2, 6, 5, 8))
MASK = jnp.arange(5).reshape(5, 1) < 3

# The class, the constructor's arguments, and the call's keywords.
LAYERS = {
    "conv": ("Conv", (8, 4, (3, 3)), {"padding": "REFLECT", "feature_group_count": 2}, {}),
    "transpose": ("ConvTranspose", (8, 4, (3, 2), 2), {"transpose_kernel": True}, {}),
    "norm": ("BatchNorm", (8,), {"momentum": 0.5}, {}),
    "norm_of_axis_1": ("BatchNorm", (6,), {"axis": 1, "use_scale": False}, {}),
    "masked_norm": ("BatchNorm", (8,), {}, {"mask": MASK}),
}


@pytest.mark.parametrize(("kind", "args", "options", "keywords"), LAYERS.values(), ids=LAYERS)
def test_layers_match_flax(kind, args, options, keywords):
    stock = getattr(nnx, kind)(*args, **options, rngs=nnx.Rngs(0))
    ours = getattr(jaxdnn.nn, kind)(*args, **options, rngs=nnx.Rngs(1))
    checkpoint = jax.tree.map(lambda leaf: leaf + 0.25, nnx.state(stock))
    nnx.update(stock, checkpoint)
    nnx.update(ours, checkpoint)

    def loss(layer, x):
        return jnp.sin(layer(x, **keywords)).sum()

    step = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))
    with jax.default_matmul_precision("highest"):
        assert_close(step(ours, X), step(stock, X), 1e-4)
    assert_close(nnx.state(ours), nnx.state(stock))

    def forward(x):
        return loss(nnx.clone(ours), x)

    # `explain` plans any function as if it were fused, so the layer's own trace is checked too.
    assert "jaxdnn" in str(jax.make_jaxpr(forward)(X))
    assert kernels_of(forward, X)


def test_batch_norm_runs_eagerly_and_follows_eval():
    ours, stock = (kind(8, rngs=nnx.Rngs(0)) for kind in (jaxdnn.nn.BatchNorm, nnx.BatchNorm))
    assert_close(ours(X), stock(X))
    ours.eval()
    stock.eval()
    assert_close(jax.jit(lambda x: ours(x))(X), stock(X))
    assert_close(nnx.state(ours), nnx.state(stock))
