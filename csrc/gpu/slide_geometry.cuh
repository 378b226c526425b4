// Where the threads of depthwise.cuh work. A thread has a *strip*, which is a tile of the axes Z
// and X, and slides it along Y through a *piece* of the rows of the whole batch.
//
// Along every axis a tile has kSources sources and kTargets targets, kSpacing apart. With a dilated
// filter the spacing is the dilation, so that the tile looks like that of a dense filter.
// The tile's kTaps taps are unrolled, and a longer filter is kLoops times that.
#pragma once

#include "lanes.cuh"

namespace jaxdnn {

template <class Constants, class Index>
struct SlideAxis : Constants {
  using C = Constants;

  // The unrolled tap that joins a source to a target, or -1.
  static DEVICE int tap(int source, int target) {
    const int distance = C::kTapBase + source * C::kTapPerSource + target * C::kTapPerTarget;
    const bool joins = distance >= 0 && distance % C::kTapGap == 0;
    return joins && distance / C::kTapGap < C::kTaps ? distance / C::kTapGap : -1;
  }

  // The last loop may have fewer taps than the others.
  static DEVICE bool has_tap(int loop, int tap) {
    return (C::kLoops - 1) * C::kTaps + tap < C::kFilter || loop * C::kTaps + tap < C::kFilter;
  }

  static DEVICE Index weight_index(int loop, int tap) {
    return C::kFirstWeight + Index(loop * C::kTaps + tap) * C::kWeightStride;
  }

  static DEVICE Index position(Index strip) {
    return strip / C::kSpacing * (C::kTile * C::kSpacing) + strip % C::kSpacing;
  }

  static DEVICE Index source_origin(Index position, int loop) {
    return position * C::kSourceStep + C::kFirstSource + Index(loop) * C::kLoopStep;
  }

  // The origins of all strips and loops lie between two constants, which settle most of these.
  static DEVICE bool is_padding(int source) {
    const Index offset = Index(source) * C::kSpacing;
    return C::kHighestOrigin + offset < 0 || C::kLowestOrigin + offset >= C::kSourceSize;
  }

  static DEVICE bool in_source(Index origin, int source) {
    const Index offset = Index(source) * C::kSpacing;
    return !is_padding(source) &
           (C::kLowestOrigin + offset >= 0 || origin >= next_origin(-offset)) &
           (C::kHighestOrigin + offset < C::kSourceSize ||
            origin < next_origin(C::kSourceSize - offset));
  }

  // Rounds a bound up to an origin that occurs, so that the sources of one edge share one test.
  static DEVICE Index next_origin(Index bound) {
    constexpr Index kStep = C::kSpacing * C::kLoops == 1 ? C::kTile * C::kSourceStep : 1;
    return C::kLowestOrigin + ceil_div(bound - C::kLowestOrigin, kStep) * kStep;
  }

