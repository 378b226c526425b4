// The float32 vector of the instruction set being compiled for, and its conversions. Everything in
// the kernels' headers has internal linkage, so that no build can end up calling another's code.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <type_traits>
#include <utility>

#include "csrc/cpu/plan.h"

#define JAXDNN_INLINE inline __attribute__((always_inline))
#define JAXDNN_UNROLL _Pragma("GCC unroll 32")

namespace jaxdnn::cpu {
namespace {

#if defined(__AVX512F__) || defined(JAXDNN_EMULATE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Byte : uint8_t {};  // a boolean, or a small integer

JAXDNN_INLINE Index min(Index a, Index b) { return a < b ? a : b; }
JAXDNN_INLINE Index max(Index a, Index b) { return a < b ? b : a; }
JAXDNN_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
JAXDNN_INLINE bool within(Index i, Index size) { return uint64_t(i) < uint64_t(size); }

struct Range {
  Index first, count;
};

// Takes the next digit off a task's number: one of the pieces that `total` is cut into.
JAXDNN_INLINE Range take_piece(Index& task, Index total, Index piece) {
  const Index pieces = ceil_div(total, piece), first = task % pieces * piece;
  task /= pieces;
  return {first, min(piece, total - first)};
}

template <class T>
JAXDNN_INLINE T* region(const Worker& worker, Index offset) {
  return reinterpret_cast<T*>(worker.scratch + offset);
}

// Calls `body` with a value of the element type.
template <class Body>
JAXDNN_INLINE void with_type(Type type, Body body) {
  if (type == Type::kFloat32) return body(float{});
  if (type == Type::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// The same where the type may also be a byte.
template <class Body>
JAXDNN_INLINE void with_element(Type type, Body body) {
  type == Type::kByte ? body(Byte{}) : with_type(type, body);
}

JAXDNN_INLINE Vector splat(float value) { return value - Vector{}; }

template <int kFloats>
JAXDNN_INLINE void prefetch(const float* first) {
  JAXDNN_UNROLL
  for (int i = 0; i < kFloats; i += 16) __builtin_prefetch(first + i);
}

// Stops the compiler from loading a value again for each of its uses.
JAXDNN_INLINE void keep_in_register([[maybe_unused]] Vector& value) {
#if defined(__x86_64__) && !defined(JAXDNN_EMULATE_AVX512)
  asm("" : "+v"(value));
#endif
}

JAXDNN_INLINE Words select(Ints mask, Words yes, Words no) {
  return ((Words)mask & yes) | (~(Words)mask & no);
}

JAXDNN_INLINE Words load_shorts(const void* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // for which GCC would widen each half apart
  return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#else
  Shorts shorts;
  __builtin_memcpy(&shorts, from, sizeof shorts);
  return __builtin_convertvector(shorts, Words);
#endif
}

JAXDNN_INLINE void store_shorts(void* to, Words words) {
  const Shorts shorts = __builtin_convertvector(words, Shorts);
  __builtin_memcpy(to, &shorts, sizeof shorts);
}

typedef float UnalignedVector __attribute__((vector_size(4 * kLanes), aligned(4)));

JAXDNN_INLINE Vector load(const float* from) { return *(const UnalignedVector*)from; }
JAXDNN_INLINE void store(float* to, Vector value) { *(UnalignedVector*)to = value; }

JAXDNN_INLINE Vector load(const BFloat16* from) { return (Vector)(load_shorts(from) << 16); }

JAXDNN_INLINE void store(BFloat16* to, Vector value) {
  const Words bits = (Words)value;
  const Words nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  store_shorts(to, select(value != value, bits | 0x400000, nearest_even) >> 16);
}

#if defined(__AVX512F__)
JAXDNN_INLINE Vector load(const Float16* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
}
JAXDNN_INLINE void store(Float16* to, Vector value) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__)
JAXDNN_INLINE Vector load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
JAXDNN_INLINE void store(Float16* to, Vector value) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#else
// Neither float16 conversion passes through a float32 subnormal, which XLA's threads flush to zero.
constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

JAXDNN_INLINE Vector load(const Float16* from) {
  const Words bits = load_shorts(from), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kFloat16Rebias;
  const Vector subnormal = __builtin_convertvector((Ints)magnitude, Vector) * 0x1p-24f;
  const Words finite = select((Ints)magnitude < 0x400, (Words)subnormal, normal);
  const Words value = select((Ints)magnitude < 0x7c00, finite, normal + kFloat16Rebias);
  return (Vector)(value | (bits ^ magnitude) << 16);
}

JAXDNN_INLINE void store(Float16* to, Vector value) {
  const Words bits = (Words)value, magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - kFloat16Rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, the last place of a float32 is that of a subnormal float16.
  const Words subnormal = (Words)((Vector)magnitude + 0.5f) - (Words)splat(0.5f);
  const Words finite = select((Vector)magnitude < 0x1p-14f, subnormal, normal);
  const Words too_large = ((Words)(value != value) & 0x200) | 0x7c00;
  const Words rounded = select((Vector)magnitude < 0x1p16f, finite, too_large);
  store_shorts(to, rounded | (bits ^ magnitude) >> 16);
}
#endif

// GCC would convert bytes one by one for AVX2.
JAXDNN_INLINE Vector load(const Byte* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  Bytes bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(
      __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Ints), Vector);
#endif
}

JAXDNN_INLINE void store(Byte* to, Vector value) {
  const Ints ints = __builtin_convertvector(value, Ints);
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(ints, Shorts), Bytes);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

// The first `count` lanes, `stride` elements apart. The rest are zero.
template <class T>
JAXDNN_INLINE Vector load_lanes(const T* from, Index stride, Index count) {
  if (stride == 1 && count == kLanes) return load(from);
  T lanes[kLanes] = {};
  JAXDNN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) lanes[i] = from[i * stride];
  }
  return load(lanes);
}

