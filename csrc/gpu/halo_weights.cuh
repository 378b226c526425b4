// The weights as halo_gather multiplies by them: a banded matrix, with zeros where a tap misses a
// pixel of the position or a channel belongs to another group. Its order in memory is
//
//   (set, slab, bundle, warp along N, step, tap along Y, fragment, half of K, column, chunk).
//
// A set is the target channels of one block: kBundles whole bundles, or a slice of one.
#pragma once

#include "halo.cuh"
#include "matrix.cuh"

namespace jaxdnn {

template <class Config>
struct HaloBand {
  using Index = typename Config::Index;
  using Units = Matrix<Config::kType, Config::kOnUnits>;
  using Z = typename Config::Z;
  using Y = typename Config::Y;
  using X = typename Config::X;

  // The channels of a bundle.
  static constexpr int kSources = Config::kBundleGroups * Config::kSourceChannels;
  static constexpr int kTargets = Config::kBundleGroups * Config::kTargetChannels;
  static constexpr int kAllBundles = Config::kGroups / Config::kBundleGroups;
  static constexpr int kSlices = ceil_div(kTargets, Config::kSlice);
  static constexpr int kColumns = Z::kSpan * Y::kSpan * X::kSpan * Config::kSlice;

  static constexpr int kFragmentBytes = 2 * Units::kN * 16;
  static constexpr int kStepBytes = Config::kTapsY * Config::kFragmentsN * kFragmentBytes;
  static constexpr int kWarpBytes = Config::kSteps * kStepBytes;
  static constexpr int kSlabBytes = Config::kBundles * Config::kWarpsN * kWarpBytes;

  static DEVICE int first_bundle(u32 set) { return set / kSlices * Config::kBundles; }

  // Negative where a ragged set has none.
  static DEVICE int target_channel(u32 set, u32 bundle, u32 within_slice) {
    const int number = first_bundle(set) + bundle;
    const int channel = set % kSlices * Config::kSlice + within_slice;
    return number < kAllBundles && channel < kTargets ? number * kTargets + channel : -1;
  }

  static DEVICE Pixel<u32> pixel_of(u32 column) {
    const u32 number = column / Config::kSlice;
    return {0, number / (X::kSpan * Y::kSpan) % Z::kSpan, number / X::kSpan % Y::kSpan,
            number % X::kSpan};
  }

  static DEVICE int chunk_offset(int column, int k) {
    return (k / Units::kChunk * Units::kN + column) * 16;
  }

  // The source channel counts within its group, and the target channel through all.
  static DEVICE float weight(const Buffers& buffers, int target, int source, Index tap) {
    const Index index = Index(target / Config::kTargetChannels) * Config::kGroupStride +
                        Index(target % Config::kTargetChannels) * Config::kTargetStride +
                        Index(source) * Config::kSourceStride + tap;
    float value;
    load_floats<Config::kType, 1>(buffers.at[Config::kWeights], index, &value);
    return value;
  }

  // Adds the filter index that joins a pixel of the position to one of its window, if any does.
  template <class Axis>
  static DEVICE bool find_tap(int target, int source, Index& index) {
    constexpr int kStep = Axis::kOffsetStep > 0 ? Axis::kOffsetStep : 1;
    const int phase = target % Axis::kTargetStep;
    const int distance = Axis::kWindowStart + source -
                         target / Axis::kTargetStep * Axis::kSourceStep - Axis::first_offset(phase);
    const int tap = distance / kStep;
    index += Index(Axis::first_index(phase) + tap * Axis::kIndexStep) * Axis::kTapStride;
    return distance >= 0 && distance % kStep == 0 && tap < Axis::taps(phase);
  }
};

// A thread makes one word.
template <class Config>
DEVICE void halo_weights(const Buffers& buffers) {
  using Band = HaloBand<Config>;
  using Units = typename Band::Units;
  const u32 word = blockIdx.x * Config::kPackThreads + threadIdx.x;
  u32 rest = word;
  const auto take = [&](u32 count) {
    const u32 digit = rest % count;
    rest /= count;
    return int(digit);
  };
  const int k = take(4) * Units::kPerWord, n = take(Units::kN), half = take(2);
  const int fragment = take(Config::kFragmentsN), tap_y = take(Config::kTapsY);
  const int chunk = 2 * take(Config::kSteps) + half;
  const int column = (take(Config::kWarpsN) * Config::kFragmentsN + fragment) * Units::kN + n;
  const int bundle = take(Config::kBundles), slab = take(Config::kSlabs), set = rest;
  if (set >= Config::kSets) return;

  const Pixel<u32> pixel = Band::pixel_of(column);
  const int target = Band::target_channel(set, bundle, column % Config::kSlice);
  const int group = target % Band::kTargets / Config::kTargetChannels;
  float values[2] = {};
#pragma unroll
  for (int i = 0; i < Units::kPerWord; ++i) {
    const int element = Config::chunk_element(chunk) + k + i;  // negative in a chunk of padding
    const int source =
        slab * Config::kSlab + element % Config::kSlab - group * Config::kSourceChannels;
    typename Config::Index tap = 0;
    if (element >= 0 && column < Band::kColumns && target >= 0 && source >= 0 &&
        source < Config::kSourceChannels &&
        Band::template find_tap<typename Band::Z>(pixel.z, Config::chunk_z(chunk), tap) &&
        Band::template find_tap<typename Band::Y>(pixel.y, Config::tap_y(tap_y), tap) &&
        Band::template find_tap<typename Band::X>(pixel.x, element / Config::kSlab, tap)) {
      values[i] = Band::weight(buffers, target, source, tap);
    }
  }
  u32 bits;
  pack<Config::kType, Units::kPerWord>(values, &bits);
  bits = Units::operand(bits);
  store_words<Type::float32, 1>(buffers.at[Config::kPacked], word, &bits);
}

}  // namespace jaxdnn
