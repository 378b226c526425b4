// wgrad. A task owns a part of dw and one split of the tiles: it stages x and dy tile by tile, and
// adds their products to sums laid out as [block][tap][source unit][target unit]. With several
// splits, a second step adds their sums in order.
#pragma once

#include "csrc/cpu/multiply.h"
#include "csrc/cpu/sums.h"
#include "csrc/cpu/weights.h"

namespace jaxdnn::cpu {
namespace {

struct Part {
  Range blocks, sources, targets;
};

Index count_parts(const Plan& plan) {
  return ceil_div(plan.blocking.blocks, plan.blocking.task_blocks) *
         ceil_div(plan.source.units, plan.source.task_units) *
         ceil_div(plan.target.units, plan.target.task_units);
}

Part part_at(const Plan& plan, Index number) {
  const Range targets = take_piece(number, plan.target.units, plan.target.task_units);
  const Range sources = take_piece(number, plan.source.units, plan.source.task_units);
  return {take_piece(number, plan.blocking.blocks, plan.blocking.task_blocks), sources, targets};
}

Index row_floats(const Plan& plan) { return plan.target.task_units * kLanes; }
Index block_floats(const Plan& plan) {
  return count_taps(plan) * plan.source.task_units * row_floats(plan);
}
Index part_floats(const Plan& plan) { return plan.blocking.task_blocks * block_floats(plan); }

// Adds up the splits of a part, for some of its source units, and writes that to dw.
template <class T>
void store_sums(const Plan& plan, const Part& part, Range sources, const float* sums, T* dw) {
  const Index split_floats = count_parts(plan) * part_floats(plan), splits = plan.blocking.splits;
  for (Index block = 0; block < part.blocks.count; ++block, sums += block_floats(plan)) {
    for_each_tap(plan, [&](Tap tap) {
      for (Index source = sources.first; source < sources.first + sources.count; ++source) {
        const float* row = sums + (tap.number * part.sources.count + source) * row_floats(plan);
        for (Index target = 0; target < part.targets.count; ++target, row += kLanes) {
          Vector sum = load(row);
          for (Index split = 1; split < splits; ++split) sum += load(row + split * split_floats);
          const WeightLanes lanes =
              weight_lanes(plan, part.blocks.first + block, part.sources.first + source,
                           part.targets.first + target);
          store_lanes(dw + tap.weight + lanes.offset, lanes.stride, lanes.count, sum);
        }
      }
    });
  }
}

void store_part(const Plan& plan, const Part& part, Range sources, const float* sums, void* dw) {
  with_type(plan.weights.type, [&](auto element) {
    store_sums(plan, part, sources, sums, static_cast<decltype(element)*>(dw));
  });
}

void add_tile(const Plan& plan, const Worker& worker, const Part& part, const Tile& tile,
              float* sums, bool adds) {
  const Side& target = plan.target;
  const Slice slice = {part.blocks, part.targets};
  const float* x = stage_source(plan, worker, tile, {part.blocks, part.sources});
  float* staged_dy = region<float>(worker, plan.scratch.target);
  const float* dy = staged_dy;
  Index* pixels = region<Index>(worker, plan.scratch.pixels);
  const Index stride = channels(plan, target);
  Index terms = 0;
  for_each_line(plan, tile, Phase{}, [&](Index staged, Index pixel, Index count) {
    fill_steps(pixels + terms, count, staged, staged_step(plan));
    if (!target.in_place) {
      load_pixels(plan, target, slice, worker.operands[1], pixel, 1,
                  staged_dy + terms * target.pixel_pitch, count);
    } else if (terms == 0) {
      dy = static_cast<const float*>(worker.operands[1]) + pixel * stride +
           first_channel(target, slice);
    }
    terms += count;
  });

  const Index rows = count_taps(plan) * part.sources.count;
  const Index block_pitch = plan.weights.in_place ? plan.weights.group_stride : block_floats(plan);
  // Chunks come outermost, so that their pixels stay in the cache from one panel to the next.
  for (Index term = 0; term < terms; term += plan.blocking.chunk, adds = true) {
    for (Index row = 0; row < rows; row += plan.blocking.band) {
      const Index band = min(plan.blocking.band, rows - row);
      const Multiplier multiply(plan, band);
      for (Index block = 0; block < part.blocks.count; ++block) {
        for (Index unit = 0; unit < part.targets.count; unit += plan.blocking.panel) {
          Product product = {
              x + block * plan.source.block_pitch,
              region<Index>(worker, plan.scratch.taps) + row,
              band,
              pixels + term,
              min(plan.blocking.chunk, terms - term),
              dy + term * target.pixel_pitch + block * target.block_pitch + unit * kLanes,
              target.pixel_pitch,
              sums + block * block_pitch + unit * kLanes,
              region<Index>(worker, plan.scratch.outputs) + row,
              adds,
              plan.blocking.ahead};
          multiply(product, min(plan.blocking.panel, part.targets.count - unit));
        }
      }
    }
  }
}

Index count_wgrad_tasks(const Plan& plan) { return count_parts(plan) * plan.blocking.splits; }

// A task's share of `total` tiles.
Range split_at(const Plan& plan, Index task, Index total) {
  const Index splits = plan.blocking.splits, split = task / count_parts(plan);
  const Index first = split * total / splits;
  return {first, (split + 1) * total / splits - first};
}

float* sums_of(const Plan& plan, const Worker& worker, Index task) {
  return plan.blocking.splits == 1
             ? region<float>(worker, plan.scratch.sums)
             : static_cast<float*>(worker.results[0]) + task * part_floats(plan);
}

void finish_part(const Plan& plan, const Worker& worker, const Part& part, const float* sums) {
  if (plan.blocking.splits > 1 || plan.weights.in_place) return;
  store_part(plan, part, {0, part.sources.count}, sums, worker.results[0]);
}

void wgrad_task(const Plan& plan, Worker& worker, Index task) {
  const Part part = part_at(plan, task);
  list_taps(plan, part.sources.count, region<Index>(worker, plan.scratch.taps));
  Index* outputs = region<Index>(worker, plan.scratch.outputs);
  const Index sources = part.sources.count;
  float* sums = sums_of(plan, worker, task);
  if (plan.weights.in_place) {
    sums = static_cast<float*>(worker.results[0]) +
           weight_lanes(plan, part.blocks.first, part.sources.first, part.targets.first).offset;
    for_each_tap(plan, [&](Tap tap) {
      fill_steps(outputs + tap.number * sources, sources, tap.weight, plan.weights.source_stride);
    });
  } else {
    fill_steps(outputs, count_taps(plan) * sources, 0, row_floats(plan));
  }
  const Range tiles = split_at(plan, task, count_tiles(plan));
  for (Index i = 0; i < tiles.count; ++i) {
    add_tile(plan, worker, part, tile_at(plan, tiles.first + i), sums, i > 0);
  }
  finish_part(plan, worker, part, sums);
}

constexpr Index kSummedUnits = 16;  // of the source, in a task

Index count_sum_tasks(const Plan& plan) {
  return count_parts(plan) * ceil_div(plan.source.task_units, kSummedUnits);
}

void sum_task(const Plan& plan, Worker& worker, Index task) {
  const Index first = take_piece(task, plan.source.task_units, kSummedUnits).first;
  const Part part = part_at(plan, task);
  const float* sums = static_cast<const float*>(worker.operands[0]) + task * part_floats(plan);
  store_part(plan, part, {first, min(kSummedUnits, part.sources.count - first)}, sums,
             worker.results[0]);
}

}  // namespace
}  // namespace jaxdnn::cpu
