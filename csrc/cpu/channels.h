// Moves pixels between an activation's array and their staged form: float32, in the plan's units.
#pragma once

#include "csrc/cpu/transpose.h"

namespace jaxdnn::cpu {
namespace {

// The channels that a task has of one side.
struct Slice {
  Range blocks, units;
};

JAXDNN_INLINE Index unit_floats(const Side& side) {
  return side.unit == Unit::kScalar ? 1 : kLanes;
}
JAXDNN_INLINE Index unit_channels(const Side& side) {
  return side.unit == Unit::kChannels ? kLanes : 1;
}
JAXDNN_INLINE Index block_groups(const Side& side) {
  return side.unit == Unit::kGroups ? kLanes : 1;
}
JAXDNN_INLINE Index channels(const Plan& plan, const Side& side) {
  return plan.blocking.groups * side.width;
}
JAXDNN_INLINE Index first_channel(const Side& side, const Slice& slice) {
  return slice.blocks.first * block_groups(side) * side.width +
         slice.units.first * unit_channels(side);
}

// Where a pixel starts in the array. Those of one line are `pixel_stride` apart.
JAXDNN_INLINE Index pixel_offset(const Plan& plan, const Side& side, Index pixel) {
  if (!side.plane) return pixel * channels(plan, side);
  return pixel / side.plane * side.plane * channels(plan, side) + pixel % side.plane;
}
JAXDNN_INLINE Index pixel_stride(const Plan& plan, const Side& side) {
  return side.plane ? 1 : channels(plan, side);
}

// Pixels of the array, from the slice's first channel on, and where their staged forms lie.
template <class T>
struct Pixels {
  T* array;
  const Index* offsets;  // when storing
  Index step;            // when loading
  float* staged;
  Index count;
};

template <bool kStore, class T, class Body>
JAXDNN_INLINE void for_each_pixel(const Side& side, Pixels<T> pixels, Body body) {
  const Index pitch = side.pixel_pitch;
  for (Index i = 0; i < pixels.count; ++i) {
    body(pixels.array + (kStore ? pixels.offsets[i] : i * pixels.step), pixels.staged + i * pitch);
  }
}

// `length` channels, `plane` elements apart, of an array that has them first.
template <bool kStore, class T>
void move_planes(const Side& side, Index plane, Index length, Index spare_lanes, Pixels<T> pixels) {
  const Index pitch = side.pixel_pitch;
  if constexpr (kStore) {
    for (Index i = 0, count; i < pixels.count; i += count) {
      const Index* offsets = pixels.offsets + i;
      const Index step = i + 1 < pixels.count ? offsets[1] - offsets[0] : 1;
      for (count = 1; i + count < pixels.count && offsets[count] == offsets[0] + count * step;)
        ++count;
      const float* staged = pixels.staged + i * pitch;
      T* array = pixels.array + offsets[0];
      if (step == 1) {
        transpose_matrix(staged, pitch, array, plane, count, length);
      } else {
        for (Index j = 0; j < length; ++j)
          convert_strided(staged + j, pitch, array + j * plane, step, count);
      }
    }
  } else {
    for (Index i = 0; spare_lanes && i < pixels.count; ++i) {
      store(pixels.staged + i * pitch + length + spare_lanes - kLanes, Vector{});
    }
    if (pixels.step == 1)
      return transpose_matrix(pixels.array, plane, pixels.staged, pitch, length, pixels.count);
    for (Index j = 0; j < length; ++j)
      convert_strided(pixels.array + j * plane, pixels.step, pixels.staged + j, pitch,
                      pixels.count);
  }
}

// Likewise, where a vector holds one channel of neighbouring groups.
template <bool kStore, class T>
void move_group_planes(const Plan& plan, const Side& side, const Slice& slice, Pixels<T> pixels) {
  for (Index block = 0; block < slice.blocks.count; ++block) {
    const Index lanes = min(kLanes, plan.blocking.groups - (slice.blocks.first + block) * kLanes);
    for (Index unit = 0; unit < slice.units.count; ++unit) {
      Pixels<T> each = pixels;
      each.array += (block * kLanes * side.width + unit) * side.plane;
      each.staged += block * side.block_pitch + unit * kLanes;
      move_planes<kStore>(side, side.width * side.plane, lanes, kLanes - lanes, each);
    }
  }
}

// For units that keep the array's order of channels.
template <bool kStore, class T>
void move_runs(const Plan& plan, const Side& side, const Slice& slice, Pixels<T> pixels) {
  const Index width = side.width, block_pitch = side.block_pitch;
  Index runs = slice.blocks.count, length;
  if (side.unit == Unit::kGroups) {
    length = min(runs * kLanes, plan.blocking.groups - slice.blocks.first * kLanes);
    runs = 1;
  } else {
    const Index per_unit = unit_channels(side);
    length = min(slice.units.count * per_unit, width - slice.units.first * per_unit);
    if (length == width && width == block_pitch) length *= runs, runs = 1;
  }
  const Index spare_lanes = side.unit == Unit::kScalar ? 0 : -length & (kLanes - 1);
  if (side.plane) {
    for (Index run = 0; run < runs; ++run) {
      move_planes<kStore>(side, side.plane, length, spare_lanes, pixels);
      pixels.array += width * side.plane;
      pixels.staged += block_pitch;
    }
    return;
  }
  if (!kStore && runs == 1 && length == pixels.step && length == side.pixel_pitch) {
    length *= pixels.count;
    pixels.count = 1;
  }
  if constexpr (kStore) {
    // Where short pixels lie end to end, each is written as a vector that the next ones overwrite.
    if (runs == 1 && length < kLanes && length == channels(plan, side)) {
      const Index reach = (kLanes - 1) / length;
      for (; pixels.count > reach; --pixels.count, ++pixels.offsets) {
        T* array = pixels.array + pixels.offsets[0];
        if (pixels.offsets[reach] == pixels.offsets[0] + reach * length) {
          store(array, load(pixels.staged));
        } else {
          convert(pixels.staged, array, length);
        }
        pixels.staged += side.pixel_pitch;
      }
    }
  }
  for_each_pixel<kStore>(side, pixels, [&](T* array, float* staged) {
    for (Index run = 0; run < runs; ++run, array += width, staged += block_pitch) {
      if constexpr (kStore) {
        convert(staged, array, length);
      } else {
        if (spare_lanes) store(staged + length + spare_lanes - kLanes, Vector{});
        convert(array, staged, length);
      }
    }
  });
}

// For whole blocks of groups that are kWidth channels wide.
template <bool kStore, int kWidth, class T>
void move_transposed(const Side& side, Index blocks, Pixels<T> pixels) {
  for_each_pixel<kStore>(side, pixels, [&](T* array, float* staged) {
    for (Index at = 0; at < blocks * kWidth * kLanes; at += kWidth * kLanes) {
      Vector vectors[kWidth];
      JAXDNN_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        vectors[i] = kStore ? load(staged + at + i * kLanes) : load(array + at + i * kLanes);
      }
      transpose<kStore>(vectors);
      JAXDNN_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if constexpr (kStore) {
          store(array + at + i * kLanes, vectors[i]);
        } else {
          store(staged + at + i * kLanes, vectors[i]);
        }
      }
    }
  });
}

