// fprop and dgrad as an implicit matrix product, for one group and one phase in each block:
//
//   target[position, channel] = sum over (tap, source channel) of source * w
//
// Activations have their channels last, and w has any strides. Past the end of the depth both
// operands are zero, so a NaN meets only the weights that the convolution gives it.
#pragma once

#include "gather.cuh"
#include "gemm.cuh"
#include "lanes.cuh"

namespace jaxdnn {

template <class Config>
struct GatherBlock {
  using Geometry = Gather<Config>;
  static constexpr int kTilesN = ceil_div(Config::kTargetChannels, Config::kTileN);

  int first_n = blockIdx.x % kTilesN * Config::kTileN;
  int group = blockIdx.x / kTilesN % Config::kGroups;
  int part = blockIdx.x / kTilesN / Config::kGroups;
  typename Geometry::Phase phase = Geometry::phase(part);
  typename Config::Index first_m =
      typename Config::Index(part / Geometry::kPhases) * Config::kTileM;
  int depth = Geometry::tap_count(phase) * Config::kSourceChannels;
};

template <class Config>
struct GatheredSource {
  using Geometry = Gather<Config>;
  using Share = OperandShare<Config, Config::kTileM, Config::kSourceVector, true>;
  using Source = Operand<typename Config::Source, Config::kSourceVector>;

  const Buffers& buffers;
  const GatherBlock<Config>& block;
  typename Geometry::Point positions[Share::kCount];
  typename Source::Fetched fetched[Share::kCount];
  int channel;

  DEVICE GatheredSource(const Buffers& buffers, const GatherBlock<Config>& block)
      : buffers(buffers), block(block) {
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      // Rows past the end repeat the first, and are not stored.
      const auto m = block.first_m + Share::line(i);
      positions[i] = Geometry::position(m < Geometry::kPositions ? m : 0);
    }
  }

  DEVICE void fetch(int first_k) {
    const u32 k = first_k + Share::column();
    const auto tap = Geometry::tap(block.phase, k / Config::kSourceChannels);
    channel = block.group * Config::kSourceChannels + k % Config::kSourceChannels;
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const auto at = Geometry::source(positions[i], tap);
      const bool inside = Share::has(i) & (int(k) < block.depth) & Geometry::in_source(at);
      fetched[i] = Source::fetch(buffers, inside, Geometry::source_pixel(at), channel);
    }
  }

  DEVICE void stage(float (*tile)[Config::kTileM + kRowPad]) const {
    const Source source(buffers, channel);
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) Share::put(tile, i, source.values(fetched[i]).at);
  }
};

template <class Config>
struct GatheredWeights {
  using Index = typename Config::Index;
  static constexpr int kVector = Config::kWeightVector;
  static constexpr bool kAlongDepth = Config::kWeightsAlongDepth;
  using Share = OperandShare<Config, Config::kTileN, kVector, kAlongDepth>;

  const Buffers& buffers;
  const GatherBlock<Config>& block;
  u32 words[Share::kCount][kVector];

  DEVICE void fetch(int first_k) {
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const u32 k = first_k + (kAlongDepth ? Share::column() : Share::line(i));
      const int n = block.first_n + (kAlongDepth ? Share::line(i) : Share::column());
      const Index index = Index(block.group) * Config::kGroupStride +
                          Gather<Config>::tap(block.phase, k / Config::kSourceChannels).index +
                          Index(k % Config::kSourceChannels) * Config::kSourceStride +
                          Index(n) * Config::kTargetStride;
#pragma unroll
      for (int j = 0; j < kVector; ++j) words[i][j] = 0;
      if (Share::has(i) & (int(k) < block.depth) & (n < Config::kTargetChannels)) {
        load_words<Config::kType, kVector>(buffers.at[Config::kWeights], index, words[i]);
      }
    }
  }

  DEVICE void stage(float (*tile)[Config::kTileN + kRowPad]) const {
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      float values[kVector];
#pragma unroll
      for (int j = 0; j < kVector; ++j) values[j] = unpack<Config::kType>(words[i], j);
      Share::put(tile, i, values);
    }
  }
};

template <class Config>
DEVICE void gemm_gather(const Buffers& buffers) {
  constexpr int kVector = Config::kResultVector;
  using Geometry = Gather<Config>;
  using Epilogue = Pointwise<typename Config::Epilogue, kVector>;
  using Share = typename Gemm<Config>::ResultShare;
  __shared__ typename Gemm<Config>::Shared shared;

  const GatherBlock<Config> block;
  GatheredSource<Config> source(buffers, block);
  GatheredWeights<Config> weights{buffers, block};
  Gemm<Config> gemm;
  gemm.multiply(shared, source, weights, ceil_div(block.depth, Config::kTileK));

  const int group_begin = block.group * Config::kTargetChannels;
  const int group_end = group_begin + Config::kTargetChannels;
  const int channel = group_begin + block.first_n + Share::column();
  const auto constants = Epilogue::load_constants(buffers, channel < group_end ? channel : 0);
  typename Epilogue::Sums sums;
  gemm.for_results(shared, [&](int row, float* values) {
    const auto m = block.first_m + row;
    const auto at = Geometry::target(Geometry::position(m), block.phase);
    if (channel >= group_end || m >= Geometry::kPositions || !Geometry::in_target(at)) return;
    const auto pixel = Geometry::target_pixel(at);
    typename Epilogue::Loaded loaded;
    Epilogue::load(buffers, pixel, channel, loaded);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = rounded<Config::kAnchorType>(values[i]);
    Epilogue::store(buffers, pixel, channel, Epilogue::apply(constants, loaded, values, sums));
  });
  store_block_sums<typename Config::Epilogue, Share::kRows, Share::kColumns, kVector>(
      buffers, shared.scratch, sums, block.part, group_begin + block.first_n, group_end);
}

}  // namespace jaxdnn
