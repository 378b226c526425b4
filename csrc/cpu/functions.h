// The functions of pointwise programs that take more than an instruction. Those that activations
// use are vectorised, to within a few units in the last place; the C library does the others.
#pragma once

#include <math.h>

#include "csrc/cpu/vector.h"

namespace jaxdnn::cpu {
namespace {

JAXDNN_INLINE Vector magnitude(Vector x) { return (Vector)((Words)x & 0x7fffffff); }

JAXDNN_INLINE Vector with_sign_of(Vector x, Vector positive) {
  return (Vector)(((Words)x & 0x80000000) | (Words)positive);
}

// A NaN in either argument is the result.
JAXDNN_INLINE Vector maximum(Vector a, Vector b) {
  return (Vector)((Ints)(b > a ? b : a) | (b != b));
}
JAXDNN_INLINE Vector minimum(Vector a, Vector b) {
  return (Vector)((Ints)(b < a ? b : a) | (b != b));
}

// The highest power's coefficient comes first.
template <class... Floats>
JAXDNN_INLINE Vector polynomial(Vector x, float first, Floats... others) {
  Vector sum = splat(first);
  ((sum = sum * x + others), ...);
  return sum;
}

constexpr float kLn2High = 0.693359375f,
                kLn2Low = -2.12194440e-4f;  // multiples of the first are exact

// exp(x) - 1 by its series, for |x| up to about ln(2) / 2.
JAXDNN_INLINE Vector small_expm1(Vector x) {
  return x + x * x * polynomial(x, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f);
}

JAXDNN_INLINE Vector exponential(Vector x) {
  x = minimum(maximum(x, splat(-104)), splat(89));
  const Vector integers = splat(0x1.8p23f), shifted = x * 1.44269504f + integers;
  const Vector n = shifted - integers;
  // In two factors, since the power of two itself may be out of range.
  const Ints power = (Ints)((Words)shifted - (Words)integers), half = power >> 1;
  return (1.f + small_expm1(x - n * kLn2High - n * kLn2Low)) * (Vector)((Words)(half + 127) << 23) *
         (Vector)((Words)(power - half + 127) << 23);
}

JAXDNN_INLINE Vector exponential_less_one(Vector x) {
  return magnitude(x) < 0.35f ? small_expm1(x) : exponential(x) - 1.f;
}

JAXDNN_INLINE Vector logistic(Vector x) { return 1.f / (1.f + exponential(-x)); }

JAXDNN_INLINE Vector hyperbolic_tangent(Vector x) {
  const Vector e = exponential_less_one(minimum(2.f * magnitude(x), splat(40)));
  return with_sign_of(x, e / (e + 2.f));
}

// x is 2^n m with m near 1, and log(m) is twice the inverse tanh of (m - 1) / (m + 1).
JAXDNN_INLINE Vector logarithm(Vector x) {
  const Ints n = (Ints)((Words)x - (Words)splat(0.70710678f)) >> 23;
  const Vector m = (Vector)((Words)x - ((Words)n << 23)), s = (m - 1.f) / (m + 1.f);
  const Vector power = __builtin_convertvector(n, Vector), infinity = splat(__builtin_inff());
  const Vector rest = s * polynomial(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f);
  const Vector finite = power * kLn2High + (power * kLn2Low + rest);
  return x > 0.f ? (x < infinity ? finite : x) : x == 0.f ? -infinity : splat(__builtin_nanf(""));
}

// The last term makes up for what rounding took from 1 + x.
JAXDNN_INLINE Vector logarithm_of_one_plus(Vector x) {
  const Vector sum = 1.f + x, lost = (x - (sum - 1.f)) / sum;
  return logarithm(sum) + (lost == lost ? lost : Vector{});
}

// erfc(a) exp(a^2) / t is smooth in t = 1 / (1 + a / 2). The polynomial is a Chebyshev fit of it.
JAXDNN_INLINE Vector complementary_error_function(Vector x) {
  const Vector a = minimum(magnitude(x), splat(11)), t = 2.f / (2.f + a);
  const Vector scaled = t * polynomial(t - 0.5f, 0.0376009537f, -0.013823661f, -0.0759794249f,
                                       0.053692127f, 0.0979648695f, -0.103650515f, -0.172041755f,
                                       0.145768294f, 0.558943444f, 0.687160687f, 0.510791355f);
  // The square of `high` is exact, which the exponential's accuracy needs.
  const Vector high = (Vector)((Words)a & 0xfffff000);
  const Vector tail =
      exponential(-high * high) * (1.f + small_expm1((high - a) * (high + a))) * scaled;
  return x < 0.f ? 2.f - tail : tail;
}

JAXDNN_INLINE Vector error_function(Vector x) {
  const Vector a = magnitude(x);
  const Vector series = 1.12837917f * a *
                        polynomial(a * a, -1.f / 75600, 1.f / 9360, -1.f / 1320, 1.f / 216,
                                   -1.f / 42, 0.1f, -1.f / 3, 1.f);
  return with_sign_of(x, a < 0.7f ? series : 1.f - complementary_error_function(a));
}

JAXDNN_INLINE Vector square_root(Vector x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

template <class T>
JAXDNN_INLINE Vector rounded_to(Vector x) {
  T narrow[kLanes];
  store(narrow, x);
  return load(narrow);
}

// x = operation(x, y) for `count` floats, a whole number of vectors. Most take no y.
__attribute__((noinline)) void apply_function(Operation operation, float* x, const float* y,
                                              Index count) {
  const auto vectors = [&](auto function) {
    for (Index i = 0; i < count; i += kLanes) store(x + i, function(load(x + i)));
  };
  const auto floats = [&](float (*function)(float)) {
    for (Index i = 0; i < count; ++i) x[i] = function(x[i]);
  };
  const auto pairs = [&](float (*function)(float, float)) {
    for (Index i = 0; i < count; ++i) x[i] = function(x[i], y[i]);
  };
  switch (operation) {
    case Operation::kSign:
      return vectors([](Vector v) { return v > 0.f ? splat(1) : v < 0.f ? splat(-1) : v; });
    case Operation::kIsFinite:
      return vectors(
          [](Vector v) { return magnitude(v) < __builtin_inff() ? splat(1) : Vector{}; });
    case Operation::kRoundBfloat16:
      return vectors([](Vector v) { return rounded_to<BFloat16>(v); });
    case Operation::kRoundFloat16:
      return vectors([](Vector v) { return rounded_to<Float16>(v); });
    case Operation::kSqrt:
      return vectors([](Vector v) { return square_root(v); });
    case Operation::kRsqrt:
      return vectors([](Vector v) { return 1.f / square_root(v); });
    case Operation::kExp:
      return vectors([](Vector v) { return exponential(v); });
    case Operation::kExpm1:
      return vectors([](Vector v) { return exponential_less_one(v); });
    case Operation::kLogistic:
      return vectors([](Vector v) { return logistic(v); });
    case Operation::kTanh:
      return vectors([](Vector v) { return hyperbolic_tangent(v); });
    case Operation::kLog:
      return vectors([](Vector v) { return logarithm(v); });
    case Operation::kLog1p:
      return vectors([](Vector v) { return logarithm_of_one_plus(v); });
    case Operation::kErf:
      return vectors([](Vector v) { return error_function(v); });
    case Operation::kErfc:
      return vectors([](Vector v) { return complementary_error_function(v); });
    case Operation::kExp2:
      return floats(exp2f);
    case Operation::kCbrt:
      return floats(cbrtf);
    case Operation::kFloor:
      return floats(floorf);
    case Operation::kCeil:
      return floats(ceilf);
    case Operation::kSin:
      return floats(sinf);
    case Operation::kCos:
      return floats(cosf);
    case Operation::kTan:
      return floats(tanf);
    case Operation::kAsin:
      return floats(asinf);
    case Operation::kAcos:
      return floats(acosf);
    case Operation::kAtan:
      return floats(atanf);
    case Operation::kSinh:
      return floats(sinhf);
    case Operation::kCosh:
      return floats(coshf);
    case Operation::kAsinh:
      return floats(asinhf);
    case Operation::kAcosh:
      return floats(acoshf);
    case Operation::kAtanh:
      return floats(atanhf);
    case Operation::kRoundAway:
      return floats(roundf);
    case Operation::kRoundEven:
      return floats(rintf);
    case Operation::kRem:
      return pairs(fmodf);
    case Operation::kPow:
      return pairs(powf);
    case Operation::kAtan2:
      return pairs(atan2f);
    default:
      return;  // the interpreter's own
  }
}

}  // namespace
}  // namespace jaxdnn::cpu
