// The functions that generated expressions call, beyond the C library's.
#pragma once

#include "platform.cuh"

namespace jaxdnn {

// The compiler may not merge this product into an addition. A value that two kernels compute must
// have the same bits in both, so only the program decides where there is an fma.
DEVICE float product(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(a, b);
#else
#if defined(__clang__)
#pragma clang fp contract(off)
#endif
  return a * b;
#endif
}

DEVICE float logistic(float x) {
#if defined(__CUDA_ARCH__)
  return __fdividef(1.f, 1.f + expf(-x));
#else
  return 1.f / (1.f + expf(-x));
#endif
}

DEVICE float inverse_sqrt(float x) {
#if defined(__CUDA_ARCH__)
  return rsqrtf(x);
#else
  return 1.f / sqrtf(x);
#endif
}

// Zeros and NaN are their own signs.
DEVICE float sign_of(float x) { return x > 0 ? 1.f : x < 0 ? -1.f : x; }

DEVICE bool is_finite(float x) { return (to_bits(x) & 0x7f800000u) != 0x7f800000u; }

}  // namespace jaxdnn