// For splats, and for groups of any width.
template <bool kStore, class T>
void move_lanes(const Plan& plan, const Side& side, const Slice& slice, Pixels<T> pixels) {
  const bool splats = side.unit == Unit::kSplat;
  const Index width = side.width, groups = block_groups(side);
  for_each_pixel<kStore>(side, pixels, [&](T* array, float* staged) {
    for (Index block = 0; block < slice.blocks.count; ++block) {
      const Index lanes = min(groups, plan.blocking.groups - (slice.blocks.first + block) * groups);
      for (Index unit = 0; unit < slice.units.count; ++unit) {
        T* element = array + (block * groups * width + unit) * max(1, side.plane);
        float* vector = staged + block * side.block_pitch + unit * kLanes;
        if constexpr (kStore) {
          if (splats) {
            *element = convert_one<T>(sum_lanes(load(vector))[0]);
          } else {
            store_lanes(element, width, lanes, load(vector));
          }
        } else {
          store(vector,
                splats ? splat(convert_one<float>(*element)) : load_lanes(element, width, lanes));
        }
      }
    }
  });
}

template <bool kStore, class T>
void move_pixels(const Plan& plan, const Side& side, const Slice& slice, Pixels<T> pixels) {
  if (side.unit == Unit::kSplat) return move_lanes<kStore>(plan, side, slice, pixels);
  if (side.unit != Unit::kGroups || side.width == 1) {
    return move_runs<kStore>(plan, side, slice, pixels);
  }
  if (side.plane) return move_group_planes<kStore>(plan, side, slice, pixels);
  const Index blocks = slice.blocks.count;
  if (side.task_units == side.units &&
      (slice.blocks.first + blocks) * kLanes <= plan.blocking.groups) {
    if (side.width == 2) return move_transposed<kStore, 2>(side, blocks, pixels);
    if (side.width == 4) return move_transposed<kStore, 4>(side, blocks, pixels);
    if (side.width == 8) return move_transposed<kStore, 8>(side, blocks, pixels);
  }
  move_lanes<kStore>(plan, side, slice, pixels);
}

// Stages `count` pixels of a line, `step` apart.
void load_pixels(const Plan& plan, const Side& side, const Slice& slice, const void* array,
                 Index pixel, Index step, float* staged, Index count) {
  with_type(side.type, [&](auto element) {
    using T = const decltype(element);
    T* first = static_cast<T*>(array) + pixel_offset(plan, side, pixel) +
               first_channel(side, slice) * max(1, side.plane);
    move_pixels<false>(plan, side, slice,
                       Pixels<T>{first, nullptr, step * pixel_stride(plan, side), staged, count});
  });
}

void store_pixels(const Plan& plan, const Side& side, const Slice& slice, void* array,
                  const Index* offsets, float* staged, Index count) {
  with_type(side.type, [&](auto element) {
    using T = decltype(element);
    T* first = static_cast<T*>(array) + first_channel(side, slice) * max(1, side.plane);
    move_pixels<true>(plan, side, slice, Pixels<T>{first, offsets, 0, staged, count});
  });
}

}  // namespace
}  // namespace jaxdnn::cpu
