// The functions that generated expressions call, beyond the C library's.
#pragma once

#include "platform.cuh"

namespace jaxdnn {

DEVICE float logistic(float x) { return quick_reciprocal(1.f + expf(-x)); }

// Zeros and NaN are their own signs.
DEVICE float sign_of(float x) { return x > 0 ? 1.f : x < 0 ? -1.f : x; }

DEVICE bool is_finite(float x) { return (to_bits(x) & 0x7f800000u) != 0x7f800000u; }

}  // namespace jaxdnn
