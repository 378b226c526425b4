// Pools and their gradients, as windows for stencil.cuh. Every gradient is a gather: a pixel of dx
// adds up the windows that hold it, or those of them that chose it, in a fixed order.
#pragma once

#include "stencil.cuh"

namespace jaxdnn {

// A vector of chosen taps as it lies in memory: bytes, or words for windows of more than 256 taps.
template <class Config>
struct Choices {
  using Index = typename Config::Index;
  static constexpr int kVector = Config::kVector;
  static constexpr Type kStoredAs = Config::kWideChoices ? Type::float32 : Type::boolean;
  static constexpr int kPerWord = 4 / size_of(kStoredAs);
  static constexpr u32 kMask = Config::kWideChoices ? ~0u : 0xffu;

  u32 words[ceil_div(kVector, kPerWord)] = {};

  DEVICE void add(int i, u32 tap) { words[i / kPerWord] += tap << i % kPerWord * 8; }
  DEVICE bool is(int i, u32 tap) const {
    return ((words[i / kPerWord] ^ tap << i % kPerWord * 8) & kMask << i % kPerWord * 8) == 0;
  }

  DEVICE void load(const Buffers& buffers, Index pixel, int channel) {
    const Index index = pixel * Config::kChannels + channel;
    load_words<kStoredAs, kVector>(buffers.at[Config::kChoices], index, words);
  }
  DEVICE void store(const Buffers& buffers, Index pixel, int channel) const {
    const Index index = pixel * Config::kChannels + channel;
    store_words<kStoredAs, kVector>(buffers.at[Config::kChoices], index, words);
  }
};

// The maximum or the minimum, and with a buffer kChoices the first tap that holds it.
template <class Config>
struct ExtremeWindow {
  using Index = typename Config::Index;
  using Geometry = Stencil<Config>;
  using Source = Operand<typename Config::Source, Config::kVector>;
  static constexpr int kVector = Config::kVector;
  static constexpr u32 kInfinity = Config::kIsMax ? 0xff800000u : 0x7f800000u;

  // Tap 0 comes first, and sets it.
  struct State {
    float best[kVector] = {};
    u32 choice[kVector] = {};
  };

  Source source;

  DEVICE ExtremeWindow(const Buffers& buffers, const Lane<Config>& lane)
      : source(buffers, lane.channel) {}

  static DEVICE void meet(State& state, const float* values, int tap, bool is_first) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float value = values[i], best = state.best[i];
      if (Config::kIsMax ? value > best : value < best) state.choice[i] = tap;
      const float better = Config::kIsMax ? max_or_nan(best, value) : min_or_nan(best, value);
      state.best[i] = is_first ? value : better;
    }
  }

  DEVICE void add(State* states, typename Geometry::Point origin,
                  typename Geometry::Tap looped) const {
    Geometry::walk(
        origin, [&](bool inside, Index pixel) { return source.fetch(inside, pixel); },
        [&](const auto& fetched) { return source.template values<kInfinity>(fetched); },
        [&](int y, int x) {
          const int tap = Geometry::tap_index(looped, y, x);
          const bool is_first = y == 0 && x == 0 && tap == 0;
          return [=](const auto& values, int target) {
            meet(states[target], values.at, tap, is_first);
          };
        });
  }

  DEVICE void finish(const State& state, Index pixel, float* anchor) const {
    Choices<Config> choices;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      anchor[i] = state.best[i];
      choices.add(i, state.choice[i]);
    }
    if constexpr (Config::kChoices >= 0) choices.store(source.buffers, pixel, source.channel);
  }
};

// The sum of the sources, and with a buffer kChoices only of those that chose the target.
template <class Config>
struct SumWindow {
  using Index = typename Config::Index;
  using Geometry = Stencil<Config>;
  using Source = Operand<typename Config::Source, Config::kVector>;
  static constexpr int kVector = Config::kVector;

