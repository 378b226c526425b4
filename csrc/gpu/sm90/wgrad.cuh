// wgrad on Hopper: a product whose sum runs over output pixels. Activations have channels last.
//
// A block takes one tile of dw over one range of steps, and writes a float32 partial of it, or dw
// itself if the steps are not split. `Tile` says what a step's boxes are.
//   warp 0          copies each step's boxes into a ring
//   warps 1 to 3    rewrite them, if the tile needs that
//   warps 4 to 11   two warpgroups that split the tile's rows, or take turns at the steps
#pragma once

#include "sm90/operand.cuh"
#include "sm90/wgmma.cuh"

namespace jaxdnn::sm90 {

template <class Config, class Tile>
struct Wgrad {
  static constexpr int kBlocks = Config::kBlocks, kWidth = Config::kWidth;
  static constexpr int kTiles = Config::kGroups * Config::kGroupTiles;
  static constexpr int kTurns = Config::kTakeTurns ? 2 : 1;
  using Stages = Ring<Config::kStages, Tile::kStageBytes>;
  using Sums = Accumulator<kBlocks, kWidth>;
  static_assert(Stages::kBytes + Stages::kBarrierBytes <= Config::kSharedBytes);
  static_assert(Config::kStages % kTurns == 0, "a stage always goes to the same warpgroup");

  const Buffers& buffers;
  const TensorMap* maps;
  // Neighbouring blocks read the same pixels at the same time, and so find them in the L2 cache.
  const int split = blockIdx.x / kTiles;
  const int group = blockIdx.x % kTiles / Config::kGroupTiles;
  const Tile tile = Tile(group, blockIdx.x % Config::kGroupTiles);
  const int first_step = u64(split) * Config::kSteps / Config::kSplits;
  const int end_step = u64(split + 1) * Config::kSteps / Config::kSplits;
  Stages stages = {shared_base(), shared_base() + Stages::kBytes};

  DEVICE void copy() {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step, stages.advance()) {
      stages.wait_until_free();
      tile.copy(stages.stage(), maps, stages.loaded(), step);
    }
  }

  DEVICE void rewrite(int share) {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step, stages.advance()) {
      stages.loaded().wait(stages.parity);
      tile.rewrite(buffers, stages.stage(), step, share);
      publish(stages.ready());
    }
  }

  DEVICE void multiply(Sums& sums, int first_block, int turn) {
    Barrier used = {0};
    sums.pin();
    stages.skip(turn);
#pragma unroll 1
    for (int step = first_step + turn; step < end_step; step += kTurns, stages.skip(kTurns)) {
      (Tile::kRewritten ? stages.ready() : stages.loaded()).wait(stages.parity);
      begin_products();
#pragma unroll
      for (int product = 0; product < Tile::kProducts; ++product) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          multiply_add<Config::kType, kWidth>(sums.at[block],
                                              Tile::left(stages.stage(), first_block + block),
                                              Tile::right(stages.stage(), product), product);
        }
      }
      commit_products();
      if constexpr (Config::kTakeTurns) {
        // The other warpgroup keeps the tensor cores busy, so this one can free its stage early.
        wait_for_products<0>();
        stages.freed().arrive_for_warp();
      } else {
        wait_for_products<1>();
        if (step > first_step) used.arrive_for_warp();
        used = stages.freed();
      }
    }
    wait_for_products<0>();
    sums.pin();
  }

  DEVICE void store(const Sums& sums, int first_block, int part) const {
    constexpr Type kOutType = Config::kOutType;
    const int warp = threadIdx.x / 32 % 4, lane = lane_index();
    u8* const target =
        static_cast<u8*>(buffers.at[Config::kTarget]) +
        (u64(part) * Config::kWeights + group * Config::kGroupStride) * size_of(kOutType);
    int row_offsets[2 * kBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      row_offsets[i] =
          tile.row_offset((first_block + i / 2) * kProductRows + warp * 16 + i % 2 * 8 + lane / 4);
    }
#pragma unroll
    for (int column = 0; column < kWidth; column += 8) {
      const int column_offset = tile.column_offset(column, lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        if ((row_offsets[i] | column_offset) < 0) continue;
        const float* pair = sums.at[i / 2] + column / 2 + i % 2 * 2;
        const int offset = row_offsets[i] + column_offset;
        if constexpr (Tile::kColumnStride == 1) {
          store_floats<kOutType, 2>(target, offset, pair);
        } else {
          store_floats<kOutType, 1>(target, offset, pair);
          store_floats<kOutType, 1>(target, offset + Tile::kColumnStride, pair + 1);
        }
      }
    }
  }

  DEVICE void run() {
    if (threadIdx.x == 0) {
      stages.init(kTransformingWarps, 8 / kTurns);
      fence_for_async_units();
    }
    __syncthreads();
    const int warp = warp_index();
    if (warp < 4) {
      shrink_registers<Config::kProducerRegisters>();
      if (warp == 0) {
        if (is_elected_lane()) copy();
      } else if constexpr (Tile::kRewritten) {
        rewrite(warp - 1);
      }
    } else {
      grow_registers<Config::kConsumerRegisters>();
      const int warpgroup = warp / 4 - 1, turn = warpgroup % kTurns;
      const int first_block = Config::kTakeTurns ? 0 : warpgroup * kBlocks;
      Sums sums;
      multiply(sums, first_block, turn);
      store(sums, first_block, split * kTurns + turn);
    }
  }
};

}  // namespace jaxdnn::sm90
