"""Seeded random networks of convolutions, pools, pointwise work and sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdnn
from tests.fusion_support import F32, conv

SMOOTH = (jnp.tanh, jax.nn.silu, jax.nn.gelu, jax.nn.softplus, jnp.sin, lambda x: x * x / 4)
KINKED = (
    *(jax.nn.relu, jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.elu, jax.nn.hard_swish),
    *(jnp.abs, lambda x: jnp.maximum(x, 0), lambda x: jnp.clip(x, -1, 1)),
)
LAYOUTS = ("NHWC", "NHWC", "NCHW", "CHWN")


class Network:
    """`Network(seed)(x, parameters)`. A `smooth` one's gradients do not jump with rounding."""

    def __init__(self, seed, dtype=F32, layers=8, smooth=False, widths=(1, 3, 4, 8)):
        self.seed, self.dtype, self.layers, self.smooth = seed, dtype, layers, smooth
        self.widths = widths

    def arguments(self):
        random = np.random.default_rng(self.seed)
        layout = random.choice(LAYOUTS)
        sizes = {"N": random.choice([1, 2, 3]), "H": 6, "W": random.choice([1, 6, 6, 7])}
        sizes["C"] = random.choice(self.widths)
        x = random.standard_normal([sizes[axis] for axis in layout]).astype(self.dtype)
        shapes = []
        jax.eval_shape(lambda x: self._run(x, lambda s: shapes.append(s) or jnp.ones(s)), x)
        return x, [random.standard_normal(shape).astype(F32) for shape in shapes]

    def __call__(self, x, parameters):
        remaining = iter(parameters)
        return self._run(x, lambda _: next(remaining))

    def _run(self, x, parameter):
        random = np.random.default_rng(self.seed)
        builder = _Builder(self, random, str(random.choice(LAYOUTS)), parameter, [x])
        steps = [builder.convolve] * 3 + [builder.activate, builder.combine, builder.normalise] * 2
        steps += [builder.scale, builder.pool, builder.gate, builder.observe, builder.rearrange]
        for step in [builder.convolve, *random.choice(steps, self.layers - 1)]:
            builder.values.append(step(builder.pick(builder.values[-2:])).astype(self.dtype))
        return [builder.values[-1], builder.pick(builder.values), *builder.observed]


class _Builder:
    def __init__(self, network, random, layout, parameter, values):
        self.network, self.random, self.layout = network, random, layout
        self.parameter, self.values, self.observed = parameter, values, []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def axes(self, names):
        return tuple(self.layout.index(name) for name in names)

    def along(self, x, names):
        shape = [
            size if name in names else 1 for name, size in zip(self.layout, x.shape, strict=True)
        ]
        return self.parameter(tuple(shape)).astype(self.pick([F32, x.dtype]))

    def convolve(self, x):
        channels, taps = x.shape[self.layout.index("C")], self.pick([1, 3])
        groups = self.pick([1, 1, 1, channels])
        out = channels if groups > 1 else self.pick([channels, *self.network.widths])
        w = self.parameter((taps, taps, channels // groups, out))
        w = (w / (taps * (channels // groups) ** 0.5)).astype(x.dtype)
        options = {"layout": (self.layout, "HWIO", self.layout), "feature_group_count": groups}
        if self.random.random() < 0.1:
            return conv(x, w, padding=[(1, 1)] * 2, lhs_dilation=(2, 1), **options)
        return conv(x, w, self.pick([1, 1, 1, 2]), **options)

    def activate(self, x):
        return self.pick(SMOOTH if self.network.smooth else SMOOTH + KINKED)(x)

    def scale(self, x):
        names = ["C", "C", "C", "NC", "N", "HW", "H", "NHW", ""]
        return x * self.along(x, self.pick(names)) + self.along(x, self.pick(names))

    def combine(self, x):
        other = self.pick([value for value in self.values if value.shape == x.shape])
        return self.pick([jnp.add, jnp.add, lambda a, b: a - b / 2, lambda a, b: a * jnp.tanh(b)])(
            x, other
        )

    def normalise(self, x):
        names = self.pick(["NHW", "NHW", "NHW", "HW", "C", "ours"])
        if names == "ours":
            scale, bias = (self.along(x, "C").ravel() for _ in range(2))
            y, *statistics = jaxdnn.batch_norm(x, scale, bias, axis=self.axes("C")[0], epsilon=0.5)
            self.observed += statistics
            return y
        axes, wide = self.axes(names), x.astype(F32)
        mean = wide.mean(axes, keepdims=True)
        var = self.pick(
            [wide.var(axes, keepdims=True), (wide**2).mean(axes, keepdims=True) - mean**2]
        )
        return (x - mean) * (lax.rsqrt(var + 0.5) * self.along(x, "C")) + self.along(x, "C")

    def pool(self, x):
        taps, stride = self.pick([(2, 2), (3, 2), (3, 1)])
        window, strides = (
            [n if axis in "HW" else 1 for axis in self.layout] for n in (taps, stride)
        )
        if self.network.smooth or self.random.random() < 0.4:
            return lax.reduce_window(x, 0.0, lax.add, window, strides, "SAME") / taps**2
        identity, choose = self.pick([(-np.inf, lax.max), (np.inf, lax.min)])
        return lax.reduce_window(x, identity, choose, window, strides, "SAME")

    def gate(self, x):
        return x * jax.nn.sigmoid(x.mean(self.axes("HW"), keepdims=True))

    def observe(self, x):
        self.observed.append((x * x).mean(self.axes(self.pick(["NHW", "NHWC", "HW", "N"]))))
        return x

    def rearrange(self, x):
        h, w, c = self.axes("HWC")
        if x.shape[h] == x.shape[w]:
            return jnp.tanh(x) + jnp.swapaxes(x * 2, h, w)
        return self.pick([jnp.concatenate([x, -x], c), jnp.flip(x, h)])
