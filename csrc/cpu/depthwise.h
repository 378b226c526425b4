// Depthwise layers, all three passes. These are bound by memory, so no float32 array is staged:
// a strip of neighbouring pixels stays in registers while the source slides past it, one vector of
// channels at a time, and padding is skipped. The last vector may overlap the one before it.
//
// The strip holds sums and the taps hold weights, except in wgrad: there the strip holds dy and the
// taps hold sums. An axis's tap_floats count source elements from its first offset.
#pragma once

#include "csrc/cpu/wgrad.h"

namespace jaxdnn::cpu {
namespace {

constexpr int kMaxStripTaps = 7;
constexpr int kStripWidths[] = {8, 7, 4, 2, 1};
constexpr int kStripWidthCount = sizeof kStripWidths / sizeof(int);

// A line of the source that lies inside it, and the first of the taps that read it.
struct Line {
  Index source, tap;
};

struct Strip {
  const float* source;
  Index first;      // the offset in each line of the strip's first sample, which may be padding
  uint32_t inside;  // a bit for each sample that is not padding
  Index newest[2];  // the lines that no earlier line of the target has read
  const Line* lines;
  Index line_count;
  float* taps;
  Index tap_step, block_step;
  float* target;
  Index target_step, channels;
};

template <bool kWgrad, int kTaps, int kStep, int kWidth>
void slide(const Strip& shared) {
  constexpr int kSamples = (kWidth - 1) * kStep + kTaps;
  const Strip strip = shared;
  const float* later = strip.source + strip.first + 2 * kWidth * kStep * strip.channels;
  float* block = strip.taps;
  for (Index next = 0; next < strip.channels; next += kLanes, block += strip.block_step) {
    const Index channel = min(next, strip.channels - kLanes);
    // The strip's strided accesses defeat the hardware's prefetcher, so each vector fetches its
    // share of what comes two strips later.
    for (int i = 0; i < kStep; ++i) {
      prefetch<kWidth * kStep * kLanes>(later + strip.newest[i] + next * kWidth * kStep);
    }
    prefetch<kWidth * kLanes>(strip.target + 2 * kWidth * strip.target_step + next * kWidth);
    Vector pixels[kWidth];
    JAXDNN_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      pixels[i] = kWgrad ? load(strip.target + channel + i * strip.target_step) : Vector{};
    }
    for (const Line* line = strip.lines; line != strip.lines + strip.line_count; ++line) {
      float* tap = (kWgrad ? block : strip.taps + channel) + line->tap;
      Vector taps[kTaps];
      JAXDNN_UNROLL
      for (int t = 0; t < kTaps; ++t) taps[t] = kWgrad ? Vector{} : load(tap + t * strip.tap_step);
      Index at = line->source + strip.first + channel;
      uint32_t inside = strip.inside;
      JAXDNN_UNROLL
      for (int sample = 0; sample < kSamples; ++sample, at += strip.channels) {
        asm("" : "+r"(at), "+r"(inside));  // or each sample's offset and bit get a stack slot
        if (__builtin_expect(!(inside & 1u << sample), 0)) continue;
        Vector value = load(strip.source + at);
        keep_in_register(value);
        JAXDNN_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          const int i = (sample - t) / kStep;
          if (sample < t || (sample - t) % kStep || i >= kWidth) continue;
          if constexpr (kWgrad) {
            taps[t] += value * pixels[i];
          } else {
            pixels[i] += value * taps[t];
          }
        }
      }
      if constexpr (kWgrad) {
        JAXDNN_UNROLL
        for (int t = 0; t < kTaps; ++t) store(tap + t * kLanes, load(tap + t * kLanes) + taps[t]);
      }
    }
    if constexpr (!kWgrad) {
      JAXDNN_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        store(strip.target + channel + i * strip.target_step, pixels[i]);
      }
    }
  }
}

using StripKernel = void (*)(const Strip&);

// Python asks for no other shapes. A strided dgrad's phases need the even ones.
template <bool kWgrad, int kTaps, int kStep, int kWidth>
constexpr StripKernel strip_kernel() {
  if constexpr ((kTaps % 2 && kTaps > 1) || (!kWgrad && kStep == 1 && kTaps <= 4)) {
    return slide<kWgrad, kTaps, kStep, kWidth>;
  } else {
    return nullptr;
  }
}

