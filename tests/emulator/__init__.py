"""Runs the portable GPU kernels, from their real source, on the host."""

import contextlib
import dataclasses
from unittest import mock

import jax

from jaxdnn.engines import device
from jaxdnn.runtime import compiler, launcher
from jaxdnn.runtime.gpu_call import Access
from tests.emulator.host import KernelFault, compile_for_host, run_on_host

__all__ = ["EMULATED_DEVICE", "KernelFault", "emulated_gpu", "run_on_host"]

# So few and slow cores that tiny problems are split and looped over as large ones are on a GPU.
EMULATED_DEVICE = dataclasses.replace(
    device.device_named("sm_80"),
    cores=2,
    bandwidth=2e9,
    fma_flops=4e10,
    matrix_flops=4e11,
    tuned=True,
)


@contextlib.contextmanager
def emulated_gpu():
    """Makes every JAX program use the GPU kernels. Yields the `GpuCall`s, as they are lowered."""
    calls = []

    def launch(call, operands):
        calls.append(call)
        compile_for_host(call)
        results = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in call.buffers_of(Access.RESULT)]
        return jax.pure_callback(lambda *arrays: run_on_host(call, arrays), results, *operands)

    with (
        mock.patch.object(device, "local_device", lambda platform: EMULATED_DEVICE),
        mock.patch.object(launcher, "launch", launch),
        mock.patch.object(compiler, "start", lambda source, arch: None),
    ):
        jax.clear_caches()
        try:
            yield calls
        finally:
            jax.clear_caches()
