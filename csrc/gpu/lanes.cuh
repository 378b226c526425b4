// Blocks of kRows x kColumns threads, in which a column keeps one vector of channels for good and
// the rows share out the pixels. So a thread loads its constants once, and sums in registers.
#pragma once

#include "pointwise.cuh"

namespace jaxdnn {

// Adds each column's vectors up, and calls store(channel within the block, total).
// `scratch` holds a vector for every thread.
template <int kRows, int kColumns, int kVector, class Store>
DEVICE void sum_over_rows(float* scratch, const float* values, Store&& store) {
  constexpr int kWidth = kColumns * kVector;
  __syncthreads();  // the scratch may still be in use
  store_floats<Type::float32, kVector>(scratch, threadIdx.x * kVector, values);
  __syncthreads();
  // A constant trip count: NVRTC 13.0 can crash on a nested loop that it finds to run at most once.
#pragma unroll
  for (int first = 0; first < kWidth; first += kRows * kColumns) {
    const int channel = first + threadIdx.x;
    if (channel >= kWidth) break;
    float total = 0;
#pragma unroll 8
    for (int row = 0; row < kRows; ++row) total += scratch[row * kWidth + channel];
    store(channel, total);
  }
}

// Writes the block's part of an epilogue's sums, for its channels from `begin` and below `end`.
template <class Program, int kRows, int kColumns, int kVector>
DEVICE void store_block_sums(const Buffers& buffers, float* scratch,
                             const typename Pointwise<Program, kVector>::Sums& sums, int part,
                             int begin, int end) {
#pragma unroll
  for (int sum = 0; sum < Program::kSums; ++sum) {
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = sums.at[i][sum];
    sum_over_rows<kRows, kColumns, kVector>(scratch, values, [&](int channel, float total) {
      if (begin + channel >= end) return;
      Pointwise<Program, kVector>::store_partial(buffers, part, sum, begin + channel, total);
    });
  }
}

// A thread's place. Neighbouring blocks take the same pixels, so that whole rows are read at once.
template <class Config>
struct Lane {
  static constexpr int kVector = Config::kVector, kChannels = Config::kChannels;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kWidth = kColumns * kVector;
  static constexpr int kChannelTiles = ceil_div(kChannels, kWidth);

  int row, column, part, first_channel, channel;

  explicit DEVICE Lane(u32 block)
      : row(threadIdx.x / kColumns),
        column(threadIdx.x % kColumns),
        part(block / kChannelTiles),
        first_channel(block % kChannelTiles * kWidth),
        channel(first_channel + column * kVector) {}

  DEVICE bool has_channels() const { return kChannels % kWidth == 0 || channel < kChannels; }

  template <class Program>
  DEVICE void store_sums(const Buffers& buffers,
                         const typename Pointwise<Program, kVector>::Sums& sums) const {
    if constexpr (Program::kSums > 0) {
      __shared__ Words<4> scratch[ceil_div(kRows * kWidth, 4)];
      store_block_sums<Program, kRows, kColumns, kVector>(
          buffers, reinterpret_cast<float*>(scratch), sums, part, first_channel, kChannels);
    }
  }
};

}  // namespace jaxdnn
