// Warpgroup matrix products, with both operands in swizzled boxes of shared memory.
//
// Of the 64 x kWidth result, a thread holds sums[4 * j + 2 * i + e] at row
// 16 * warp + 8 * i + lane / 4 and column 8 * j + 2 * (lane % 4) + e.
#pragma once

#include "sm90/async.cuh"

namespace jaxdnn::sm90 {

constexpr int kProductRows = 64;
constexpr int kProductDepthBytes = 32;

// An operand. Plain: a box's rows are the matrix's rows or columns, and the sum runs along each.
// Transposed (16-bit types only): the sum runs across rows, and each 64 columns are a box of their
// own, `box_bytes` after the last. The swizzle works on addresses, so an operand may start at any
// row.
template <bool kTransposed>
struct Matrix {
  u32 low_word;

  DEVICE Matrix(u32 address, u32 box_bytes = 16) : low_word(address / 16 | box_bytes / 16 << 16) {}

  // The descriptor of the operand of the given product along the sum.
  DEVICE u64 slice(int product) const {
    constexpr u32 kStepBytes = kTransposed ? 16 * kRowBytes : kProductDepthBytes;
    constexpr u64 kSwizzleMode = 1ull << 62, kBlockStride = u64(kSwizzleBytes / 16) << 32;
    return kSwizzleMode | kBlockStride | (low_word + product * kStepBytes / 16);
  }
};

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kLeftRunning>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeftRunning) : "memory");
}

// Inline assembly cannot loop over registers, so each width extends the lists of the one before.
// clang-format off
#define JAXDNN_NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define JAXDNN_NAMES_32 JAXDNN_NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define JAXDNN_NAMES_48 JAXDNN_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define JAXDNN_NAMES_64 JAXDNN_NAMES_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define JAXDNN_NAMES_80 JAXDNN_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define JAXDNN_NAMES_96 JAXDNN_NAMES_80 ", %42, %43, %44, %45, %46, %47, %48, %49"
#define JAXDNN_NAMES_112 JAXDNN_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57"
#define JAXDNN_NAMES_128 JAXDNN_NAMES_112 ", %58, %59, %60, %61, %62, %63, %64, %65"
#define JAXDNN_NAMES_144 JAXDNN_NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73"
#define JAXDNN_NAMES_160 JAXDNN_NAMES_144 ", %74, %75, %76, %77, %78, %79, %80, %81"
#define JAXDNN_NAMES_176 JAXDNN_NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89"
#define JAXDNN_NAMES_192 JAXDNN_NAMES_176 ", %90, %91, %92, %93, %94, %95, %96, %97"
#define JAXDNN_NAMES_208 JAXDNN_NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105"
#define JAXDNN_NAMES_224 JAXDNN_NAMES_208 ", %106, %107, %108, %109, %110, %111, %112, %113"
#define JAXDNN_NAMES_240 JAXDNN_NAMES_224 ", %114, %115, %116, %117, %118, %119, %120, %121"
#define JAXDNN_NAMES_256 JAXDNN_NAMES_240 ", %122, %123, %124, %125, %126, %127, %128, %129"
#define JAXDNN_EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                        "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define JAXDNN_SUMS_16 JAXDNN_EIGHT(0)
#define JAXDNN_SUMS_32 JAXDNN_SUMS_16, JAXDNN_EIGHT(8)
#define JAXDNN_SUMS_48 JAXDNN_SUMS_32, JAXDNN_EIGHT(16)
#define JAXDNN_SUMS_64 JAXDNN_SUMS_48, JAXDNN_EIGHT(24)
#define JAXDNN_SUMS_80 JAXDNN_SUMS_64, JAXDNN_EIGHT(32)
#define JAXDNN_SUMS_96 JAXDNN_SUMS_80, JAXDNN_EIGHT(40)
#define JAXDNN_SUMS_112 JAXDNN_SUMS_96, JAXDNN_EIGHT(48)
#define JAXDNN_SUMS_128 JAXDNN_SUMS_112, JAXDNN_EIGHT(56)
#define JAXDNN_SUMS_144 JAXDNN_SUMS_128, JAXDNN_EIGHT(64)
#define JAXDNN_SUMS_160 JAXDNN_SUMS_144, JAXDNN_EIGHT(72)
#define JAXDNN_SUMS_176 JAXDNN_SUMS_160, JAXDNN_EIGHT(80)
#define JAXDNN_SUMS_192 JAXDNN_SUMS_176, JAXDNN_EIGHT(88)
#define JAXDNN_SUMS_208 JAXDNN_SUMS_192, JAXDNN_EIGHT(96)
#define JAXDNN_SUMS_224 JAXDNN_SUMS_208, JAXDNN_EIGHT(104)
#define JAXDNN_SUMS_240 JAXDNN_SUMS_224, JAXDNN_EIGHT(112)
#define JAXDNN_SUMS_256 JAXDNN_SUMS_240, JAXDNN_EIGHT(120)
#define JAXDNN_PRODUCT(width, types, transposes)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width types " {"             \
               JAXDNN_NAMES_##width "}, %0, %1, 1, 1, 1" transposes ";"          \
               : "+l"(a), "+l"(b), JAXDNN_SUMS_##width)