  struct State {
    typename Config::Sum sum[kVector] = {};
  };
  template <class Data>
  struct WithChoices {
    Data data;
    Choices<Config> choices;
  };

  Source source;

  DEVICE SumWindow(const Buffers& buffers, const Lane<Config>& lane)
      : source(buffers, lane.channel) {}

  DEVICE void add(State* states, typename Geometry::Point origin,
                  typename Geometry::Tap looped) const {
    Geometry::walk(
        origin,
        [&](bool inside, Index pixel) {
          WithChoices<typename Source::Fetched> fetched{source.fetch(inside, pixel)};
          if constexpr (Config::kChoices >= 0) {
            if (inside) fetched.choices.load(source.buffers, pixel, source.channel);
          }
          return fetched;
        },
        [&](const auto& fetched) {
          return WithChoices<typename Source::Values>{source.values(fetched.data), fetched.choices};
        },
        [&](int y, int x) {
          const int tap = Geometry::tap_index(looped, y, x);
          return [=](const auto& values, int target) {
#pragma unroll
            for (int i = 0; i < kVector; ++i) {
              if (Config::kChoices < 0 || values.choices.is(i, tap)) {
                states[target].sum[i] += values.data.at[i];
              }
            }
          };
        });
  }

  DEVICE void finish(const State& state, Index, float* anchor) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) anchor[i] = state.sum[i];
  }
};

template <class Config>
DEVICE void pool_extremes(const Buffers& buffers) {
  gather_windows<Config, ExtremeWindow<Config>>(buffers, Lane<Config>(blockIdx.x));
}

template <class Config>
DEVICE void pool_sums(const Buffers& buffers) {
  gather_windows<Config, SumWindow<Config>>(buffers, Lane<Config>(blockIdx.x));
}

// The sum over a whole image. A block takes one sample, and its rows share out the pixels.
template <class Config>
DEVICE void pool_image_sums(const Buffers& buffers) {
  using Index = typename Config::Index;
  using Source = Operand<typename Config::Source, Config::kVector>;
  using Epilogue = Pointwise<typename Config::Epilogue, 1>;
  constexpr int kVector = Config::kVector, kRows = Config::kRows, kUnroll = Config::kUnroll;
  constexpr Index kPixels = Config::Source::kSamplePixels;

  const Lane<Config> lane(blockIdx.x);
  const Index sample = lane.part;
  float sums[kVector] = {};
  if (lane.has_channels()) {
    const Source source(buffers, lane.channel);
#pragma unroll 1
    for (Index first = lane.row; first < kPixels; first += kUnroll * kRows) {
      typename Source::Fetched fetched[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const Index pixel = first + i * kRows;
        fetched[i] = source.fetch(pixel < kPixels, sample * kPixels + pixel);
      }
#pragma unroll
      for (const auto& each : fetched) {
        const auto values = source.values(each);
#pragma unroll
        for (int i = 0; i < kVector; ++i) sums[i] += values.at[i];
      }
    }
  }

  __shared__ Words<4> scratch[ceil_div(kRows * Lane<Config>::kWidth, 4)];
  sum_over_rows<kRows, Config::kColumns, kVector>(
      reinterpret_cast<float*>(scratch), sums, [&](int within, float total) {
        const int channel = lane.first_channel + within;
        if (channel >= Config::kChannels) return;
        typename Epilogue::Loaded loaded;
        typename Epilogue::Sums terms;
        Epilogue::load(buffers, sample, channel, loaded);
        const float anchor = rounded<Config::kAnchorType>(total);
        const auto constants = Epilogue::load_constants(buffers, channel);
        Epilogue::store(buffers, sample, channel,
                        Epilogue::apply(constants, loaded, &anchor, terms));
        for (int sum = 0; sum < Config::Epilogue::kSums; ++sum) {
          Epilogue::store_partial(buffers, sample, sum, channel, terms.at[0][sum]);
        }
      });
}

}  // namespace jaxdnn
