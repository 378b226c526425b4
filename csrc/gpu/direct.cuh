// Convolutions with narrow groups, as windows for stencil.cuh.
// A thread's kVector target channels are kLaneGroups whole groups, or a part of one. It takes their
// source channels in kChunks vectors of kSourceVector, each with kDepth channels of every group.
// Channels of different groups are never multiplied, not even by zero, so a NaN stays in its group.
#pragma once

#include "stencil.cuh"

namespace jaxdnn {

template <class Config>
struct LaneGroups {
  using Index = typename Config::Index;
  static constexpr int kDepth = Config::kSourceVector / Config::kLaneGroups;
  static constexpr int kChunks = Config::kSourceChannels / kDepth;

  static DEVICE int source_channel(int target_channel, int chunk) {
    return target_channel / Config::kTargetChannels * Config::kSourceChannels + chunk * kDepth;
  }

  // The element of a source vector that element i of the target vector meets at this depth.
  static DEVICE int partner(int i, int depth) {
    return i / (Config::kVector / Config::kLaneGroups) * kDepth + depth;
  }

  // In w, for a source channel that counts within its group, and without the tap.
  static DEVICE Index weight_index(int target_channel, int source_channel) {
    return Index(target_channel / Config::kTargetChannels) * Config::kGroupStride +
           Index(target_channel % Config::kTargetChannels) * Config::kTargetStride +
           Index(source_channel) * Config::kSourceStride;
  }
};

// fprop and dgrad. The block keeps its channels' weights in shared memory, as floats.
template <class Config>
struct FilterWindow {
  using Index = typename Config::Index;
  using Geometry = Stencil<Config>;
  using Groups = LaneGroups<Config>;
  using Source = Operand<typename Config::Source, Config::kSourceVector>;
  static constexpr int kVector = Config::kVector, kWidth = Lane<Config>::kWidth;
  static constexpr int kLines = Config::kTaps * Config::kSourceChannels;
  // A line holds each column's first piece and then each one's second, to avoid bank conflicts.
  static constexpr int kPiece = kVector < 4 ? kVector : 4;

  struct State {
    float sum[kVector] = {};
  };
  struct Weights {
    float at[Groups::kDepth][kVector];
  };

  static DEVICE float* weight(int line, int column, int i) {
    __shared__ Words<4> weights[ceil_div(kLines * kWidth, 4)];
    return reinterpret_cast<float*>(weights) + line * kWidth +
           (i / kPiece * Config::kColumns + column) * kPiece + i % kPiece;
  }

  static DEVICE void stage_weights(const Buffers& buffers, const Lane<Config>& lane) {
#pragma unroll 4
    for (int i = threadIdx.x; i < kLines * kWidth; i += Config::kRows * Config::kColumns) {
      const int line = i / kWidth, within = i % kWidth, tap = line / Config::kSourceChannels;
      const int channel = lane.first_channel + within;
      if (channel >= Config::kChannels) continue;
      constexpr int kPlane = Config::Z::kTapStride, kRow = Config::Y::kTapStride;
      const Index index = Groups::weight_index(channel, line % Config::kSourceChannels) +
                          Index(tap / kPlane) * Config::w_tap_stride(0) +
                          Index(tap % kPlane / kRow) * Config::w_tap_stride(1) +
                          Index(tap % kRow) * Config::w_tap_stride(2);
      load_floats<Config::kType, 1>(buffers.at[Config::kWeights], index,
                                    weight(line, within / kVector, within % kVector));
    }
    __syncthreads();
  }

  const Lane<Config>& lane;
  Source first_chunk;

  DEVICE FilterWindow(const Buffers& buffers, const Lane<Config>& lane)
      : lane(lane), first_chunk(buffers, Groups::source_channel(lane.channel, 0)) {}

  DEVICE Weights load_weights(int first_line) const {
    Weights weights;
#pragma unroll
    for (int depth = 0; depth < Groups::kDepth; ++depth) {
#pragma unroll
      for (int i = 0; i < kVector; i += kPiece) {
        load_floats<Type::float32, kPiece>(weight(first_line + depth, lane.column, i), 0,
                                           weights.at[depth] + i);
      }
    }
    return weights;
  }

  DEVICE void add(State* states, typename Geometry::Point origin,
                  typename Geometry::Tap looped) const {
#pragma unroll 1
    for (int chunk = 0; chunk < Groups::kChunks; ++chunk) {
      const Source source =
          Groups::kChunks == 1
              ? first_chunk
              : Source(first_chunk.buffers, Groups::source_channel(lane.channel, chunk));
      Geometry::walk(
          origin, [&](bool inside, Index pixel) { return source.fetch(inside, pixel); },
          [&](const auto& fetched) { return source.values(fetched); },
          [&](int y, int x) {
            const int line = Geometry::tap_index(looped, y, x) * Config::kSourceChannels +
                             chunk * Groups::kDepth;
            return [states, weights = load_weights(line)](const auto& values, int target) {
#pragma unroll
              for (int depth = 0; depth < Groups::kDepth; ++depth) {
#pragma unroll
                for (int i = 0; i < kVector; ++i) {
                  states[target].sum[i] +=
                      values.at[Groups::partner(i, depth)] * weights.at[depth][i];
                }
              }
            };
          });
    }
  }

