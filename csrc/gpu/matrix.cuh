// Matrix cores behind one interface. kLanes neighbouring threads together compute
//
//   C (kM x kN, float32) += A (kM x kK) * B (kK x kN),
//
// and all of them must make each call. Which lane holds which element is this file's business: a
// load takes a function from coordinates to data, and calls it with the coordinates that it needs.
// Shared memory is read in chunks: kChunk elements that fill 16 aligned bytes. A load has no bank
// conflicts if the chunks of each 8 neighbouring rows fall into 8 different sixteenths of 128
// bytes.
#pragma once

#include "elements.cuh"

namespace jaxdnn {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800

// Lane 8 * i + r names row r of matrix i, and receives word (lane % 4) of each one's row lane / 4.
template <int kCount, bool kTransposed>
DEVICE void load_matrices(const void* row, u32* words) {
#define LOAD_MATRICES(shape, results, ...)                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " results ";" \
               : __VA_ARGS__                                                  \
               : "r"(shared_address(row))                                     \
               : "memory")
#define TWO "=r"(words[0]), "=r"(words[1])
#define FOUR TWO, "=r"(words[2]), "=r"(words[3])
  if constexpr (kCount == 2 && kTransposed) LOAD_MATRICES("x2.trans", "{%0, %1}, [%2]", TWO);
  if constexpr (kCount == 2 && !kTransposed) LOAD_MATRICES("x2", "{%0, %1}, [%2]", TWO);
  if constexpr (kCount == 4 && kTransposed) LOAD_MATRICES("x4.trans", "{%0,%1,%2,%3}, [%4]", FOUR);
  if constexpr (kCount == 4 && !kTransposed) LOAD_MATRICES("x4", "{%0,%1,%2,%3}, [%4]", FOUR);
#undef FOUR
#undef TWO
#undef LOAD_MATRICES
}

template <int kType>
DEVICE void multiply_matrices(float* c, const u32* a, const u32* b) {
#define MULTIPLY(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type(kType) == Type::float32) MULTIPLY("m16n8k8", "tf32");
  if constexpr (Type(kType) == Type::bfloat16) MULTIPLY("m16n8k16", "bf16");
  if constexpr (Type(kType) == Type::float16) MULTIPLY("m16n8k16", "f16");
#undef MULTIPLY
}

#elif !defined(EMULATED)

// Never called: Python asks for matrix units only on devices that have them.
template <int kCount, bool kTransposed>
__device__ void load_matrices(const void* row, u32* words);
template <int kType>
__device__ void multiply_matrices(float* c, const u32* a, const u32* b);

#endif

// To nearest, where matrix units would truncate.
DEVICE u32 round_to_tf32(u32 bits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(from_bits(bits)));
  return bits;
#else
  return from_bits(bits) != from_bits(bits) ? 0x7fffffffu : bits + 0x1000u;
#endif
}

// With kOnUnits float32 means TF32. Without, the products are plain FMAs, and an operand takes
// 16 registers.
template <Type kType, bool kOnUnits>
struct Matrix {
  static constexpr int kLanes = 32;
  static constexpr int kPerWord = 4 / size_of(kType), kChunk = 4 * kPerWord;
  static constexpr int kM = 16, kN = 8, kK = 2 * kChunk;
  static constexpr bool kIsTf32 = kOnUnits && kType == Type::float32;

  struct A {
    u32 at[kOnUnits ? 4 : 16];
  };
  struct B {
    u32 at[kOnUnits ? 2 : 16];
  };
  // Element i is at row(i) and column(i). Elements 2 * j and 2 * j + 1 are neighbours in a row.
  struct C {
    static constexpr int kCount = 4;
    float at[kCount] = {};
  };

  static DEVICE int lane() { return threadIdx.x % kLanes; }
  static DEVICE int row(int i) { return lane() / 4 + i / 2 * 8; }
  static DEVICE int column(int i) { return lane() % 4 * 2 + i % 2; }

  // What loads do to each word, unless kRound is false because it was done before.
  template <bool kRound = true>
  static DEVICE u32 operand(u32 word) {
    if constexpr (kIsTf32 && kRound) return round_to_tf32(word);
    return word;
  }