#define JAXDNN_HALF_PRODUCT(width, types)                                        \
  if constexpr (kTransposedB) JAXDNN_PRODUCT(width, types, ", 1, 1");            \
  else if constexpr (kTransposedA) JAXDNN_PRODUCT(width, types, ", 1, 0");       \
  else JAXDNN_PRODUCT(width, types, ", 0, 0")
#define JAXDNN_WIDTH(width)                                                      \
  if constexpr (kWidth != width) {                                               \
  } else if constexpr (kType == Type::float32) {                                 \
    JAXDNN_PRODUCT(width, "k8.f32.tf32.tf32", "");                               \
  } else if constexpr (kType == Type::bfloat16) {                                \
    JAXDNN_HALF_PRODUCT(width, "k16.f32.bf16.bf16");                             \
  } else {                                                                       \
    JAXDNN_HALF_PRODUCT(width, "k16.f32.f16.f16");                               \
  }
// clang-format on

template <Type kType, int kWidth, bool kTransposedA, bool kTransposedB>
DEVICE void multiply_add(float* sums, Matrix<kTransposedA> left, Matrix<kTransposedB> right,
                         int product) {
  static_assert(kWidth % 16 == 0 && kWidth <= 256);
  static_assert(kTransposedA || !kTransposedB);
  static_assert(kType != Type::float32 || !kTransposedA);
  u64 a = left.slice(product), b = right.slice(product);
  JAXDNN_WIDTH(16);
  JAXDNN_WIDTH(32);
  JAXDNN_WIDTH(48);
  JAXDNN_WIDTH(64);
  JAXDNN_WIDTH(80);
  JAXDNN_WIDTH(96);
  JAXDNN_WIDTH(112);
  JAXDNN_WIDTH(128);
  JAXDNN_WIDTH(144);
  JAXDNN_WIDTH(160);
  JAXDNN_WIDTH(176);
  JAXDNN_WIDTH(192);
  JAXDNN_WIDTH(208);
  JAXDNN_WIDTH(224);
  JAXDNN_WIDTH(240);
  JAXDNN_WIDTH(256);
}

// A warpgroup's sums: kBlocks blocks of 64 rows.
template <int kBlocks, int kWidth>
struct Accumulator {
  float at[kBlocks][kWidth / 2] = {};

  // Keeps the compiler from moving reads and writes across the products that run in the background.
  DEVICE void pin() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) asm volatile("" : "+f"(at[block][i])::"memory");
    }
  }
};

}  // namespace jaxdnn::sm90
