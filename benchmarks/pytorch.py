"""A layer's passes in PyTorch at its best: cuDNN autotuned, and replayed from a CUDA graph."""

from collections.abc import Callable

import torch

from benchmarks import timing
from benchmarks.layer import Layer

torch.backends.cudnn.benchmark = True


def passes(layer: Layer, which: str, sets: int) -> Callable[[], list[object]]:
    """A function that runs the pass on each of some sets of inputs."""
    device = "cpu" if timing.on_cpu() else "cuda"
    dtype = getattr(torch, layer.dtype.name)
    # PyTorch has channels last only in 2D and 3D, so a 1D layer gets a height of one.
    ones, zeros = ((1,), (0,)) if len(layer.spatial) == 1 else ((), ())

    def draw(first: int, channels: int, size: tuple[int, ...]) -> torch.Tensor:
        if layer.channels_last:
            drawn = torch.randn(first, *ones, *size, channels, dtype=dtype, device=device)
            return drawn.movedim(-1, 1)
        return torch.randn(first, channels, *ones, *size, dtype=dtype, device=device)

    inputs = [
        (
            draw(layer.batch, layer.c_in, layer.spatial),
            draw(layer.c_out, layer.c_in // layer.groups, layer.filter),
            draw(layer.batch, layer.c_out, layer.out_spatial),
        )
        for _ in range(sets)
    ]
    stride, pad, dilation = ones + layer.stride, zeros + layer.pad, ones + layer.dilation
    geometry = (stride, pad, dilation, False, (0,) * len(stride), layer.groups)
    wanted = (which == "dgrad", which == "wgrad", False)

    def rotation() -> list[object]:
        aten = torch.ops.aten
        if which == "fprop":
            return [aten.convolution(x, w, None, *geometry) for x, w, _ in inputs]
        return [aten.convolution_backward(dy, x, w, None, *geometry, wanted) for x, w, dy in inputs]

    return rotation


def seconds_per_pass(layer: Layer, which: str, sets: int) -> float:
    rotation = passes(layer, which, sets)
    if timing.on_cpu():
        return timing.seconds_per_call(rotation, lambda _: None) / sets
    rotation()  # autotunes, which cannot be done during a capture
    graph = torch.cuda.CUDAGraph()
    # JAX's threads may call the driver meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        rotation()
    return timing.seconds_per_call(graph.replay, lambda _: torch.cuda.synchronize()) / sets
