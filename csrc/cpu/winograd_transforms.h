// Takes activations into Winograd's 16 matrices and back, a line of patches at a time. A side's
// block_pitch is the distance between its matrices, and its pixel_pitch that between their rows.
#pragma once

#include "csrc/cpu/sums.h"
#include "csrc/cpu/tile.h"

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

// Calls body(rows of the matrices, first patch) for each line of patches in the band.
template <class Body>
JAXDNN_INLINE void for_each_patch_line(const Plan& plan, Range band, Body body) {
  Patch patch;
  for (int i = kLastAxis; i >= 0; --i) {
    patch.along[i] = take_piece(band.first, plan.axes[i].target_size, patch_step(i)).first;
  }
  for (Index row = 0, count; row < band.count; row += count) {
    count = min(band.count - row,
                ceil_div(plan.axes[kLastAxis].target_size - patch.along[kLastAxis], 2));
    body(Range{row, count}, patch);
    patch.along[kLastAxis] = 0;
    for (int i = kLastAxis - 1; i >= 0; --i) {
      if ((patch.along[i] += patch_step(i)) < plan.axes[i].target_size) break;
      patch.along[i] = 0;
    }
  }
}

// The pixels under a line of patches that are not padding, counted from the first patch's corner.
struct Box {
  Range lines, columns;
  Index pixel, width;  // the first one's number in the array, and the array's width
};

JAXDNN_INLINE Box box_under(const Plan& plan, Index Axis::* size, const Patch& corner, Index side,
                            Index patches) {
  const Index depth = plan.axes[1].*size, height = plan.axes[2].*size, width = plan.axes[3].*size;
  const auto [n, d, h, w] = corner.along;
  const auto clipped = [](Index first, Index count, Index size) {
    return Range{max(0, -first), max(0, min(first + count, size) - max(0, first))};
  };
  const Range lines = clipped(h, side, within(d, depth) ? height : 0),
              columns = clipped(w, 2 * patches + side - 2, width);
  return {lines, columns, ((n * depth + d) * height + h + lines.first) * width + w + columns.first,
          width};
}

// A box with channels last, in the array itself or staged.
template <class T>
struct BoxView {
  const Box& box;
  T* data;
  Index first, line_pitch, pixel_pitch;

  // Points at a patch's pixels, and at `outside` for those in the padding.
  template <int kSide>
  JAXDNN_INLINE void find_square(Index patch, T* outside, T* (&pixels)[kSide * kSide]) const {
    JAXDNN_UNROLL
    for (int i = 0; i < kSide * kSide; ++i) {
      const Index line = i / kSide - box.lines.first,
                  column = 2 * patch + i % kSide - box.columns.first;
      const bool inside = within(line, box.lines.count) && within(column, box.columns.count);
      pixels[i] = inside ? data + (first + line * line_pitch + column * pixel_pitch) : outside;
    }
  }
};

