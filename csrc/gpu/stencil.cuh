// Windows that are worked out in registers: pools, and convolutions with narrow groups.
// A thread takes a vector of channels of a tile of Y::kTile x X::kTile target pixels. Each source
// pixel that the tile needs is loaded, and goes through the prologue, once.
//
// An axis is unrolled or looped. An unrolled one lists the kSpan source offsets of a tile, and the
// kUses triples of (source, target, tap) in the order of the taps; to gather.cuh it has one phase
// of one tap. A looped one has tiles of one target, and leaves its taps to gather.cuh.
#pragma once

#include "gather.cuh"
#include "lanes.cuh"

namespace jaxdnn {

template <class Config>
struct Stencil : Gather<Config> {
  using Geometry = Gather<Config>;
  using Index = typename Config::Index;
  using Point = typename Geometry::Point;
  using Z = typename Config::Z;
  using Y = typename Config::Y;
  using X = typename Config::X;

  static constexpr int kTile = Y::kTile * X::kTile;
  static constexpr Index kTiles = Geometry::kPositions * Geometry::kPhases;

  static DEVICE Point in_tile(Point corner, int target) {
    return {corner.sample, corner.z, corner.y + target / X::kTile, corner.x + target % X::kTile};
  }

  // `fetch(inside, pixel)` starts a load, and `finish` turns what it returned into values.
  // `at_tap(y, x)` returns the use(values, target) of an unrolled tap. A target meets its taps in
  // row-major order.
  template <class Fetch, class Finish, class AtTap>
  static DEVICE void walk(Point origin, Fetch&& fetch, Finish&& finish, AtTap&& at_tap) {
    const Index origin_pixel = Geometry::source_pixel(origin);
    const bool in_plane = !Z::kLeavesSource || Geometry::template in_source<Z>(origin.z);
    decltype(fetch(true, origin_pixel)) fetched[Y::kSpan][X::kSpan];
#pragma unroll
    for (int y = 0; y < Y::kSpan; ++y) {
#pragma unroll
      for (int x = 0; x < X::kSpan; ++x) {
        const bool inside = in_plane & reaches<Y>(origin.y, y) & reaches<X>(origin.x, x);
        const Index offset = Index(Y::offset(y)) * X::kSourceSize + X::offset(x);
        fetched[y][x] = fetch(inside, origin_pixel + offset);
      }
    }
    static_for<Y::kSpan>([&](auto line) {
      constexpr int kLine = decltype(line)::value;
      decltype(finish(fetched[0][0])) values[X::kSpan];
#pragma unroll
      for (int x = 0; x < X::kSpan; ++x) values[x] = finish(fetched[kLine][x]);
      static_for<Y::kUses>([&](auto along_y) {
        constexpr int kUse = decltype(along_y)::value;
        if constexpr (Y::use_source(kUse) == kLine) {
          constexpr int kFirstTarget = Y::use_target(kUse) * X::kTile, kTap = Y::use_tap(kUse);
          use_line(values, kFirstTarget, kTap, at_tap);
        }
      });
    });
  }

  static DEVICE Index tap_index(typename Geometry::Tap looped, int y, int x) {
    return looped.index + y * Y::kTapStride + x * X::kTapStride;
  }

 private:
  template <class Values, class AtTap>
  static DEVICE void use_line(const Values* values, int first_target, int tap_y, AtTap& at_tap) {
    static_for<X::kUnrolledTaps>([&](auto tap) {
      constexpr int kTap = decltype(tap)::value;
      const auto use = at_tap(tap_y, kTap);
      static_for<X::first_use(kTap + 1), X::first_use(kTap)>([&](auto number) {
        constexpr int kUse = decltype(number)::value;
        constexpr int kSource = X::use_source(kUse), kTarget = X::use_target(kUse);
        use(values[kSource], first_target + kTarget);
      });
    });
  }

  template <class Axis>
  static DEVICE bool reaches(Index origin, int source) {
    return !Axis::may_leave(source) ||
           Geometry::template in_source<Axis>(origin + Axis::offset(source));
  }
};

// Runs a kind of window over the thread's tiles, and then the epilogue. A Window has the State of
// one target, add(states, origin, tap) for one looped tap, and finish(state, pixel, anchor).
template <class Config, class Window>
DEVICE void gather_windows(const Buffers& buffers, const Lane<Config>& lane) {
  using Index = typename Config::Index;
  using Geometry = Stencil<Config>;
  using Epilogue = Pointwise<typename Config::Epilogue, Config::kVector>;
  constexpr int kTile = Geometry::kTile;
  constexpr Index kStride = Index(Config::kParts) * Config::kRows;

  typename Epilogue::Sums sums;
  if (lane.has_channels()) {
    const Window window(buffers, lane);
    const auto constants = Epilogue::load_constants(buffers, lane.channel);
#pragma unroll 1
    for (Index tile = Index(lane.part) * Config::kRows + lane.row; tile < Geometry::kTiles;
         tile += kStride) {
      const auto phase = Geometry::phase(tile % Geometry::kPhases);
      const auto position = Geometry::position(tile / Geometry::kPhases);
      const auto corner = Geometry::target(position, phase);

      // The epilogue's loads go first, so that their wait overlaps the window's.
      typename Epilogue::Loaded loaded[kTile] = {};
#pragma unroll
      for (int target = 0; target < kTile; ++target) {
        const auto at = Geometry::in_tile(corner, target);
        if (Geometry::in_target(at)) {
          Epilogue::load(buffers, Geometry::target_pixel(at), lane.channel, loaded[target]);
        }
      }

      typename Window::State states[kTile];
      const int taps = Geometry::tap_count(phase);
#pragma unroll Config::kTapUnroll
      for (int number = 0; number < taps; ++number) {
        const auto tap = Geometry::tap(phase, number);
        window.add(states, Geometry::source(position, tap), tap);
      }

#pragma unroll
      for (int target = 0; target < kTile; ++target) {
        const auto at = Geometry::in_tile(corner, target);
        if (!Geometry::in_target(at)) continue;
        const Index pixel = Geometry::target_pixel(at);
        float anchor[Config::kVector];
        window.finish(states[target], pixel, anchor);
#pragma unroll
        for (float& value : anchor) value = rounded<Config::kAnchorType>(value);
        const auto outputs = Epilogue::apply(constants, loaded[target], anchor, sums);
        Epilogue::store(buffers, pixel, lane.channel, outputs);
      }
    }
  }
  lane.template store_sums<typename Config::Epilogue>(buffers, sums);
}

}  // namespace jaxdnn