template <bool kWgrad, int... kEntry>
const StripKernel* strip_kernels(Index taps, Index step, std::integer_sequence<int, kEntry...>) {
  static constexpr StripKernel kTable[] = {
      strip_kernel<kWgrad, kEntry / kStripWidthCount / 2 + 1, kEntry / kStripWidthCount % 2 + 1,
                   kStripWidths[kEntry % kStripWidthCount]>()...};
  return kTable + ((taps - 1) * 2 + step - 1) * kStripWidthCount;
}

// One line of the target, in one phase of the last axis. `strip.target` is the range's start.
template <bool kWgrad>
JAXDNN_INLINE void slide_line(const Plan& plan, Strip strip, Range range, Index phase) {
  const Axis& axis = plan.axes[kLastAxis];
  const Index first_tap = axis.phase_starts.values[phase];
  const Index taps = axis.phase_starts.values[phase + 1] - first_tap;
  const StripKernel* kernels = strip_kernels<kWgrad>(
      taps, axis.source_step,
      std::make_integer_sequence<int, kMaxStripTaps * 2 * kStripWidthCount>());
  if constexpr (!kWgrad) {
    const Index* weights = axis.tap_weights.values + first_tap;
    strip.taps += weights[0];
    strip.tap_step = taps > 1 ? weights[1] - weights[0] : 0;
  }
  const Index offset = axis.segments.values[0] + axis.tap_floats.values[first_tap];
  const Index end =
      min(range.first + range.count, ceil_div(axis.target_size - phase, axis.target_step));
  strip.target_step = axis.target_step * strip.channels;
  strip.target += phase * strip.channels;
  for (Index q = range.first; q < end;) {
    int choice = (end - q) % 7 == 0 && (end - q) % 8 != 0;
    while (kStripWidths[choice] > end - q) ++choice;
    const Index start = q * axis.source_step + offset;
    const auto bits_below = [](Index count) { return (1u << min(max(count, 0), 31)) - 1; };
    strip.inside = bits_below(axis.source_size - start) & ~bits_below(-start);
    strip.first = start * strip.channels;
    kernels[choice](strip);
    q += kStripWidths[choice];
    strip.target += kStripWidths[choice] * strip.target_step;
  }
}

// Lines of a 16-bit source are converted into a ring, as far as the tile reads them.
class LineCache {
 public:
  LineCache(const Plan& plan, const Worker& worker, Range positions)
      : plan_(plan),
        array_(worker.operands[0]),
        lines_(region<float>(worker, plan.scratch.source)),
        held_(region<Index>(worker, plan.scratch.lines)),
        samples_(samples_inside(plan.axes[kLastAxis], positions, 0)) {
    if (!plan.source.in_place) fill_steps(held_, plan.axes[1].span * plan.axes[2].span, -1, 0);
  }

  const float* base() const {
    return plan_.source.in_place ? static_cast<const float*>(array_) : lines_;
  }

  // Where the line at (z, y) of image n would start.
  JAXDNN_INLINE Index find(Index n, Index z, Index y) const {
    const Axis &depth = plan_.axes[1], &height = plan_.axes[2];
    const Index channels = plan_.blocking.groups;
    const Index line = ((n * depth.source_size + z) * height.source_size + y) *
                       plan_.axes[3].source_size * channels;
    if (plan_.source.in_place) return line;
    const Index slot = z % depth.span * height.span + y % height.span;
    const Index first = (samples_.start + samples_.begin) * channels,
                at = slot * plan_.source.block_pitch;
    if (held_[slot] != line) {
      held_[slot] = line;
      with_type(plan_.source.type, [&](auto element) {
        convert(static_cast<const decltype(element)*>(array_) + (line + first), lines_ + at,
                (samples_.end - samples_.begin) * channels);
      });
    }
    return at - first;
  }

 private:
  const Plan& plan_;
  const void* array_;
  float* lines_;
  Index* held_;
  Samples samples_;
};

