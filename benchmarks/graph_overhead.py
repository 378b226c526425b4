"""Times conv + bias + ReLU as a graph and through `fuse`, and the building of a large graph."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdnn
from benchmarks import timing

NODES = 200
_ALTERNATIONS = 3  # a GPU's clock drifts, so the two take turns


def build_chain(nodes: int, dim: list[int], dtype: Any) -> jaxdnn.Graph:
    """Conv, bias and ReLU, over and over."""
    g = jaxdnn.Graph(io_data_type=dtype)
    y, channels = g.tensor(dim, layout="NHWC"), dim[1]
    for index in range(nodes):
        if index % 3 == 0:
            y = g.conv_fprop(y, g.tensor([channels, channels, 3, 3], layout="NHWC"), padding=1)
        elif index % 3 == 1:
            y = g.bias(y, g.tensor([1, channels, 1, 1]))
        else:
            y = g.relu(y)
    y.set_output(True)
    return g.build()


def conv_bias_relu(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    numbers = ("NHWC", "OHWI", "NHWC")
    return jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers) + b)


def compare(dim: list[int], dtype: Any) -> None:
    graph = build_chain(3, dim, dtype)
    x, w, _ = graph.inputs
    count = timing.input_sets(2 * x.get_volume() * x.dtype.itemsize)
    keys = iter(jax.random.split(jax.random.key(0), 3 * count))
    shapes = x.shape, w.shape, (dim[1],)
    sets = [[jax.random.normal(next(keys), shape, dtype) for shape in shapes] for _ in range(count)]

    def over_sets(function: Callable[..., jax.Array]) -> Callable[[], Any]:
        return functools.partial(jax.jit(lambda sets: [function(*each) for each in sets]), sets)

    fused = jax.jit(jaxdnn.fuse(conv_bias_relu))
    ours, theirs = (np.asarray(f(*sets[0]), np.float32) for f in (graph, fused))
    if not np.linalg.norm(ours - theirs) <= 1e-2 * np.linalg.norm(theirs):
        raise SystemExit("The graph's result differs from that of fuse.")
    ways = {
        "inside jit": (count, over_sets(graph), over_sets(fused)),
        "called from Python": (1, lambda: graph(*sets[0]), lambda: fused(*sets[0])),
    }
    for way, (runs, *calls) in ways.items():
        rounds = [[timing.seconds_per_call(call) for call in calls] for _ in range(_ALTERNATIONS)]
        as_graph, as_fuse = np.median(rounds, axis=0) / runs * 1e6
        print(
            f"  {way}: graph {as_graph:.1f} us, fuse {as_fuse:.1f} us, "
            f"overhead {as_graph / as_fuse - 1:+.1%}"
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small layer, to try the command")
    tiny = parser.parse_args(arguments).tiny
    dim = [2, 8, 8, 8] if tiny else [8 if timing.on_cpu() else 256, 64, 56, 56]
    dtype = np.dtype(jnp.float32 if timing.on_cpu() else jnp.bfloat16)
    print(timing.describe_device())

    seconds = []
    for _ in range(timing.ROUNDS):
        start = time.perf_counter()
        build_chain(NODES, dim, dtype)
        seconds.append(time.perf_counter() - start)
    print(
        f"Declaring and building {NODES} nodes: {seconds[0] * 1e3:.1f} ms the first time, "
        f"median {statistics.median(seconds) * 1e3:.1f} ms"
    )
    print(f"3x3 conv + bias + ReLU on dim {dim}, {dtype.name}, channels last:")
    compare(dim, dtype)


if __name__ == "__main__":
    main()
