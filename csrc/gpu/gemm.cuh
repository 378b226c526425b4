// A block's share of a matrix product: a kTileM x kTileN tile, kTileK deep at each step. Operands
// pass through kStages buffers in shared memory. One that needs no conversion is copied there
// directly, several steps ahead; any other waits in registers while the step before is multiplied.
#pragma once

#include "gemm_products.cuh"
#include "pointwise.cuh"

namespace jaxdnn {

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
  using Tile = typename Products<Config>::template Tile<kExtent, kAlongDepth>;
  static constexpr int kVectorBytes = kVector * size_of(Config::kType);
  static constexpr bool kCanCopy = Config::kOnUnits && kVectorBytes >= 4;

  static DEVICE void copy(u8* tile, int i, const void* from, bool inside) {
    if (!OperandShare::has(i)) return;
    u8* first = Tile::at(tile, OperandShare::line(0), OperandShare::column());
    copy_async<kVectorBytes>(Tile::at(first, i * OperandShare::kRows, 0), from, inside);
  }

  static DEVICE void put(u8* tile, int i, const float* values) {
    if (!OperandShare::has(i)) return;
    const int line = OperandShare::line(i), column = OperandShare::column();
    if constexpr (Tile::kTransposes) {
#pragma unroll
      for (int j = 0; j < kVector; ++j)
        store_floats<Tile::kType, 1>(Tile::at(tile, column + j, line), 0, values + j);
    } else {
      store_floats<Tile::kType, kVector>(Tile::at(tile, line, column), 0, values);
    }
  }
};

// The share of an activation, which may have a prologue.
template <class Config, class Program, int kExtent, int kVector, bool kAlongDepth>
struct ActivationShare {
  using Share = OperandShare<Config, kExtent, kVector, kAlongDepth>;
  using Reader = Operand<Program, kVector>;
  static constexpr bool kIsAsync =
      Share::kCanCopy && Program::kIsPlainLoad && Program::input(0).type == Config::kType;

  typename Reader::Fetched fetched[Share::kCount];

  DEVICE void fetch(const Buffers& buffers, u8* tile, int i, bool inside,
                    typename Config::Index pixel, int channel) {
    if constexpr (kIsAsync) {
      constexpr int kBuffer = Program::input(0).buffer;
      const auto index = pixel * Program::kChannels + channel;
      Share::copy(tile, i, element_address<Config::kType>(buffers.at[kBuffer], index), inside);
    } else {
      fetched[i] = Reader::fetch(buffers, inside & Share::has(i), pixel, channel);
    }
  }

  DEVICE void stage(const Buffers& buffers, u8* tile, int channel) const {
    if constexpr (!kIsAsync) {
      const Reader reader(buffers, channel);
#pragma unroll
      for (int i = 0; i < Share::kCount; ++i) Share::put(tile, i, reader.values(fetched[i]).at);
    }
  }
};

template <class Config>
struct Gemm {
  using Results = Products<Config>;
  static constexpr int kTileK = Config::kTileK, kStages = Config::kStages;
  static constexpr int kSlabM = Results::kSlabM, kVector = Config::kResultVector;
  using ResultShare = TileShare<Config::kThreads, kSlabM, Config::kTileN, kVector>;

  Results results;

  // An operand has fetch(first depth of a step, tile), and stage(tile) for what it last fetched.
  // It must bear being fetched a few steps past the end.
  template <class A, class B>
  DEVICE void multiply(A& a, B& b, int steps) {
    using TileA = typename A::Share::Tile;
    using TileB = typename B::Share::Tile;
    constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
    static_assert(kStages * kStageBytes <= Config::kSharedBytes);
    static_assert(kStages == 2 || (A::kIsAsync && B::kIsAsync));

#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      u8* tiles = shared_memory() + step * kStageBytes;
      a.fetch(step * kTileK, tiles);
      b.fetch(step * kTileK, tiles + TileA::kBytes);
      commit_copies();
    }
    // A long sum is moved aside every kFlushSteps steps, before its rounding errors grow.
    Results totals;
    int current = 0, idle = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      u8 *tiles = shared_memory() + current, *next = shared_memory() + idle;
      a.stage(tiles);
      b.stage(tiles + TileA::kBytes);
      await_copies<kStages - 2>();
      __syncthreads();  // this step's tiles are whole, and the last step's are no longer being read
      const int ahead = (step + kStages - 1) * kTileK;
      // Copies that have time are started among the products, which hide their addressing.
      constexpr bool kHasTime = kStages > 2;
      if constexpr (!kHasTime) {
        a.fetch(ahead, next);
        b.fetch(ahead, next + TileA::kBytes);
      }
      results.template multiply<TileA, TileB>(tiles, tiles + TileA::kBytes, [&](int part) {
        if (kHasTime && part == 0) {
          a.fetch(ahead, next);
          b.fetch(ahead, next + TileA::kBytes);
        }
      });
      commit_copies();
      if constexpr (Config::kFlushSteps > 0) {
        if ((step + 1) % Config::kFlushSteps == 0) move(results, totals);
      }
      idle = current;
      current = current == (kStages - 1) * kStageBytes ? 0 : current + kStageBytes;
    }
    if constexpr (Config::kFlushSteps > 0) move(totals, results);
    await_copies();
  }

  // Calls visit(prepare(row of the tile), values) for the vectors in `ResultShare::column()`, with
  // kResultBatch rows prepared at a time so that their loads overlap. The detour through shared
  // memory gives whole vectors, and a loop that need not be unrolled.
  template <class Prepare, class Visit>
  DEVICE void for_results(Prepare&& prepare, Visit&& visit) const {
    using Slab = typename Results::Slab;
    constexpr int kRows = ResultShare::kRows, kBatch = Config::kResultBatch;
    static_assert(Slab::kBytes <= Config::kSharedBytes);
    static_assert(kBatch == 1 || kSlabM % (kBatch * kRows) == 0);
#pragma unroll
    for (int slab = 0; slab < Config::kTileM / kSlabM; ++slab) {
      __syncthreads();
      results.put_slab(shared_memory(), slab);
      __syncthreads();
#pragma unroll 1
      for (int row = ResultShare::line(0); row < kSlabM; row += kBatch * kRows) {
        decltype(prepare(0)) prepared[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) prepared[i] = prepare(slab * kSlabM + row + i * kRows);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          float values[kVector];
          const u8* vector = Slab::at(shared_memory(), row + i * kRows, ResultShare::column());
          load_floats<Type::float32, kVector>(vector, 0, values);
          visit(prepared[i], values);
        }
      }
    }
  }

 private:
  static DEVICE void move(Results& from, Results& to) {
#pragma unroll
    for (int i = 0; i < Config::kThreadM * Config::kThreadN; ++i) {
      to.result(i) += from.result(i);
      from.result(i) = 0;
    }
  }
};

}  // namespace jaxdnn