  static DEVICE bool in_target(Index origin, int target) {
    const Index room = C::kTargetSize - Index(target) * C::kSpacing;
    return C::kHighestTarget < room || origin < room;
  }
};

// Calls body(i) for each i below kCount, unrolled.
template <int kCount, class Body>
DEVICE void unrolled(Body&& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// Calls body(y, z, x) for each point of a box, unrolled.
template <int kY, int kZ, int kX, class Body>
DEVICE void unrolled(Body&& body) {
#pragma unroll
  for (int y = 0; y < kY; ++y) {
#pragma unroll
    for (int z = 0; z < kZ; ++z) {
#pragma unroll
      for (int x = 0; x < kX; ++x) body(y, z, x);
    }
  }
}

template <class Config>
struct Slider {
  using Index = typename Config::Index;
  using Z = SlideAxis<typename Config::Z, Index>;
  using Y = SlideAxis<typename Config::Y, Index>;
  using X = SlideAxis<typename Config::X, Index>;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kChannelTiles = ceil_div(Config::kLanes, kColumns);
  static constexpr int kLoops = Z::kLoops * Y::kLoops * X::kLoops;
  static constexpr Index kStrips = Index(Z::kStrips) * X::kStrips;
  // Rows count through the samples, and within one through the residues of Y's spacing.
  static constexpr Index kAllRows = Index(Config::kBatch) * Y::kSpacing * Config::kPeriod;

  struct Loop {
    int z, y, x;
  };
  // The part of a piece that lies in one sample and residue.
  struct Stretch {
    Index sample, residue, begin, end;
  };

  int row, column, first_lane;
  Index part, piece, z, x;

  // Neighbouring threads take neighbouring memory: channels, or strips of a plane.
  explicit DEVICE Slider(u32 block)
      : row(Config::kPlanar ? threadIdx.x % kRows : threadIdx.x / kColumns),
        column(Config::kPlanar ? threadIdx.x / kRows : threadIdx.x % kColumns),
        first_lane(block % kChannelTiles * kColumns),
        part(block / kChannelTiles) {
    const Index worker = part * kRows + row, strip = worker % kStrips;
    piece = worker / kStrips;
    // Strips that are neighbours along Z share the most.
    z = Z::position(Config::kPlanar ? strip / X::kStrips % Z::kStrips : strip % Z::kStrips);
    x = X::position(Config::kPlanar ? strip % X::kStrips : strip / Z::kStrips % X::kStrips);
  }

  DEVICE int lane() const { return first_lane + column; }

  DEVICE bool has_work() const {
    return piece < Config::kPieces && (Config::kLanes % kColumns == 0 || lane() < Config::kLanes);
  }

  static DEVICE Loop loop(u32 number) {
    return {int(number / (Y::kLoops * X::kLoops) % Z::kLoops), int(number / X::kLoops % Y::kLoops),
            int(number % X::kLoops)};
  }

  static DEVICE bool has_tap(Loop loop, int y, int z, int x) {
    return Y::has_tap(loop.y, y) & Z::has_tap(loop.z, z) & X::has_tap(loop.x, x);
  }

  // In w, of a channel of y.
  static DEVICE Index channel_index(int channel) {
    return Index(channel / Config::kMultiplier) * Config::kGroupStride +
           Index(channel % Config::kMultiplier) * Config::kMemberStride;
  }

  static DEVICE Index tap_index(Loop loop, int y, int z, int x) {
    return Y::weight_index(loop.y, y) + Z::weight_index(loop.z, z) + X::weight_index(loop.x, x);
  }

  template <class Body>
  DEVICE void for_each_stretch(Body&& body) const {
    constexpr Index kPeriod = Config::kPeriod, kLength = Config::kLength;
    const Index first = piece * kLength, last = least(first + kLength, kAllRows);
    Index line = first / kPeriod;
#pragma unroll 1
    do {
      const Index begin = greatest(first - line * kPeriod, Index(0));
      const Index end = least(last - line * kPeriod, Index(Config::kSlideRows));
      if (begin < end) body(Stretch{line / Y::kSpacing, line % Y::kSpacing, begin, end});
    } while (kPeriod % kLength != 0 && ++line * kPeriod < last);
  }

  // Adds up each column's `values`, and calls store(number, element, lane, total).
  template <int kCount, int kVector, class Store>
  DEVICE void sum_over_workers(const float (&values)[kCount][kVector], Store&& store) const {
    constexpr int kThreads = kRows * kColumns, kWidth = kColumns * kVector;
    constexpr int kAtOnce = least(kCount, greatest(1, Config::kScratch / (kThreads * kVector)));
    __shared__ Words<4> memory[ceil_div(kAtOnce * kThreads * kVector, 4)];
    float* scratch = reinterpret_cast<float*>(memory);
    unrolled<ceil_div(kCount, kAtOnce)>([&](int round) {
      const int first = round * kAtOnce, count = least(kAtOnce, kCount - first);
      if (round > 0) __syncthreads();
      unrolled<kAtOnce>([&](int i) {
        const int index = (i * kRows + row) * kWidth + column * kVector;
        if (i < count) store_floats<Type::float32, kVector>(scratch, index, values[first + i]);
      });
      __syncthreads();
#pragma unroll 1
      for (int start = 0; start < count * kWidth; start += kThreads) {
        const u32 number = (start + threadIdx.x) / kWidth, within = (start + threadIdx.x) % kWidth;
        const int lane = first_lane + within / kVector;
        if (number >= count || lane >= Config::kLanes) continue;
        float total = 0;
#pragma unroll 16
        for (int each = 0; each < kRows; ++each) {
          total += scratch[(number * kRows + each) * kWidth + within];
        }
        store(first + number, within % kVector, lane, total);
      }
    });
  }
};

}  // namespace jaxdnn
