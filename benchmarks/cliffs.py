"""Times the cases in which stock JAX falls far behind, written as its users write them."""

import argparse
import collections
import fnmatch
import functools
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxdnn
from benchmarks import kernel_profile, timing
from benchmarks.layer import Shape
from jaxdnn.testing import error_bound
from jaxdnn.tuning import data

VARIANTS = ("drop-in", "fuse", "stock")


class Library(NamedTuple):
    conv: Callable[..., jax.Array]
    batch_norm: Callable[..., Any]


def _stock_batch_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, ...]:
    wide, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
    mean = wide.mean(axes)
    var = jnp.square(wide).mean(axes) - jnp.square(mean)
    factor = lax.rsqrt(var + 1e-5) * scale.astype(jnp.float32)
    return ((wide - mean) * factor + bias.astype(jnp.float32)).astype(x.dtype), mean, var


STOCK = Library(lax.conv_general_dilated, _stock_batch_norm)


def _conv(
    library: Library,
    x: jax.Array,
    w: jax.Array,
    stride: int = 1,
    up: int = 1,
    dilation: int = 1,
    pad: int | None = None,
) -> jax.Array:
    rank = x.ndim - 2
    axes = "DHW"[-rank:]
    return library.conv(
        x,
        w,
        (stride,) * rank,
        "SAME" if pad is None else [(pad, pad)] * rank,
        lhs_dilation=(up,) * rank,
        rhs_dilation=(dilation,) * rank,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1] // w.shape[-2],
    )


def _layer(**options: Any) -> Callable[..., jax.Array]:
    return functools.partial(_conv, **options)


def _ensemble(library: Library, x: jax.Array, w: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(_conv, library))(x, w)


def _batch_norm_relu(library: Library, x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return jax.nn.relu(library.batch_norm(x, scale, bias)[0])


def _both_ways(forward: Callable[..., jax.Array], dy: jax.Array, *inputs: jax.Array) -> Any:
    y, backward = jax.vjp(forward, *inputs)
    return y, *backward(dy)


def _per_example(forward: Callable[..., jax.Array], dy: jax.Array, x: jax.Array, w: Any) -> Any:
    def gradient(dy: jax.Array, x: jax.Array) -> jax.Array:
        return jax.vjp(lambda w: forward(x[None], w), w)[1](dy[None])[0]

    return (jax.vmap(gradient)(dy, x),)


class Cliff(NamedTuple):
    name: str
    recorded_us: float  # stock JAX 0.11.2 on an H100 SXM
    forward: Callable[..., jax.Array]
    shapes: tuple[Shape, ...]
    dtype: Any = jnp.bfloat16
    passes: Callable[..., Any] = _both_ways

    def function(self, variant: str, engine: str | None = None) -> Callable[..., Any]:
        """Takes the cotangent and then the inputs."""
        conv = functools.partial(jaxdnn.conv_general_dilated, engine=engine)
        batch_norm = functools.partial(jaxdnn.batch_norm, engine=engine)
        # `fuse` finds convolutions itself, but takes a norm that is far from any only by name.
        libraries = [Library(conv, batch_norm), Library(STOCK.conv, batch_norm), STOCK]
        library = libraries[VARIANTS.index(variant)]
        function = functools.partial(self.passes, functools.partial(self.forward, library))
        return jaxdnn.fuse(function, engine=engine) if variant == "fuse" else function

    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        inputs = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]
        return [jax.eval_shape(functools.partial(self.forward, STOCK), *inputs), *inputs]

    def shrunk(self) -> "Cliff":
        x, *rest = self.shapes
        limit = 16 if len(x) < 5 else 4
        return self._replace(
            shapes=((min(x[0], 10), *(min(size, limit) for size in x[1:-1]), x[-1]), *rest)
        )


CLIFFS = (
    Cliff("upsampling_3d", 464_331, _layer(up=2, pad=1), ((2, 64, 64, 64, 64), (2, 2, 2, 64, 32))),
    Cliff("upsampling_2d", 935, _layer(up=2, pad=2), ((64, 32, 32, 256), (4, 4, 256, 128))),
    Cliff("upsampling_1d", 2360, _layer(up=8, pad=11), ((16, 1024, 256), (16, 256, 128))),
    Cliff("patch_embedding", 12_491, _layer(stride=16), ((128, 224, 224, 3), (16, 16, 3, 768))),
    Cliff(
        "dilated_depthwise", 28_360, _layer(dilation=8), ((32, 1024, 512), (5, 1, 512)), "float32"
    ),
    Cliff("ensemble", 4737, _ensemble, ((10, 256, 32, 32, 48), (10, 3, 3, 48, 48))),
    Cliff("per_example", 3086, _conv, ((256, 32, 32, 64), (3, 3, 64, 64)), passes=_per_example),
    Cliff("batchnorm_relu", 1400, _batch_norm_relu, ((256, 56, 56, 256), (256,), (256,))),
)