// Lists the source's lines that the target's line at (d, h) of image n reads.
template <bool kWgrad>
JAXDNN_INLINE Index list_lines(const Plan& plan, const LineCache& cache, Index n, Index d, Index h,
                               Line* lines) {
  const Axis &depth = plan.axes[1], &height = plan.axes[2], &width = plan.axes[3];
  const auto for_each_inside = [](const Axis& axis, Index target, auto body) {
    const Index* start = axis.phase_starts.values + target % axis.target_step;
    const Index origin = target / axis.target_step * axis.source_step + axis.segments.values[0];
    for (Index tap = start[0]; tap < start[1]; ++tap) {
      const Index at = origin + axis.tap_floats.values[tap];
      if (within(at, axis.source_size)) body(tap, at);
    }
  };
  Index count = 0;
  for_each_inside(depth, d, [&](Index i, Index z) {
    for_each_inside(height, h, [&](Index j, Index y) {
      lines[count++] = {cache.find(n, z, y),
                        kWgrad ? (i * height.tap_floats.size + j) * width.tap_floats.size * kLanes
                               : depth.tap_weights.values[i] + height.tap_weights.values[j]};
    });
  });
  return count;
}

template <bool kWgrad>
void slide_tile(const Plan& plan, const Worker& worker, const Tile& tile, float* taps,
                void* target) {
  const auto targets = [&](int i) {
    const Axis& axis = plan.axes[i];
    const Index first = tile.along[i].first * axis.target_step;
    return Range{first, min(tile.along[i].count * axis.target_step, axis.target_size - first)};
  };
  const Range images = targets(0), planes = targets(1), rows = targets(2), columns = targets(3);
  const Axis& width = plan.axes[kLastAxis];
  Line* lines = region<Line>(worker, plan.scratch.taps);
  Strip strip = {};
  const LineCache cache(plan, worker, tile.along[kLastAxis]);
  float* staged = region<float>(worker, plan.scratch.target);
  strip.source = cache.base();
  strip.lines = lines;
  strip.taps = taps;
  strip.block_step = kWgrad ? block_floats(plan) : 0;
  strip.channels = plan.blocking.groups;
  for (Index n = images.first; n < images.first + images.count; ++n) {
    for (Index d = planes.first; d < planes.first + planes.count; ++d) {
      for (Index h = rows.first; h < rows.first + rows.count; ++h) {
        const Index line = (n * plan.axes[1].target_size + d) * plan.axes[2].target_size + h;
        strip.line_count = list_lines<kWgrad>(plan, cache, n, d, h, lines);
        for (Index i = 0; i < min(2, strip.line_count); ++i) {
          strip.newest[i] = lines[strip.line_count - 1 - i].source;
        }
        const Index at = (line * width.target_size + columns.first) * strip.channels;
        const auto move = [&](auto element) {
          auto* array = static_cast<decltype(element)*>(target) + at;
          const Index count = columns.count * strip.channels;
          kWgrad ? convert(array, staged, count) : convert(staged, array, count);
        };
        strip.target = plan.target.in_place ? static_cast<float*>(target) + at : staged;
        if (kWgrad && !plan.target.in_place) with_type(plan.target.type, move);
        for (Index phase = 0; phase < width.phase_starts.size - 1; ++phase) {
          slide_line<kWgrad>(plan, strip, tile.along[kLastAxis], phase);
        }
        if (!kWgrad && !plan.target.in_place) with_type(plan.target.type, move);
      }
    }
  }
}

// The second operand is only read, whichever part it plays.
JAXDNN_INLINE float* second_operand(const Worker& worker) {
  return static_cast<float*>(const_cast<void*>(worker.operands[1]));
}

void depthwise_task(const Plan& plan, Worker& worker, Index task) {
  slide_tile<false>(plan, worker, tile_at(plan, task), second_operand(worker), worker.results[0]);
}

void depthwise_wgrad_task(const Plan& plan, Worker& worker, Index task) {
  float* sums = sums_of(plan, worker, task);
  __builtin_memset(sums, 0, part_floats(plan) * sizeof(float));
  const Range tiles = split_at(plan, task, count_tiles(plan));
  for (Index i = 0; i < tiles.count; ++i) {
    slide_tile<true>(plan, worker, tile_at(plan, tiles.first + i), sums, second_operand(worker));
  }
  if (const Index overlap = -plan.blocking.groups & (kLanes - 1)) {
    for (Index at = part_floats(plan) - block_floats(plan); at < part_floats(plan); at += kLanes) {
      store(sums + at, load_lanes(sums + at + overlap, 1, kLanes - overlap));
    }
  }
  finish_part(plan, worker, part_at(plan, task), sums);
}

}  // namespace
}  // namespace jaxdnn::cpu
