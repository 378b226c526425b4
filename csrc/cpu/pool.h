// Pooling windows and their gradients, with channels last. Both gather: a pixel of the target lists
// the source's pixels that reach it, and then goes through them for each vector of channels.
// An axis's tap_weights add up to the tap's number, which is what a window's choice holds.
#pragma once

#include "csrc/cpu/functions.h"
#include "csrc/cpu/tile.h"

namespace jaxdnn::cpu {
namespace {

constexpr Index kPoolChunk = 64;  // terms of one running sum

struct PoolTap {
  Index source, number;
};

struct PoolPixel {
  const PoolTap* taps;
  Index tap_count;
  Index target, channels;
};

// Those of a target's pixel that are not padding, in row-major order.
template <int kAxis = 0>
JAXDNN_INLINE void list_window(const Plan& plan, const Index* target, PoolTap*& end,
                               Index pixel = 0, Index number = 0) {
  if constexpr (kAxis == kAxes) {
    *end++ = {pixel * plan.source.width, number};
  } else {
    const Axis& axis = plan.axes[kAxis];
    const Index step = axis.target_step, at = target[kAxis];
    const Index position = step == 1 ? at : at / step;
    const Index* start = axis.phase_starts.values + (at - position * step);
    const Index origin = position * axis.source_step + axis.segments.values[0];
    for (Index tap = start[0]; tap < start[1]; ++tap) {
      const Index source = origin + axis.tap_floats.values[tap];
      if (!within(source, axis.source_size)) continue;
      list_window<kAxis + 1>(plan, target, end, pixel * axis.source_size + source,
                             number + axis.tap_weights.values[tap]);
    }
  }
}

// The last vector may overlap the one before it.
template <class Body>
JAXDNN_INLINE void for_each_vector(Index channels, Body body) {
  if (channels < kLanes) return body(0, channels);
  for (Index next = 0; next < channels; next += kLanes) body(min(next, channels - kLanes), kLanes);
}

// With choices, only the windows that chose a tap pass their gradient to it.
template <class T>
void add_window(const PoolPixel pixel, const T* source, const Byte* choices, T* target) {
  for_each_vector(pixel.channels, [&](Index channel, Index lanes) __attribute__((always_inline)) {
    Vector total = {};
    for (Index first = 0; first < pixel.tap_count; first += kPoolChunk) {
      Vector sum = {};
      for (Index i = first; i < min(first + kPoolChunk, pixel.tap_count); ++i) {
        const auto [at, number] = pixel.taps[i];
        const Vector value = load_lanes(source + at + channel, 1, lanes);
        sum += !choices                                                        ? value
               : load_lanes(choices + at + channel, 1, lanes) == float(number) ? value
                                                                               : Vector{};
      }
      total += sum;
    }
    store_lanes(target + pixel.target + channel, 1, lanes, total);
  });
}

// A minimum is the maximum with a `sign` of -1. Either result may be absent. A window that holds
// nothing beyond the identity chooses its first tap, be that padding.
template <class T>
void search_window(const PoolPixel pixel, float sign, const T* source, T* target, Byte* choices) {
  for_each_vector(pixel.channels, [&](Index channel, Index lanes) __attribute__((always_inline)) {
    Vector best = splat(-__builtin_inff()), chosen = {};
    for (Index i = 0; i < pixel.tap_count; ++i) {
      const Vector value = sign * load_lanes(source + pixel.taps[i].source + channel, 1, lanes);
      chosen = value > best ? splat(float(pixel.taps[i].number)) : chosen;
      best = maximum(best, value);
    }
    if (target) store_lanes(target + pixel.target + channel, 1, lanes, sign * best);
    if (choices) store_lanes(choices + pixel.target + channel, 1, lanes, chosen);
  });
}

Index count_target_pixels(const Plan& plan) {
  Index pixels = 1;
  for (const Axis& axis : plan.axes) pixels *= axis.target_size;
  return pixels;
}

Index count_pool_tasks(const Plan& plan) {
  return ceil_div(count_target_pixels(plan), plan.blocking.band);
}

template <class Body>
JAXDNN_INLINE void for_each_window(const Plan& plan, const Worker& worker, Index task, Body body) {
  const Range band = take_piece(task, count_target_pixels(plan), plan.blocking.band);
  Index target[kAxes], rest = band.first;
  for (int i = kLastAxis; i >= 0; --i)
    target[i] = take_piece(rest, plan.axes[i].target_size, 1).first;
  PoolTap* taps = region<PoolTap>(worker, plan.scratch.taps);
  for (Index pixel = band.first; pixel < band.first + band.count; ++pixel) {
    PoolTap* end = taps;
    list_window(plan, target, end);
    with_type(plan.source.type, [&](auto element) {
      body(element, PoolPixel{taps, end - taps, pixel * plan.source.width, plan.source.width});
    });
    for (int i = kLastAxis; i >= 0 && ++target[i] == plan.axes[i].target_size; --i) target[i] = 0;
  }
}

template <bool kFromChoices>
void add_windows_task(const Plan& plan, Worker& worker, Index task) {
  const Byte* choices = kFromChoices ? static_cast<const Byte*>(worker.operands[1]) : nullptr;
  for_each_window(plan, worker, task, [&](auto element, const PoolPixel& pixel) {
    using T = decltype(element);
    add_window(pixel, static_cast<const T*>(worker.operands[0]), choices,
               static_cast<T*>(worker.results[0]));
  });
}

template <int kSign>
void search_windows_task(const Plan& plan, Worker& worker, Index task) {
  for_each_window(plan, worker, task, [&](auto element, const PoolPixel& pixel) {
    using T = decltype(element);
    search_window(pixel, kSign, static_cast<const T*>(worker.operands[0]),
                  static_cast<T*>(worker.results[0]), static_cast<Byte*>(worker.results[1]));
  });
}

}  // namespace
}  // namespace jaxdnn::cpu
