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
  using Source =
      ActivationShare<Config, typename Config::Source, Config::kTileM, Config::kSourceVector, true>;
  using Share = typename Source::Share;
  static constexpr bool kIsAsync = Source::kIsAsync;

  const Buffers& buffers;
  const GatherBlock<Config>& block;
  typename Geometry::Point corners[Share::kCount];  // of the windows
  Source source;
  int channel;

  DEVICE GatheredSource(const Buffers& buffers, const GatherBlock<Config>& block)
      : buffers(buffers), block(block) {
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      // Rows past the end repeat the first, and are not stored.
      const auto m = block.first_m + Share::line(i);
      corners[i] = Geometry::source(Geometry::position(m < Geometry::kPositions ? m : 0), {});
    }
  }

  DEVICE void fetch(int first_k, u8* tile) {
    const u32 k = first_k + Share::column();
    const auto tap = Geometry::tap(block.phase, k / Config::kSourceChannels);
    const auto ahead = Geometry::source_pixel({0, tap.z, tap.y, tap.x});
    channel = block.group * Config::kSourceChannels + k % Config::kSourceChannels;
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const auto at = corners[i];
      const bool inside = (int(k) < block.depth) &
                          Geometry::in_source({0, at.z + tap.z, at.y + tap.y, at.x + tap.x});
      source.fetch(buffers, tile, i, inside, Geometry::source_pixel(at) + ahead, channel);
    }
  }

  DEVICE void stage(u8* tile) const { source.stage(buffers, tile, channel); }
};

template <class Config>
struct GatheredWeights {
  using Index = typename Config::Index;
  static constexpr int kVector = Config::kWeightVector;
  static constexpr bool kAlongDepth = Config::kWeightsAlongDepth;
  using Share = OperandShare<Config, Config::kTileN, kVector, kAlongDepth>;
  static constexpr bool kIsAsync = Share::kCanCopy;

  const Buffers& buffers;
  const GatherBlock<Config>& block;
  u32 words[Share::kCount][kVector];

  DEVICE void fetch(int first_k, u8* tile) {
    // Then a step has one tap, which is worked out once.
    constexpr bool kOneTap = Config::kSourceChannels % Config::kTileK == 0;
    const void* weights = buffers.at[Config::kWeights];
#pragma unroll
    for (int i = 0; i < Share::kCount; ++i) {
      const u32 within = kAlongDepth ? Share::column() : Share::line(i);
      const u32 k = first_k + (kOneTap ? 0 : within);
      const int n = block.first_n + (kAlongDepth ? Share::line(i) : Share::column());
      const Index index =
          Index(block.group) * Config::kGroupStride +
          Gather<Config>::tap(block.phase, k / Config::kSourceChannels).index +
          Index(k % Config::kSourceChannels + (kOneTap ? within : 0)) * Config::kSourceStride +
          Index(n) * Config::kTargetStride;
      const bool inside = (int(k) < block.depth) & (Config::kTargetChannels % Config::kTileN == 0 ||
                                                    n < Config::kTargetChannels);
      if constexpr (kIsAsync) {
        Share::copy(tile, i, element_address<Config::kType>(weights, index), inside);
      } else {
#pragma unroll
        for (int j = 0; j < kVector; ++j) words[i][j] = 0;
        if (Share::has(i) & inside) load_words<Config::kType, kVector>(weights, index, words[i]);
      }
    }
  }

  DEVICE void stage(u8* tile) const {
    if constexpr (!kIsAsync) {
#pragma unroll
      for (int i = 0; i < Share::kCount; ++i) {
        float values[kVector];
#pragma unroll
        for (int j = 0; j < kVector; ++j) values[j] = unpack<Config::kType>(words[i], j);
        Share::put(tile, i, values);
      }
    }
  }
};

template <class Config>
DEVICE void gemm_gather(const Buffers& buffers) {
  constexpr int kVector = Config::kResultVector;
  using Geometry = Gather<Config>;
  using Epilogue = Pointwise<typename Config::Epilogue, kVector>;
  using Share = typename Gemm<Config>::ResultShare;
  static_assert(Config::kThreads * kVector * sizeof(float) <= Config::kSharedBytes);

  const GatherBlock<Config> block;
  GatheredSource<Config> source(buffers, block);
  GatheredWeights<Config> weights{buffers, block};
  Gemm<Config> gemm;
  // A phase without taps has none to fetch.
  if (block.depth > 0) gemm.multiply(source, weights, ceil_div(block.depth, Config::kTileK));

  const int group_begin = block.group * Config::kTargetChannels;
  const int group_end = group_begin + Config::kTargetChannels;
  const int channel = group_begin + block.first_n + Share::column();
  const auto constants = Epilogue::load_constants(buffers, channel < group_end ? channel : 0);
  typename Epilogue::Sums sums;
  struct Row {
    bool exists;
    typename Config::Index pixel;
    typename Epilogue::Loaded loaded;
  };
  const auto prepare = [&](int number) {
    const auto m = block.first_m + number;
    const auto at = Geometry::target(Geometry::position(m), block.phase);
    Row row = {channel < group_end && m < Geometry::kPositions && Geometry::in_target(at),
               Geometry::target_pixel(at)};
    if (row.exists) Epilogue::load(buffers, row.pixel, channel, row.loaded);
    return row;
  };
  gemm.for_results(prepare, [&](const Row& row, float* values) {
    if (!row.exists) return;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = rounded<Config::kAnchorType>(values[i]);
    const auto outputs = Epilogue::apply(constants, row.loaded, values, sums);
    Epilogue::store(buffers, row.pixel, channel, outputs);
  });
  float* scratch = reinterpret_cast<float*>(shared_memory());
  store_block_sums<typename Config::Epilogue, Share::kRows, Share::kColumns, kVector>(
      buffers, scratch, sums, block.part, group_begin + block.first_n, group_end);
}

}  // namespace jaxdnn