// Gives `body` a view of some channels of the box. Planes pass through the worker's memory.
template <bool kStore, class Body>
JAXDNN_INLINE void with_view(const Plan& plan, const Worker& worker, const Side& side,
                             const void* array, const Box& box, Range channels, Body body) {
  float* staged = region<float>(worker, plan.scratch.lines);
  const Index pitch = channels.count, line_pitch = box.columns.count * pitch;
  const auto move = [&] {
    const bool is_one_run = box.columns.count == box.width;
    const Index pixels = box.columns.count * (is_one_run ? box.lines.count : 1);
    with_type(side.type, [&](auto element) {
      auto* planes =
          static_cast<decltype(element)*>(const_cast<void*>(array)) + channels.first * side.plane;
      for (Index i = 0; pixels && i < (is_one_run ? 1 : box.lines.count); ++i) {
        auto* line = planes + pixel_offset(plan, side, box.pixel + i * box.width);
        if constexpr (kStore) {
          transpose_matrix(staged + i * line_pitch, pitch, line, side.plane, pixels, pitch);
        } else {
          transpose_matrix(line, side.plane, staged + i * line_pitch, pitch, pitch, pixels);
        }
      }
    });
  };
  if (side.plane && !kStore) move();
  with_type(side.plane ? Type::kFloat32 : side.type, [&](auto element) {
    using T = decltype(element);
    body(side.plane ? BoxView<T>{box, reinterpret_cast<T*>(staged), 0, line_pitch, pitch}
                    : BoxView<T>{box, static_cast<T*>(const_cast<void*>(array)),
                                 box.pixel * side.width + channels.first, box.width * side.width,
                                 side.width});
  });
  if (side.plane && kStore) move();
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

// Reads a line of patches into the matrices' rows from `row` on.
template <class Transform>
void transform_line(const Plan& plan, const Worker& worker, const Side& side, const void* array,
                    const Box& box, Index patches, Range channels, float* row) {
  with_view<false>(plan, worker, side, array, box, channels, [&](auto view) {
    using T = std::remove_pointer_t<decltype(view.data)>;
    for (Index i = 0; i < patches; ++i) {
      T* pixels[Transform::kIn * Transform::kIn];
      view.template find_square<Transform::kIn>(i, region<T>(worker, plan.scratch.zeros), pixels);
      transform_channels<Transform, T>(pixels, channels.count, row + i * side.pixel_pitch,
                                       side.block_pitch);
    }
  });
}

void transform_source(const Plan& plan, const Worker& worker, Range band, Range sources,
                      float* matrices) {
  const Axis& depth = plan.axes[1];
  for_each_patch_line(plan, band, [&](Range rows, Patch corner) {
    for (int i = 1; i < kAxes; ++i) {
      corner.along[i] =
          corner.along[i] * plan.axes[i].source_step + plan.axes[i].segments.values[0];
    }
    for (Index tap = 0; tap < depth.tap_floats.size; ++tap) {
      Patch shifted = corner;
      shifted.along[1] += depth.tap_floats.values[tap];
      transform_line<FromSource>(
          plan, worker, plan.source, worker.operands[0],
          box_under(plan, &Axis::source_size, shifted, 4, rows.count), rows.count, sources,
          matrices + rows.first * plan.source.pixel_pitch + tap * sources.count);
    }
  });
}

JAXDNN_INLINE Range target_channels(const Plan& plan, Range units) {
  const Index first = units.first * kLanes;
  return {first, min(units.count * kLanes, plan.target.width - first)};
}

void transform_dy(const Plan& plan, const Worker& worker, Range band, Range targets,
                  float* matrices) {
  for_each_patch_line(plan, band, [&](Range rows, const Patch& corner) {
    transform_line<FromTarget>(plan, worker, plan.target, worker.operands[1],
                               box_under(plan, &Axis::target_size, corner, 2, rows.count),
                               rows.count, targets,
                               matrices + rows.first * plan.target.pixel_pitch);
  });
}

FiniteCheck store_target(const Plan& plan, const Worker& worker, Range band, Range targets,
                         const float* matrices, FiniteCheck check) {
  const Side& side = plan.target;
  const Index matrix_pitch = side.block_pitch;
  for_each_patch_line(plan, band, [&](Range rows, const Patch& corner) {
    const Box box = box_under(plan, &Axis::target_size, corner, 2, rows.count);
    with_view<true>(plan, worker, side, worker.results[0], box, targets, [&](auto view) {
      FiniteCheck own = check;  // which can stay in a register
      for (Index patch = 0; patch < rows.count; ++patch) {
        decltype(view.data) pixels[4];
        view.template find_square<2>(patch, nullptr, pixels);
        for (Index at = 0; at < targets.count; at += kLanes) {
          const float* products = matrices + (rows.first + patch) * side.pixel_pitch + at;
          const Index lanes = min(kLanes, targets.count - at);
          Vector total = {};
          transform<ToTarget>([&](int i) { return load(products + i * matrix_pitch); },
                              [&](int i, Vector value) {
                                total += value;
                                if (pixels[i]) store_lanes(pixels[i] + at, 1, lanes, value);
                              });
          own(total);
        }
      }
      check = own;
    });
  });
  return check;
}

}  // namespace
}  // namespace jaxdnn::cpu
