// fprop and dgrad. A task stages one tile's source, then for each phase multiplies it by the packed
// weights of some blocks and target units. Each output is summed by one task alone.
#pragma once

#include "csrc/cpu/multiply.h"
#include "csrc/cpu/tile.h"

namespace jaxdnn::cpu {
namespace {

Index count_gather_tasks(const Plan& plan) {
  return count_tiles(plan) * ceil_div(plan.blocking.blocks, plan.blocking.task_blocks) *
         ceil_div(plan.target.units, plan.target.task_units);
}

// Finishes the target's slice at some of a tile's pixels.
void gather_band(const Plan& plan, const Worker& worker, const float* source, const Slice& slice,
                 Range band, Range terms) {
  const Side& target = plan.target;
  const Index* pixels = region<Index>(worker, plan.scratch.pixels) + band.first;
  const Index* outputs = region<Index>(worker, plan.scratch.outputs) + band.first;
  const Index* taps = region<Index>(worker, plan.scratch.taps) + terms.first;
  const Index all_terms = count_taps(plan) * plan.source.units;
  float* out = target.in_place ? static_cast<float*>(worker.result) + first_channel(target, slice)
                               : region<float>(worker, plan.scratch.target);
  const Index* out_rows =
      target.in_place ? outputs : region<Index>(worker, plan.scratch.staged_outputs);

  const Multiplier multiply(plan, band.count);
  for (Index block = 0; block < slice.blocks.count; ++block) {
    for (Index unit = 0; unit < slice.units.count; unit += plan.blocking.panel) {
      const Index panel = min(plan.blocking.panel, slice.units.count - unit);
      const Index column = (slice.blocks.first + block) * target.units + slice.units.first + unit;
      const float* weights = static_cast<const float*>(worker.operands[1]) +
                             (column * all_terms + terms.first * panel) * kLanes;
      Product product = {source + block * plan.source.block_pitch,
                         pixels,
                         band.count,
                         taps,
                         terms.count,
                         weights,
                         panel * kLanes,
                         out + block * target.block_pitch + unit * kLanes,
                         out_rows,
                         false};
      multiply(product, panel);
    }
  }
  if (!target.in_place) store_pixels(plan, target, slice, worker.result, outputs, out, band.count);
}

void gather_task(const Plan& plan, Worker& worker, Index task) {
  const Blocking& blocking = plan.blocking;
  if (!worker.has_tables) {
    list_taps(plan, plan.source.units, region<Index>(worker, plan.scratch.taps));
    fill_steps(region<Index>(worker, plan.scratch.staged_outputs), blocking.band, 0,
               plan.target.pixel_pitch);
    worker.has_tables = true;
  }
  const Range units = take_piece(task, plan.target.units, plan.target.task_units);
  const Range blocks = take_piece(task, blocking.blocks, blocking.task_blocks);
  const Tile tile = tile_at(plan, task);
  const float* source = stage_source(plan, worker, tile, {blocks, {0, plan.source.units}});

  Index* pixels = region<Index>(worker, plan.scratch.pixels);
  Index* outputs = region<Index>(worker, plan.scratch.outputs);
  const Index stride = channels(plan, plan.target);
  Phase phase = {};
  Range terms = {0, 0};
  do {
    terms = {terms.first + terms.count, count_taps(plan, phase) * plan.source.units};
    Index rows = 0;
    for_each_line(plan, tile, phase, [&](Index staged, Index pixel, Index count) {
      fill_steps(pixels + rows, count, staged, staged_step(plan));
      fill_steps(outputs + rows, count, pixel * stride, plan.axes[kLastAxis].target_step * stride);
      rows += count;
    });
    for (Index row = 0; row < rows; row += blocking.band) {
      const Range band = {row, min(blocking.band, rows - row)};
      gather_band(plan, worker, source, {blocks, units}, band, terms);
    }
  } while (advance(plan, phase));
}

}  // namespace
}  // namespace jaxdnn::cpu
