"""matrix.cuh gives the same product however its operands are loaded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdnn.engines.device import default_device
from jaxdnn.runtime import compiler, launcher
from jaxdnn.runtime.gpu_call import Access, Buffer, GpuCall, Launch
from tests.emulator import run_on_host

SOURCE = """
#define JAXDNN_BUFFERS 2
#include "matrix.cuh"
using namespace jaxdnn;
extern "C" __global__ void kernel(const Buffers buffers) {
  using M = Matrix<Type::%s, %s>;
  constexpr int kSize = 4 / M::kPerWord, kBytes = 4 * 256 * kSize;
  u8* shared = shared_memory();
  for (int i = threadIdx.x * 16; i < kBytes; i += 32 * 16)
    copy_async<16>(shared + i, (u8*)buffers.at[0] + i, true);
  commit_copies();
  await_copies();
  sync_lanes();
  const auto at = [&](int matrix, int row, int column) {
    return shared + ((matrix * 16 + row) * 16 + column) * kSize;
  };
  M::C c[3];
  M::multiply_add(c[0], M::load_a([&](int m, int k) { return at(0, m, k); }),
                  M::load_b([&](int n, int k) { return at(1, n, k); }));
  M::multiply_add(c[1], M::load_a_transposed([&](int m, int k) { return at(2, k, m); }),
                  M::gather_b([&](int n, int k) { return *(u32*)at(1, n, k); }));
  M::multiply_add(c[2], M::gather_a([&](int m, int k) { return *(u32*)at(0, m, k); }),
                  M::load_b_transposed([&](int n, int k) { return at(3, k, n); }));
  for (int i = 0; i < 3 * 4; ++i)
    ((float*)buffers.at[1])[(i / 4 * 16 + M::row(i %% 4)) * 8 + M::column(i %% 4)] =
        c[i / 4].at[i %% 4];
}"""


@pytest.mark.parametrize("on_units", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_load_gives_the_product(dtype, on_units):
    dtype, device = jnp.dtype(dtype), default_device()
    a, b = np.random.default_rng(0).integers(1, 9, (2, 16, 16))
    # Truncation to TF32 would not bring these back to the integers.
    scale = 1 - 2**-14 if on_units else 1
    operands = (np.stack([a, b, a.T, b.T]) * scale).astype(dtype)
    buffers = (
        Buffer(Access.OPERAND, operands.shape, dtype, (0, 1, 2)),
        Buffer(Access.RESULT, (3, 16, 8), np.dtype(np.float32), (0, 1, 2)),
    )
    source = SOURCE % (dtype.name, str(on_units).lower())
    arch = device.arch if device.matrix_flops else "sm_80"
    call = GpuCall(source, arch, buffers, (Launch("kernel", 1, 32, operands.nbytes),))
    if device.matrix_flops:
        (products,) = jax.jit(lambda x: launcher.launch(call, [x]))(operands)
    else:
        assert compiler.binary(source, arch)
        (products,) = run_on_host(call, [operands])
    depth = 32 // dtype.itemsize
    np.testing.assert_array_equal(products, [a[:, :depth] @ b[:8, :depth].T] * 3)
