// Winograd's F(2x2, 3x3) over the last two axes, for one group: a 4x4 patch of the source gives 2x2
// results from 16 products and not 36. The other axes' taps join the channels in the sum.
//
// A task takes a band of consecutive patches. It transforms them straight from the array into 16
// matrices, multiplies each with the usual main loop, and transforms the products back. A side's
// block_pitch is the distance between its matrices, and its pixel_pitch that between their rows.
//
// In fprop and dgrad each result is formed from its own window alone, which larger tiles do not
// offer. In wgrad it is not, so Python repeats a result that is not finite with the direct kernel.
#pragma once

#include "csrc/cpu/gather.h"
#include "csrc/cpu/wgrad.h"

namespace jaxdnn::cpu {
namespace {

constexpr int kPoints = 16, kWindow = 9;

// The transforms along one axis. wgrad uses the transposes of the last two.
struct FromSource {
  static constexpr int kIn = 4, kOut = 4;
  static JAXDNN_INLINE void apply(const Vector* d, Vector* out) {
    out[0] = d[0] - d[2], out[1] = d[1] + d[2], out[2] = d[2] - d[1], out[3] = d[3] - d[1];
  }
};

struct FromWeights {
  static constexpr int kIn = 3, kOut = 4;
  static JAXDNN_INLINE void apply(const Vector* w, Vector* out) {
    const Vector ends = 0.5f * (w[0] + w[2]), middle = 0.5f * w[1];
    out[0] = w[0], out[1] = ends + middle, out[2] = ends - middle, out[3] = w[2];
  }
};

struct ToTarget {
  static constexpr int kIn = 4, kOut = 2;
  static JAXDNN_INLINE void apply(const Vector* m, Vector* out) {
    out[0] = m[0] + (m[1] + m[2]), out[1] = m[3] + (m[1] - m[2]);
  }
};

struct ToWeights {
  static constexpr int kIn = 4, kOut = 3;
  static JAXDNN_INLINE void apply(const Vector* m, Vector* out) {
    const Vector mean = 0.5f * (m[1] + m[2]);
    out[0] = m[0] + mean, out[1] = 0.5f * (m[1] - m[2]), out[2] = m[3] + mean;
  }
};

struct FromTarget {
  static constexpr int kIn = 2, kOut = 4;
  static JAXDNN_INLINE void apply(const Vector* y, Vector* out) {
    out[0] = y[0], out[1] = y[0] + y[1], out[2] = y[0] - y[1], out[3] = y[1];
  }
};

// Along both axes of a square, whose elements `read` and `write` number row by row.
template <class Transform, class Read, class Write>
JAXDNN_INLINE void transform(Read read, Write write) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vector rows[kIn][kOut], in[kIn], out[kOut];
  JAXDNN_UNROLL
  for (int i = 0; i < kIn; ++i) {
    JAXDNN_UNROLL
    for (int j = 0; j < kIn; ++j) in[j] = read(i * kIn + j);
    Transform::apply(in, rows[i]);
  }
  JAXDNN_UNROLL
  for (int j = 0; j < kOut; ++j) {
    JAXDNN_UNROLL
    for (int i = 0; i < kIn; ++i) in[i] = rows[i][j];
    Transform::apply(in, out);
    JAXDNN_UNROLL
    for (int i = 0; i < kOut; ++i) write(i * kOut + j, out[i]);
  }
}

// The target's coordinates of a patch's first result.
struct Patch {
  Index along[kAxes];
};

JAXDNN_INLINE Index patch_step(int axis) { return axis < kAxes - 2 ? 1 : 2; }

Index count_patches(const Plan& plan) {
  Index patches = 1;
  for (int i = 0; i < kAxes; ++i) patches *= ceil_div(plan.axes[i].target_size, patch_step(i));
  return patches;
}

template <class Body>
JAXDNN_INLINE void for_each_patch(const Plan& plan, Range band, Body body) {
  Patch patch;
  for (int i = kLastAxis; i >= 0; --i) {
    patch.along[i] = take_piece(band.first, plan.axes[i].target_size, patch_step(i)).first;
  }
  for (Index row = 0; row < band.count; ++row) {
    body(row, patch);
    for (int i = kLastAxis; i >= 0; --i) {
      if ((patch.along[i] += patch_step(i)) < plan.axes[i].target_size) break;
      patch.along[i] = 0;
    }
  }
}

// Points at a square of an array's pixels, and at `outside` for those that it lacks.
template <int kSide, class T>
JAXDNN_INLINE void find_square(const Plan& plan, Index Axis::* size, const Patch& corner, T* array,
                               Index stride, T* outside, T* (&pixels)[kSide * kSide]) {
  const Index depth = plan.axes[1].*size, height = plan.axes[2].*size, width = plan.axes[3].*size;
  const auto [n, d, h, w] = corner.along;
  const Index first = ((n * depth + d) * height + h) * width + w;
  JAXDNN_UNROLL
  for (int i = 0; i < kSide * kSide; ++i) {
    const Index down = i / kSide, right = i % kSide;
    const bool inside = within(d, depth) && within(h + down, height) && within(w + right, width);
    pixels[i] = inside ? array + (first + down * width + right) * stride : outside;
  }
}

// Transforms `count` channels of a square, a vector or more, into one row of each matrix. The last
// vector may overlap the one before it.
template <class Transform, class T>
JAXDNN_INLINE void transform_channels(const T* const* pixels, Index count, float* row,
                                      Index matrix_pitch) {
  for (Index next = 0; next < count; next += kLanes) {
    const Index at = min(next, count - kLanes);
    transform<Transform>([&](int i) { return load(pixels[i] + at); },
                         [&](int i, Vector value) { store(row + i * matrix_pitch + at, value); });
  }
}

template <class T>
void transform_source(const Plan& plan, const Worker& worker, Range band, Range sources,
                      float* matrices) {
  const Side& side = plan.source;
  const Axis& depth = plan.axes[1];
  const T* array = static_cast<const T*>(worker.operands[0]) + sources.first;
  const T* zeros = region<T>(worker, plan.scratch.zeros);
  for_each_patch(plan, band, [&](Index row, Patch corner) {
    for (int i = 1; i < kAxes; ++i) {
      corner.along[i] =
          corner.along[i] * plan.axes[i].source_step + plan.axes[i].segments.values[0];
    }
    for (Index tap = 0; tap < depth.tap_floats.size; ++tap) {
      Patch shifted = corner;
      shifted.along[1] += depth.tap_floats.values[tap];
      const T* pixels[kPoints];
      find_square<4>(plan, &Axis::source_size, shifted, array, side.width, zeros, pixels);
      transform_channels<FromSource>(pixels, sources.count,
                                     matrices + row * side.pixel_pitch + tap * sources.count,
                                     side.block_pitch);
    }
  });
}

JAXDNN_INLINE Range target_channels(const Plan& plan, Range units) {
  const Index first = units.first * kLanes;
  return {first, min(units.count * kLanes, plan.target.width - first)};
}

template <class T>
void transform_dy(const Plan& plan, const Worker& worker, Range band, Range targets,
                  float* matrices) {
  const Side& side = plan.target;
  const T* array = static_cast<const T*>(worker.operands[1]) + targets.first;
  const T* zeros = region<T>(worker, plan.scratch.zeros);
  for_each_patch(plan, band, [&](Index row, const Patch& corner) {
    const T* pixels[4];
    find_square<2>(plan, &Axis::target_size, corner, array, side.width, zeros, pixels);
    transform_channels<FromTarget>(pixels, targets.count, matrices + row * side.pixel_pitch,
                                   side.block_pitch);
  });
}

template <class T>
void store_target(const Plan& plan, const Worker& worker, Range band, Range targets,
                  const float* matrices) {
  const Side& side = plan.target;
  const Index matrix_pitch = side.block_pitch;
  T* array = static_cast<T*>(worker.results[0]) + targets.first;
  for_each_patch(plan, band, [&](Index row, const Patch& corner) {
    T* pixels[4];
    find_square<2>(plan, &Axis::target_size, corner, array, side.width, (T*)nullptr, pixels);
    for (Index at = 0; at < targets.count; at += kLanes) {
      const float* products = matrices + row * side.pixel_pitch + at;
      const Index lanes = min(kLanes, targets.count - at);
      transform<ToTarget>([&](int i) { return load(products + i * matrix_pitch); },
                          [&](int i, Vector value) {
                            if (pixels[i]) store_lanes(pixels[i] + at, 1, lanes, value);
                          });
    }
  });
}

JAXDNN_INLINE Index depth_taps(const Plan& plan) { return plan.axes[1].tap_floats.size; }

// Leaves [point][panel][depth tap][source channel][vector of the panel].
template <class T>
void transform_weights(const Plan& plan, const T* w, float* packed, Range sources) {
  Index window[kWindow];
  const Index targets = plan.target.units, terms = depth_taps(plan) * plan.source.units;
  for_each_tap(plan, [&](Tap tap) {
    window[tap.number % kWindow] = tap.weight;
    if (tap.number % kWindow < kWindow - 1) return;
    const Index term = tap.number / kWindow * plan.source.units + sources.first;
    for (Index first = 0; first < targets; first += plan.blocking.panel) {
      const Index panel = min(plan.blocking.panel, targets - first);
      alignas(64) float taps[kWindow][kPackedUnits * kMaxPanel * kLanes];
      for (int i = 0; i < kWindow; ++i) {
        pack_panel(plan, w + window[i], 0, sources, {first, panel}, taps[i]);
      }
      float* to = packed + (first * terms + term * panel) * kLanes;
      for (Index at = 0; at < sources.count * panel * kLanes; at += kLanes) {
        transform<FromWeights>(
            [&](int i) { return load(taps[i] + at); },
            [&](int i, Vector value) { store(to + i * plan.weights.matrix_pitch + at, value); });
      }
    }
  });
}

void winograd_pack_task(const Plan& plan, Worker& worker, Index task) {
  with_type(plan.weights.type, [&](auto element) {
    transform_weights(plan, static_cast<const decltype(element)*>(worker.operands[0]),
                      static_cast<float*>(worker.results[0]),
                      take_piece(task, plan.source.units, kPackedUnits));
  });
}

// The matrices are dense, so their tables are plain steps.
void prepare_winograd(const Plan& plan, Worker& worker, Index outputs, Index output_pitch) {
  if (worker.has_tables) return;
  worker.has_tables = true;
  const Scratch& scratch = plan.scratch;
  fill_steps(region<Index>(worker, scratch.taps), depth_taps(plan) * plan.source.task_units, 0, 1);
  fill_steps(region<Index>(worker, scratch.pixels), plan.blocking.band, 0, plan.source.pixel_pitch);
  fill_steps(region<Index>(worker, scratch.outputs), outputs, 0, output_pitch);
  __builtin_memset(region<char>(worker, scratch.zeros), 0, scratch.bytes - scratch.zeros);
}

Index count_winograd_tasks(const Plan& plan) {
  return ceil_div(count_patches(plan), plan.blocking.band) *
         ceil_div(plan.target.units, plan.target.task_units);
}

void winograd_task(const Plan& plan, Worker& worker, Index task) {
  prepare_winograd(plan, worker, plan.blocking.band, plan.target.pixel_pitch);
  const Range units = take_piece(task, plan.target.units, plan.target.task_units);
  const Range band = take_piece(task, count_patches(plan), plan.blocking.band);
  float* source = region<float>(worker, plan.scratch.source);
  float* products = region<float>(worker, plan.scratch.target);
  with_type(plan.source.type, [&](auto element) {
    transform_source<decltype(element)>(plan, worker, band, {0, plan.source.width}, source);
  });

  const Index terms = depth_taps(plan) * plan.source.units;
  const Multiplier multiply(plan, band.count);
  for (Index point = 0; point < kPoints; ++point) {
    const float* weights = static_cast<const float*>(worker.operands[1]) +
                           point * plan.weights.matrix_pitch + units.first * terms * kLanes;
    Product product = {};
    product.a = source + point * plan.source.block_pitch;
    product.rows = region<Index>(worker, plan.scratch.pixels);
    product.row_count = band.count;
    product.terms = region<Index>(worker, plan.scratch.taps);
    product.term_count = terms;
    product.out = products + point * plan.target.block_pitch;
    product.out_rows = region<Index>(worker, plan.scratch.outputs);
    multiply_panels(plan, multiply, product, units.count, weights, 0, terms);
  }
  with_type(plan.target.type, [&](auto element) {
    store_target<decltype(element)>(plan, worker, band, target_channels(plan, units), products);
  });
}

void add_band(const Plan& plan, const Worker& worker, const Part& part, Range band, float* sums,
              Index sums_pitch, bool adds) {
  float* x = region<float>(worker, plan.scratch.source);
  float* dy = region<float>(worker, plan.scratch.target);
  with_type(plan.source.type, [&](auto element) {
    transform_source<decltype(element)>(plan, worker, band, part.sources, x);
    transform_dy<decltype(element)>(plan, worker, band, target_channels(plan, part.targets), dy);
  });
  const Index rows = depth_taps(plan) * part.sources.count;
  const Multiplier multiply(plan, rows);
  for (Index point = 0; point < kPoints; ++point) {
    for (Index unit = 0; unit < part.targets.count; unit += plan.blocking.panel) {
      Product product = {x + point * plan.source.block_pitch,
                         region<Index>(worker, plan.scratch.taps),
                         rows,
                         region<Index>(worker, plan.scratch.pixels),
                         band.count,
                         dy + point * plan.target.block_pitch + unit * kLanes,
                         plan.target.pixel_pitch,
                         sums + point * sums_pitch + unit * kLanes,
                         region<Index>(worker, plan.scratch.outputs),
                         adds};
      multiply(product, min(plan.blocking.panel, part.targets.count - unit));
    }
  }
}

void winograd_wgrad_task(const Plan& plan, Worker& worker, Index task) {
  const Index row_pitch = row_floats(plan), points_pitch = plan.weights.matrix_pitch;
  prepare_winograd(plan, worker, depth_taps(plan) * plan.source.task_units, row_pitch);
  const Part part = part_at(plan, task);
  float* points = region<float>(worker, plan.scratch.points);
  const Range patches = split_at(plan, task, count_patches(plan));
  for (Index done = 0; done < patches.count; done += plan.blocking.band) {
    const Range band = {patches.first + done, min(plan.blocking.band, patches.count - done)};
    add_band(plan, worker, part, band, points, points_pitch, done > 0);
  }

  float* sums = sums_of(plan, worker, task);
  const Index tap_pitch = part.sources.count * row_pitch;
  for (Index depth = 0; depth < depth_taps(plan); ++depth) {
    for (Index row = 0; row < tap_pitch; row += row_pitch) {
      for (Index at = row; at < row + part.targets.count * kLanes; at += kLanes) {
        transform<ToWeights>(
            [&](int i) { return load(points + i * points_pitch + depth * tap_pitch + at); },
            [&](int i, Vector sum) { store(sums + (depth * kWindow + i) * tap_pitch + at, sum); });
      }
    }
  }
  finish_part(plan, worker, part, sums);
}

}  // namespace
}  // namespace jaxdnn::cpu