template <class T>
JAXDNN_INLINE void store_lanes(T* to, Index stride, Index count, Vector value) {
  if (stride == 1 && count == kLanes) return store(to, value);
  T lanes[kLanes];
  store(lanes, value);
  JAXDNN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i * stride] = lanes[i];
  }
}

// Zeros take the place of the others.
JAXDNN_INLINE Vector first_lanes(Vector value, Index count) {
  if (count >= kLanes) return value;
  constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers) < float(count) ? value : Vector{};
}

template <class To, class From>
JAXDNN_INLINE To convert_one(From value) {
  if constexpr (std::is_same_v<From, To>) {
    return value;
  } else {
    To converted;
    store_lanes(&converted, 0, 1, load_lanes(&value, 0, 1));
    return converted;
  }
}

template <class From, class To>
JAXDNN_INLINE void convert(const From* from, To* to, Index count) {
  if (count < kLanes) {
    if constexpr (sizeof(From) == 4 && sizeof(To) == 4) {
      JAXDNN_UNROLL
      for (int i = 0; i < kLanes - 1; ++i) {
        if (i < count) to[i] = from[i];
      }
    } else {
      store_lanes(to, 1, count, load_lanes(from, 1, count));
    }
    return;
  }
  const Index last = count - kLanes;
  for (Index i = 0; i < last; i += kLanes) store(to + i, load(from + i));
  store(to + last, load(from + last));
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, int... kLane>
JAXDNN_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(kLane)...});
#endif
}

template <class Pick>
JAXDNN_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kOdd>
struct Unzip {
  static constexpr int lane(int i) { return 2 * i + kOdd; }
};

template <int kHigh>
struct Zip {
  static constexpr int lane(int i) { return i / 2 + i % 2 * kLanes + kHigh * kLanes / 2; }
};

template <int kDistance>
struct Swap {
  static constexpr int lane(int i) { return i ^ kDistance; }
};

// Transposes a kLanes x kCount matrix that lies row by row in the vectors, or with kBack undoes it.
template <bool kBack, int kCount>
JAXDNN_INLINE void transpose(Vector (&v)[kCount]) {
  constexpr int kHalf = kCount / 2;
  JAXDNN_UNROLL
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    Vector next[kCount];
    JAXDNN_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      if constexpr (kBack) {
        next[2 * i] = shuffle<Zip<0>>(v[i], v[i + kHalf]);
        next[2 * i + 1] = shuffle<Zip<1>>(v[i], v[i + kHalf]);
      } else {
        next[i] = shuffle<Unzip<0>>(v[2 * i], v[2 * i + 1]);
        next[i + kHalf] = shuffle<Unzip<1>>(v[2 * i], v[2 * i + 1]);
      }
    }
    JAXDNN_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = next[i];
  }
}

// Swaps the off-diagonal blocks of a pair of rows.
template <int kBlock, int kHigh>
struct Exchange {
  static constexpr int lane(int i) {
    return (i & kBlock ? kLanes + i - kBlock : i) + kHigh * kBlock;
  }
};

// Zips within each run of four lanes, which is one instruction everywhere.
template <int kHigh>
struct ZipFours {
  static constexpr int lane(int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes + kHigh * 2; }
};

template <int kBlock = 4>
JAXDNN_INLINE void exchange_blocks(Vector (&v)[kLanes]) {
  if constexpr (kBlock < kLanes) {
    JAXDNN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kBlock) continue;
      const Vector a = v[i], b = v[i + kBlock];
      v[i] = shuffle<Exchange<kBlock, 0>>(a, b);
      v[i + kBlock] = shuffle<Exchange<kBlock, 1>>(a, b);
    }
    exchange_blocks<2 * kBlock>(v);
  }
}

// What `transpose` does for a square, in half the instructions.
JAXDNN_INLINE void transpose_square(Vector (&v)[kLanes]) {
  JAXDNN_UNROLL
  for (int i = 0; i < 2 * kLanes; i += 4) {
    Vector* four = v + i % kLanes;
    const Vector a = four[0], b = four[1], c = four[2], d = four[3];
    four[0] = shuffle<ZipFours<0>>(a, c), four[1] = shuffle<ZipFours<1>>(a, c);
    four[2] = shuffle<ZipFours<0>>(b, d), four[3] = shuffle<ZipFours<1>>(b, d);
  }
  exchange_blocks(v);
}

// Every lane of the result holds the sum.
template <int kDistance = kLanes / 2>
JAXDNN_INLINE Vector sum_lanes(Vector value) {
  if constexpr (kDistance == 0) {
    return value;
  } else {
    return sum_lanes<kDistance / 2>(value + shuffle<Swap<kDistance>>(value, value));
  }
}

}  // namespace
}  // namespace jaxdnn::cpu
