// A block's share of a float32 matrix product: a kTileM x kTileN tile, kTileK deep at each step.
// Operands go from global memory into registers while the step before is multiplied, and then as
// floats into one of two shared buffers. A thread owns kThreadM x kThreadN results in 4 x 4 pieces,
// spread out so that neighbouring threads read neighbouring 16 bytes.
#pragma once

#include "elements.cuh"

namespace jaxdnn {

constexpr int kPiece = 4;
// Shifts the banks from one row to the next, for transposing stores, and keeps rows aligned.
constexpr int kRowPad = 4;

// Shares kLines lines of kWidth elements out: a thread takes the same vector of several lines.
template <int kThreads, int kLines, int kWidth, int kVector>
struct TileShare {
  static constexpr int kColumns = kWidth / kVector, kRows = kThreads / kColumns;
  static constexpr int kCount = ceil_div(kLines, kRows);
  static_assert(kWidth % kVector == 0 && kThreads % kColumns == 0);

  static DEVICE int column() { return threadIdx.x % kColumns * kVector; }
  static DEVICE int line(int i) { return threadIdx.x / kColumns + i * kRows; }
  static DEVICE bool has(int i) { return kLines % kRows == 0 || line(i) < kLines; }
};

// The share of an operand's tile, whose vectors in global memory run along the depth or across it.
template <class Config, int kExtent, int kVector, bool kAlongDepth>
struct OperandShare : TileShare<Config::kThreads, kAlongDepth ? kExtent : Config::kTileK,
                                kAlongDepth ? Config::kTileK : kExtent, kVector> {
  static DEVICE void put(float (*tile)[kExtent + kRowPad], int i, const float* values) {
    if (!OperandShare::has(i)) return;
    const int line = OperandShare::line(i), column = OperandShare::column();
    if constexpr (kAlongDepth) {
#pragma unroll
      for (int j = 0; j < kVector; ++j) tile[column + j][line] = values[j];
    } else {
      store_floats<Type::float32, kVector>(tile[line], column, values);
    }
  }
};

template <class Config>
struct Gemm {
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kTileK = Config::kTileK;
  static constexpr int kThreadM = Config::kThreadM, kThreadN = Config::kThreadN;
  static constexpr int kThreadsM = kTileM / kThreadM, kThreadsN = kTileN / kThreadN;
  static constexpr int kSlabM = kThreadsM * kPiece, kSlabN = kThreadsN * kPiece;
  static_assert(kThreadsM * kThreadsN == Config::kThreads);

  using ResultShare = TileShare<Config::kThreads, kSlabM, kTileN, Config::kResultVector>;

  union alignas(16) Shared {
    struct {
      float a[2][kTileK][kTileM + kRowPad];
      float b[2][kTileK][kTileN + kRowPad];
    } tiles;
    float slab[kSlabM][kTileN + kRowPad];
    float scratch[Config::kThreads * Config::kResultVector];
  };

  float sums[kThreadM][kThreadN] = {};

  // An operand has fetch(first depth of a step), and stage(tile) for what it last fetched.
  template <class A, class B>
  DEVICE void multiply(Shared& shared, A& a, B& b, int steps) {
    // A long sum is moved aside every kFlushSteps steps, before its rounding errors grow.
    float totals[kThreadM][kThreadN] = {};
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      if (step < steps) {
        a.fetch(step * kTileK);
        b.fetch(step * kTileK);
      }
      if (step > 0) multiply_tiles(shared, (step - 1) % 2);
      if constexpr (Config::kFlushSteps > 0) {
        if (step % Config::kFlushSteps == 0) move(sums, totals);
      }
      if (step < steps) {
        a.stage(shared.tiles.a[step % 2]);
        b.stage(shared.tiles.b[step % 2]);
      }
      __syncthreads();
    }
    if constexpr (Config::kFlushSteps > 0) move(totals, sums);
  }

  // Calls visit(row of the tile, values) for the vectors in the thread's `ResultShare::column()`.
  // The detour through shared memory gives whole vectors, and a loop that need not be unrolled.
  template <class Visit>
  DEVICE void for_results(Shared& shared, Visit&& visit) const {
#pragma unroll
    for (int slab = 0; slab < kThreadM / kPiece; ++slab) {
      if (slab > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
#pragma unroll
        for (int j = 0; j < kThreadN; j += kPiece) {
          store_floats<Type::float32, kPiece>(shared.slab[first_m() + i],
                                              j / kPiece * kSlabN + first_n(),
                                              &sums[slab * kPiece + i][j]);
        }
      }
      __syncthreads();
#pragma unroll 1
      for (int row = ResultShare::line(0); row < kSlabM; row += ResultShare::kRows) {
        float values[Config::kResultVector];
        load_floats<Type::float32, Config::kResultVector>(shared.slab[row], ResultShare::column(),
                                                          values);
        visit(slab * kSlabM + row, values);
      }
    }
  }

 private:
  static DEVICE int first_m() { return threadIdx.x / kThreadsN * kPiece; }
  static DEVICE int first_n() { return threadIdx.x % kThreadsN * kPiece; }

  DEVICE void multiply_tiles(const Shared& shared, int buffer) {
#pragma unroll 8
    for (int k = 0; k < kTileK; ++k) {
      float a[kThreadM], b[kThreadN];
#pragma unroll
      for (int i = 0; i < kThreadM; i += kPiece) {
        load_floats<Type::float32, kPiece>(shared.tiles.a[buffer][k],
                                           i / kPiece * kSlabM + first_m(), a + i);
      }
#pragma unroll
      for (int j = 0; j < kThreadN; j += kPiece) {
        load_floats<Type::float32, kPiece>(shared.tiles.b[buffer][k],
                                           j / kPiece * kSlabN + first_n(), b + j);
      }
#pragma unroll
      for (int i = 0; i < kThreadM; ++i) {
#pragma unroll
        for (int j = 0; j < kThreadN; ++j) sums[i][j] += a[i] * b[j];
      }
    }
  }

  static DEVICE void move(float (*from)[kThreadN], float (*to)[kThreadN]) {
#pragma unroll
    for (int i = 0; i < kThreadM; ++i) {
#pragma unroll
      for (int j = 0; j < kThreadN; ++j) {
        to[i][j] += from[i][j];
        from[i][j] = 0;
      }
    }
  }
};

}  // namespace jaxdnn