  // word(m, k) gives the kPerWord elements of row m from k on, from anywhere.
  template <bool kRound = true, class Word>
  static DEVICE A gather_a(Word&& word) {
    A a;
#pragma unroll
    for (int i = 0; i < int(sizeof a) / 4; ++i) {
      const int m = lane() / 4 + (kOnUnits ? i % 2 : i / 8) * 8;
      a.at[i] = operand<kRound>(word(m, (kOnUnits ? lane() % 4 + i / 2 * 4 : i % 8) * kPerWord));
    }
    return a;
  }

  // word(n, k) gives the kPerWord elements of column n from k on.
  template <bool kRound = true, class Word>
  static DEVICE B gather_b(Word&& word) {
    B b;
#pragma unroll
    for (int i = 0; i < int(sizeof b) / 4; ++i) {
      const int n = kOnUnits ? lane() / 4 : column(i / 8);
      b.at[i] = operand<kRound>(word(n, (kOnUnits ? lane() % 4 + i * 4 : i % 8) * kPerWord));
    }
    return b;
  }

  // chunk(m, k) points to the kChunk elements of row m from k on.
  template <bool kRound = true, class Chunk>
  static DEVICE A load_a(Chunk&& chunk) {
    if constexpr (kOnUnits) {
      return load<A, false, kRound>(chunk(lane() % 16, lane() / 16 * kChunk));
    } else {
      return load_lines<A>([&](int line, int k) { return chunk(row(2 * line), k); });
    }
  }

  // chunk(n, k) points to the kChunk elements of column n from k on.
  template <bool kRound = true, class Chunk>
  static DEVICE B load_b(Chunk&& chunk) {
    if constexpr (kOnUnits) {
      return load<B, false, kRound>(chunk(lane() % 8, lane() / 8 % 2 * kChunk));
    } else {
      return load_lines<B>([&](int line, int k) { return chunk(column(line), k); });
    }
  }

  // chunk(m, k) points to the kChunk elements of column k from m on.
  template <bool kRound = true, class Chunk>
  static DEVICE A load_a_transposed(Chunk&& chunk) {
    if constexpr (kOnUnits && !kIsTf32) {
      return load<A, true, false>(chunk(lane() / 8 % 2 * 8, lane() % 8 + lane() / 16 * 8));
    } else {
      return gather_a<kRound>([&](int m, int k) { return across(chunk, m, k); });
    }
  }

  // chunk(n, k) points to the kChunk elements of row k from n on.
  template <bool kRound = true, class Chunk>
  static DEVICE B load_b_transposed(Chunk&& chunk) {
    if constexpr (kOnUnits && !kIsTf32) {
      return load<B, true, false>(chunk(0, lane() % 16));
    } else {
      return gather_b<kRound>([&](int n, int k) { return across(chunk, n, k); });
    }
  }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    if constexpr (kOnUnits) {
      multiply_matrices<int(kType)>(c.at, a.at, b.at);
    } else {
#pragma unroll
      for (int i = 0; i < C::kCount; ++i) {
        float sum = 0;  // apart from c, so that long sums go in blocks
#pragma unroll
        for (int k = 0; k < kK; ++k)
          sum = fmaf(unpack<kType>(a.at + i / 2 * 8, k), unpack<kType>(b.at + i % 2 * 8, k), sum);
        c.at[i] += sum;
      }
    }
  }

 private:
  template <class Fragment, bool kTransposed, bool kRound>
  static DEVICE Fragment load(const void* chunk) {
    Fragment fragment;
    load_matrices<sizeof fragment / 4, kTransposed>(chunk, fragment.at);
#pragma unroll
    for (u32& word : fragment.at) word = operand<kRound>(word);
    return fragment;
  }

  template <class Fragment, class Chunk>
  static DEVICE Fragment load_lines(Chunk&& chunk) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_words<kType, kChunk>(chunk(i / 2, i % 2 * kChunk), 0, fragment.at + 4 * i);
    return fragment;
  }

  template <class Chunk>
  static DEVICE u32 across(Chunk&& chunk, int line, int k) {
    u32 parts[2] = {};
#pragma unroll
    for (int i = 0; i < kPerWord; ++i)
      load_words<kType, 1>(chunk(line - line % kChunk, k + i), line % kChunk, parts + i);
    return parts[0] | parts[1] << 16;
  }
};

}  // namespace jaxdnn
