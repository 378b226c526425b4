// Finds the kernels' vectors in w, whatever its strides, and packs them for fprop and dgrad as
// [block][panel][tap][source unit][vector of the panel].
#pragma once

#include "csrc/cpu/tile.h"

namespace jaxdnn::cpu {
namespace {

struct WeightLanes {
  Index offset, stride, count;
};

JAXDNN_INLINE WeightLanes weight_lanes(const Plan& plan, Index block, Index source_unit,
                                       Index target_unit) {
  const Weights& w = plan.weights;
  const Index group = block * block_groups(plan.source);
  const Index source = source_unit * unit_channels(plan.source);
  const Index target = target_unit * unit_channels(plan.target);
  const Index offset = group * w.group_stride + source * w.source_stride + target * w.target_stride;
  switch (plan.source.unit) {
    case Unit::kGroups:
      return {offset, w.group_stride, min(kLanes, plan.blocking.groups - group)};
    case Unit::kChannels:
      return {offset, w.source_stride, min(kLanes, plan.source.width - source)};
    default:
      return {offset, w.target_stride, min(kLanes, plan.target.width - target)};
  }
}

constexpr Index kPackedUnits = 16;  // of the source, in a task: whole cache lines of w

Index count_pack_tasks(const Plan& plan) {
  return plan.blocking.blocks * ceil_div(plan.source.units, kPackedUnits);
}

// One target unit's vectors for some source units of one tap.
template <class T>
JAXDNN_INLINE void pack_column(const Plan& plan, const T* tap, Index block, Range sources,
                               Index target, float* packed, Index step) {
  Index i = 0;
  if (plan.source.unit == Unit::kScalar && plan.weights.source_stride == 1) {
    for (; i + kLanes <= sources.count; i += kLanes) {
      const WeightLanes lanes = weight_lanes(plan, block, sources.first + i, target);
      Vector square[kLanes];
      JAXDNN_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        square[j] = j < lanes.count ? load(tap + lanes.offset + j * lanes.stride) : Vector{};
      }
      transpose<true>(square);
      JAXDNN_UNROLL
      for (int j = 0; j < kLanes; ++j) store(packed + (i + j) * step, square[j]);
    }
  }
  for (; i < sources.count; ++i) {
    const WeightLanes lanes = weight_lanes(plan, block, sources.first + i, target);
    store(packed + i * step, load_lanes(tap + lanes.offset, lanes.stride, lanes.count));
  }
}

template <class T>
void pack_weights(const Plan& plan, const T* w, float* packed, Index task) {
  const Range sources = take_piece(task, plan.source.units, kPackedUnits);
  const Index block = task, targets = plan.target.units;
  const Index terms = count_taps(plan) * plan.source.units;
  for_each_tap(plan, [&](Tap tap) {
    const Index term = tap.number * plan.source.units + sources.first;
    for (Index first = 0; first < targets; first += plan.blocking.panel) {
      const Index panel = min(plan.blocking.panel, targets - first);
      float* to = packed + ((block * targets + first) * terms + term * panel) * kLanes;
      for (Index j = 0; j < panel; ++j) {
        pack_column(plan, w + tap.weight, block, sources, first + j, to + j * kLanes,
                    panel * kLanes);
      }
    }
  });
}

void pack_task(const Plan& plan, Worker& worker, Index task) {
  with_type(plan.weights.type, [&](auto element) {
    pack_weights(plan, static_cast<const decltype(element)*>(worker.operands[0]),
                 static_cast<float*>(worker.result), task);
  });
}

}  // namespace
}  // namespace jaxdnn::cpu