def compile_cliff(cliff: Cliff, variant: str, engine: str | None) -> tuple[Any, str]:
    """The program, and the kernels of ours that it holds."""
    lowered = jax.jit(cliff.function(variant, engine)).lower(*cliff.arguments())
    text = lowered.as_text()
    if variant != "stock" and "stablehlo.convolution" in text:
        raise RuntimeError("the program runs XLA's convolution, not a jaxdnn kernel")
    kernels = " ".join(re.findall(r'kernels = "([^"]*)"', text))
    names = re.findall(r"jaxdnn_(\w+?)_(?:fprop|dgrad|wgrad|map)_(?:b?float|\d)", kernels)
    counts = collections.Counter(names or re.findall(r"custom_call @(jaxdnn\w*)", text))
    return lowered.compile(), " ".join(
        f"{name}*{n}".removesuffix("*1") for name, n in counts.items()
    )


def compile_inputs(cliff: Cliff) -> Any:
    def draw() -> list[jax.Array]:
        operands = (data.Operand(each.shape, each.dtype, 2**16) for each in cliff.arguments())
        return [
            data.draw(each.shape, each.dtype, *map(jnp.asarray, each.arguments(seed)))
            for seed, each in enumerate(operands)
        ]

    return jax.jit(draw).lower().compile()


@jax.jit
def _distance(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(list(map(data.distance, actual, expected))).max()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    add = parser.add_argument
    add("--name", nargs="+", default=["*"], help="only names that match one of these patterns")
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:2], help="stock is slow")
    add("--engine", help="passed to jaxdnn")
    add("--check", action="store_true", help="compare each result with stock JAX's")
    add("--profile", action="store_true", help="list every kernel's time, XLA's too")
    add("--explain", metavar="ARCH", help="only print what would run on a device such as sm_90")
    add("--tiny", action="store_true", help="shrink every case, to try the command")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    cliffs = [
        cliff.shrunk() if options.tiny else cliff
        for cliff in CLIFFS
        if any(fnmatch.fnmatch(cliff.name, pattern) for pattern in options.name)
    ]
    if not cliffs:
        parser.error(f"The cases are {', '.join(cliff.name for cliff in CLIFFS)}.")
    rows = [(cliff, variant) for cliff in cliffs for variant in options.variants]
    if options.explain:
        for cliff, variant in rows:
            function = cliff.function(variant, options.engine)
            found = jaxdnn.explain(function, *cliff.arguments(), arch=options.explain)
            print(f"== {cliff.name}, {variant}\n{found}\n")
        return 0

    print(timing.describe_device(), flush=True)
    with ThreadPoolExecutor(timing.JOBS) as pool:
        needed = dict.fromkeys([*rows, *[(cliff, "stock") for cliff in cliffs] * options.check])
        programs = {(c, v): pool.submit(compile_cliff, c, v, options.engine) for c, v in needed}
        draws = {cliff: pool.submit(compile_inputs, cliff) for cliff in cliffs}
    inputs = functools.lru_cache(1)(lambda cliff: draws[cliff].result()())

    def call(cliff: Cliff, variant: str) -> Callable[[], Any]:
        return functools.partial(programs[cliff, variant].result()[0], *inputs(cliff))

    expected = functools.lru_cache(1)(lambda cliff: call(cliff, "stock")())

    def report_speed(cliff: Cliff, variant: str) -> None:
        microseconds = 1e6 * timing.seconds_per_call(call(cliff, variant))
        comparable = timing.on_h100() and not options.tiny
        ratio = f"{cliff.recorded_us / microseconds:.2f}" if comparable else "-"
        kernels = programs[cliff, variant].result()[1]
        print(f"{microseconds:10.1f}{cliff.recorded_us:15}{ratio:>9}  {kernels}")

    def report_check(cliff: Cliff, variant: str) -> None:
        distance = float(_distance(call(cliff, variant)(), expected(cliff)))
        if not distance <= 2 * error_bound(cliff.dtype, allow_tf32=True):
            raise ArithmeticError(f"it differs from stock JAX by {distance:.2g}")
        print(f"agrees with stock JAX to {distance:.2g}")

    def report_profile(cliff: Cliff, variant: str) -> None:
        print()
        kernel_profile.print_profile(call(cliff, variant), top=12)

    print(f"{'':28}        us  stock_h100_us speed-up  our kernels")
    failures = 0
    # Speed comes first, since the profiler leaves later launches slower.
    reports = [report_speed, *[report_check] * options.check, *[report_profile] * options.profile]
    for report in reports:
        for cliff, variant in rows:
            print(f"{cliff.name:19}{variant:9}", end="", flush=True)
            try:
                report(cliff, variant)
            except Exception as error:
                print(timing.describe_failure(error))
                failures += 1
            sys.stdout.flush()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