  DEVICE void finish(const State& state, Index, float* anchor) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) anchor[i] = state.sum[i];
  }
};

template <class Config>
DEVICE void direct_gather(const Buffers& buffers) {
  const Lane<Config> lane(blockIdx.x);
  FilterWindow<Config>::stage_weights(buffers, lane);
  gather_windows<Config, FilterWindow<Config>>(buffers, lane);
}

// wgrad, with x as the source and dy as the target. A thread sums every unrolled tap over its
// tiles. Looped taps and chunks go to neighbouring blocks, which find each other's loads in L2.
// With several parts, the result is float32 partials, each laid out like dw.
template <class Config>
DEVICE void direct_wgrad(const Buffers& buffers) {
  using Index = typename Config::Index;
  using Geometry = Stencil<Config>;
  using Groups = LaneGroups<Config>;
  using Source = Operand<typename Config::Source, Config::kSourceVector>;
  using Target = Operand<typename Config::Target, Config::kVector>;
  constexpr int kVector = Config::kVector, kRows = Config::kRows, kTile = Geometry::kTile;
  constexpr int kHeight = Config::Y::kUnrolledTaps, kWidth = Config::X::kUnrolledTaps;
  constexpr int kLoopedTaps = Config::kTaps / (kHeight * kWidth);

  const int chunk = blockIdx.x % Groups::kChunks;
  const auto looped = Geometry::tap({}, blockIdx.x / Groups::kChunks % kLoopedTaps);
  const Lane<Config> lane(blockIdx.x / (Groups::kChunks * kLoopedTaps));

  float sums[kHeight * kWidth][Groups::kDepth][kVector] = {};
  if (lane.has_channels()) {
    const Source source(buffers, Groups::source_channel(lane.channel, chunk));
    const Target target(buffers, lane.channel);
#pragma unroll 1
    for (Index tile = Index(lane.part) * kRows + lane.row; tile < Geometry::kTiles;
         tile += Index(Config::kParts) * kRows) {
      const auto position = Geometry::position(tile);
      typename Target::Fetched dy[kTile];
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
        const auto at = Geometry::in_tile(Geometry::target(position, {}), i);
        dy[i] = target.fetch(Geometry::in_target(at), Geometry::target_pixel(at));
      }
      typename Target::Values gradients[kTile];
#pragma unroll
      for (int i = 0; i < kTile; ++i) gradients[i] = target.values(dy[i]);
      Geometry::walk(
          Geometry::source(position, looped),
          [&](bool inside, Index pixel) { return source.fetch(inside, pixel); },
          [&](const auto& fetched) { return source.values(fetched); },
          [&](int y, int x) {
            return [&, tap = y * kWidth + x](const auto& values, int pixel) {
              if (!dy[pixel].inside) return;  // its zeros must not meet a NaN of x
#pragma unroll
              for (int depth = 0; depth < Groups::kDepth; ++depth) {
#pragma unroll
                for (int i = 0; i < kVector; ++i) {
                  sums[tap][depth][i] +=
                      values.at[Groups::partner(i, depth)] * gradients[pixel].at[i];
                }
              }
            };
          });
    }
  }

  __shared__ Words<4> scratch[ceil_div(kRows * Lane<Config>::kWidth, 4)];
  // Registers cannot be indexed, but picking them keeps one copy of the loop's body in the code.
#pragma unroll 1
  for (int line = 0; line < kHeight * kWidth * Groups::kDepth; ++line) {
    float values[kVector] = {};
#pragma unroll
    for (int each = 0; each < kHeight * kWidth * Groups::kDepth; ++each) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float sum = sums[each / Groups::kDepth][each % Groups::kDepth][i];
        values[i] = each == line ? sum : values[i];
      }
    }
    const int tap = line / Groups::kDepth;
    const Index first = Index(lane.part) * Config::kWeightCount +
                        Geometry::tap_index(looped, tap / kWidth, tap % kWidth);
    const int source_channel = chunk * Groups::kDepth + line % Groups::kDepth;
    sum_over_rows<kRows, Config::kColumns, kVector>(
        reinterpret_cast<float*>(scratch), values, [&](int within, float total) {
          const int channel = lane.first_channel + within;
          if (channel >= Config::kChannels) return;
          const Index index = first + Groups::weight_index(channel, source_channel);
          store_floats<Config::kResultType, 1>(buffers.at[Config::kResult], index, &total);
        });
  }
}

}  // namespace jaxdnn
