// A tile is a box of positions. This stages the source that it reaches, padding included, and
// lists the addresses of its pixels and taps.
#pragma once

#include "csrc/cpu/channels.h"

namespace jaxdnn::cpu {
namespace {

constexpr int kLastAxis = kAxes - 1;

struct Tile {
  Range along[kAxes];
};

struct Phase {
  Index along[kAxes];
};

JAXDNN_INLINE Index positions(const Axis& axis) {
  return ceil_div(axis.target_size, axis.target_step);
}

Index count_tiles(const Plan& plan) {
  Index tiles = 1;
  for (const Axis& axis : plan.axes) tiles *= ceil_div(positions(axis), axis.tile);
  return tiles;
}

Tile tile_at(const Plan& plan, Index number) {
  Tile tile;
  for (int i = kLastAxis; i >= 0; --i) {
    tile.along[i] = take_piece(number, positions(plan.axes[i]), plan.axes[i].tile);
  }
  return tile;
}

JAXDNN_INLINE Index count_samples(const Axis& axis, Index positions) {
  return (positions - 1) * axis.position_step + axis.span;
}

JAXDNN_INLINE Index segment_pitch(const Axis& axis) {
  return count_samples(axis, axis.tile) * axis.pitch;
}

// Where a segment starts in the source, and which of its samples are not padding.
struct Samples {
  Index start, begin, end;
};

JAXDNN_INLINE Samples samples_inside(const Axis& axis, Range positions, Index segment) {
  const Index start = positions.first * axis.source_step + axis.segments.values[segment];
  const Index end = min(count_samples(axis, positions.count),
                        ceil_div(max(0, axis.source_size - start), axis.sample_step));
  return {start, min(end, ceil_div(max(0, -start), axis.sample_step)), end};
}

// With `inside` false, an outer axis is in the padding. `pixel` counts along the outer axes.
template <int kAxis = 0>
void stage_box(const Plan& plan, const Tile& tile, const Slice& slice, const void* source,
               float* staged, Index pixel = 0, bool inside = true) {
  const Axis& axis = plan.axes[kAxis];
  const Index samples = count_samples(axis, tile.along[kAxis].count), step = axis.sample_step;
  for (Index segment = 0; segment < axis.segments.size; ++segment, staged += segment_pitch(axis)) {
    const auto [start, begin, end] =
        inside ? samples_inside(axis, tile.along[kAxis], segment) : Samples{};
    const Index origin = pixel * axis.source_size + start;
    if constexpr (kAxis < kLastAxis) {
      for (Index i = 0; i < samples; ++i) {
        stage_box<kAxis + 1>(plan, tile, slice, source, staged + i * axis.pitch, origin + i * step,
                             begin <= i && i < end);
      }
    } else {
      __builtin_memset(staged, 0, begin * axis.pitch * sizeof(float));
      if (begin < end) {
        load_pixels(plan, plan.source, slice, source, origin + begin * step, step,
                    staged + begin * axis.pitch, end - begin);
      }
      __builtin_memset(staged + end * axis.pitch, 0, (samples - end) * axis.pitch * sizeof(float));
    }
  }
}

const float* stage_source(const Plan& plan, const Worker& worker, const Tile& tile,
                          const Slice& slice) {
  if (!plan.source.in_place) {
    float* staged = region<float>(worker, plan.scratch.source);
    stage_box(plan, tile, slice, worker.operands[0], staged);
    return staged;
  }
  Index offset = first_channel(plan.source, slice);
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = plan.axes[i];
    offset += (tile.along[i].first * axis.source_step + axis.segments.values[0]) * axis.pitch;
  }
  return static_cast<const float*>(worker.operands[0]) + offset;
}

// Calls body(offset in the staged source, pixel of the target, count) for each of the tile's lines
// along the last axis.
template <int kAxis = 0, class Body>
JAXDNN_INLINE void for_each_line(const Plan& plan, const Tile& tile, const Phase& phase, Body body,
                                 Index staged = 0, Index pixel = 0) {
  const Axis& axis = plan.axes[kAxis];
  const Index first = tile.along[kAxis].first * axis.target_step + phase.along[kAxis];
  Index count = tile.along[kAxis].count;
  if (first + (count - 1) * axis.target_step >= axis.target_size) --count;
  pixel = pixel * axis.target_size + first;
  if constexpr (kAxis == kLastAxis) {
    body(staged, pixel, count);
  } else {
    for (Index i = 0; i < count; ++i) {
      for_each_line<kAxis + 1>(plan, tile, phase, body,
                               staged + i * axis.position_step * axis.pitch,
                               pixel + i * axis.target_step);
    }
  }
}

JAXDNN_INLINE void fill_steps(Index* table, Index count, Index first, Index step) {
  typedef Index Indices __attribute__((vector_size(4 * sizeof(Index)), aligned(sizeof(Index))));
  Indices four = {first, first + step, first + 2 * step, first + 3 * step};
  Index i = 0;
  for (; i + 4 <= count; i += 4, four += 4 * step) *(Indices*)(table + i) = four;
  for (; i < count; ++i) table[i] = first + i * step;
}

JAXDNN_INLINE Index staged_step(const Plan& plan) {
  return plan.axes[kLastAxis].position_step * plan.axes[kLastAxis].pitch;
}

// Moves on to the next phase, or returns false after the last.
bool advance(const Plan& plan, Phase& phase) {
  for (int i = kLastAxis; i >= 0; --i) {
    if (++phase.along[i] < plan.axes[i].phase_starts.size - 1) return true;
    phase.along[i] = 0;
  }
  return false;
}

Index count_taps(const Plan& plan, const Phase& phase) {
  Index taps = 1;
  for (int i = 0; i < kAxes; ++i) {
    const Index* start = plan.axes[i].phase_starts.values + phase.along[i];
    taps *= start[1] - start[0];
  }
  return taps;
}

Index count_taps(const Plan& plan) {
  Index taps = 1;
  for (const Axis& axis : plan.axes) taps *= axis.tap_floats.size;
  return taps;
}

struct Tap {
  Index number, staged, weight;
};

template <int kAxis, class Body>
JAXDNN_INLINE void walk_taps(const Plan& plan, const Phase& phase, Body& body, Index& number,
                             Index staged, Index weight) {
  if constexpr (kAxis == kAxes) {
    body(Tap{number++, staged, weight});
  } else {
    const Axis& axis = plan.axes[kAxis];
    const Index* start = axis.phase_starts.values + phase.along[kAxis];
    for (Index i = start[0]; i < start[1]; ++i) {
      walk_taps<kAxis + 1>(plan, phase, body, number, staged + axis.tap_floats.values[i],
                           weight + axis.tap_weights.values[i]);
    }
  }
}

template <class Body>
JAXDNN_INLINE void for_each_tap(const Plan& plan, const Phase& phase, Body body) {
  Index number = 0;
  walk_taps<0>(plan, phase, body, number, 0, 0);
}

// Visits every tap, one phase after another.
template <class Body>
JAXDNN_INLINE void for_each_tap(const Plan& plan, Body body) {
  Phase phase = {};
  Index number = 0;
  do {
    walk_taps<0>(plan, phase, body, number, 0, 0);
  } while (advance(plan, phase));
}

// The staged offset of each (tap, source unit).
void list_taps(const Plan& plan, Index units, Index* table) {
  for_each_tap(plan, [&](Tap tap) {
    fill_steps(table + tap.number * units, units, tap.staged, unit_floats(plan.source));
  });
}

}  // namespace
}  // namespace jaxdnn::cpu
