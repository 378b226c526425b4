// wgrad on Hopper: a product whose sum runs over output pixels. Activations have channels last.
//
// Each side of the product is a list of boxes: one for each chunk of dy's channels, or one for each
// tap and chunk of x's. Either may be on the rows. A block takes one tile of boxes over one range
// of pixels, and writes a float32 partial of dw, or dw itself if the pixels are not split.
//   warp 0          copies each step's boxes into a ring
//   warps 1 to 3    apply the prologues, and transpose float32 boxes, which wgmma takes only with
//                   the sum along each row
//   warps 4 to 11   two warpgroups that split the tile's rows
#pragma once

#include "sm90/operand.cuh"
#include "sm90/wgmma.cuh"

namespace jaxdnn::sm90 {

// One warp transposes 32 x 32 floats in place.
DEVICE void transpose_box(u32 box) {
  const int lane = lane_index();
  u32 column[32];
#pragma unroll
  for (int row = 0; row < 32; ++row) {
    column[row] = load_shared(box + swizzled(row, lane / 4) + lane % 4 * 4);
  }
  __syncwarp();
#pragma unroll
  for (int vector = 0; vector < 8; ++vector) {
    store_shared_vector(box + swizzled(lane, vector), column + 4 * vector);
  }
}

// A tile's boxes of one side, and where they lie in a stage.
template <class Config, int kTileChannels, int kPixels, int kOffset>
struct WgradSide {
  using Source = Operand<Config>;
  static constexpr int kBoxChannels = Source::kBoxChannels;
  static constexpr int kBoxes = kTileChannels / kBoxChannels;
  static constexpr int kAllBoxes = Config::kTaps * Source::kChunks;
  static constexpr int kTiles = ceil_div(kAllBoxes, kBoxes);
  static constexpr int kBoxBytes = kPixels * kRowBytes;
  static constexpr int kInputBytes = kBoxes * kBoxBytes;
  static constexpr int kEnd = kOffset + Config::kCopiedInputs * kInputBytes;
  static constexpr bool kTransposes = Config::kType == Type::float32;
  static constexpr bool kRewritten = Config::kTransformed || kTransposes;
  static constexpr int kShareRows = 32;  // what one transforming warp takes at a time
  static_assert(kPixels % kShareRows == 0 && (!kTransposes || kPixels == kShareRows));

  const int group, first_box;

  // The last tile may lack boxes. Their memory holds anything, and their sums are not stored.
  DEVICE int count() const {
    return kAllBoxes % kBoxes == 0 || kAllBoxes - first_box > kBoxes ? kBoxes
                                                                     : kAllBoxes - first_box;
  }
  DEVICE int tap(int box) const { return u32(first_box + box) / Source::kChunks; }
  DEVICE int chunk(int box) const { return u32(first_box + box) % Source::kChunks; }
  DEVICE u32 bytes() const { return count() * Config::kCopiedInputs * kBoxBytes; }
  static DEVICE u32 address(u32 stage, int box) { return stage + kOffset + box * kBoxBytes; }

  DEVICE void copy(u32 stage, const TensorMap* maps, Barrier barrier, int first_point) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (box >= count()) break;
      Source::copy(address(stage, box), kInputBytes, maps, barrier, first_point, group, chunk(box),
                   Source::displacement(tap(box)));
    }
  }

  // `share` is this warp's next share of rows. The round goes on across sides and stages.
  DEVICE void rewrite(const Buffers& buffers, u32 stage, int first_point, int& share) const {
    if constexpr (kRewritten) {
      constexpr int kBoxShares = kPixels / kShareRows;
#pragma unroll 1
      for (; share < count() * kBoxShares; share += kTransformingWarps) {
        const int box = share / kBoxShares, first_row = share % kBoxShares * kShareRows;
        if constexpr (Config::kTransformed) {
          const typename Source::Transform prologue(buffers, group, chunk(box));
          const auto displacement = Source::displacement(tap(box));
#pragma unroll 1
          for (int row = first_row; row < first_row + kShareRows; row += Source::kBatchRows) {
            prologue.batch(address(stage, box), kInputBytes, row, first_point, displacement);
          }
          __syncwarp();
        }
        if constexpr (kTransposes) transpose_box(address(stage, box));
      }
      share -= count() * kBoxShares;
    }
  }

  // How far into dw a channel of the tile moves, or -1 if there is no such channel.
  DEVICE int weight_offset(int box, int box_channel) const {
    constexpr int kChannels = Config::kChannels;
    const int channel = chunk(box) * kBoxChannels + box_channel;
    if (box >= count() || (kChannels % kBoxChannels != 0 && channel >= kChannels)) return -1;
    return channel * Config::kChannelStride + Config::tap_offsets(tap(box));
  }
};

template <class Config>
struct Wgrad {
  static constexpr Type kType = Config::Rows::kType;
  static constexpr int kBlocks = Config::kBlocks, kWidth = Config::kWidth,
                       kPixels = Config::kPixels;
  static constexpr int kProducts = kPixels * size_of(kType) / kProductDepthBytes;
  using Rows = WgradSide<typename Config::Rows, 2 * kBlocks * kProductRows, kPixels, 0>;
  using Columns = WgradSide<typename Config::Columns, kWidth, kPixels, Rows::kEnd>;
  using Stages = Ring<Config::kStages, Columns::kEnd>;
  using Sums = Accumulator<kBlocks, kWidth>;
  using Side = Matrix<!Rows::kTransposes>;
  static constexpr bool kRewritten = Rows::kRewritten || Columns::kRewritten;
  static constexpr int kGroupTiles = Rows::kTiles * Columns::kTiles;
  static constexpr int kTiles = Config::kGroups * kGroupTiles;
  static_assert(Stages::kBytes + Stages::kBarrierBytes <= Config::kSharedBytes);

  const Buffers& buffers;
  const TensorMap* maps;
  Stages stages = {shared_base(), shared_base() + Stages::kBytes};

  struct Job {
    Rows rows;
    Columns columns;
    int first_step, end_step, part;
  };

  static DEVICE Job job(u32 tile, int first_step, int end_step, int part) {
    const int group = tile / kGroupTiles, row = tile % Rows::kTiles,
              column = tile % kGroupTiles / Rows::kTiles;
    return {
        {group, row * Rows::kBoxes}, {group, column * Columns::kBoxes}, first_step, end_step, part};
  }

  template <class Visit>
  static DEVICE void for_each_job(Visit visit) {
    constexpr u64 kSteps = Config::kSteps, kAllSteps = kTiles * kSteps, kGrid = Config::kGridBlocks;
    const u64 block = blockIdx.x;
    if constexpr (Config::kStreamed) {
      // Where the tiles do not divide the cores, each block has an equal run of all tiles' steps.
      const u64 end = (block + 1) * kAllSteps / kGrid;
#pragma unroll 1
      for (u64 at = block * kAllSteps / kGrid; at < end; at += kSteps - at % kSteps) {
        const u64 start = at - at % kSteps, first_owner = ((start + 1) * kGrid - 1) / kAllSteps;
        visit(job(at / kSteps, at - start, min(end - start, kSteps), block - first_owner));
      }
    } else {
      // Neighbouring blocks read the same pixels at the same time, and find them in the L2 cache.
      const u64 part = block / kTiles;
      visit(job(block % kTiles, part * kSteps / Config::kParts,
                (part + 1) * kSteps / Config::kParts, part));
    }
  }

  DEVICE void copy(const Job& job) {
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
      stages.wait_until_free();
      stages.loaded().arrive_expecting(job.rows.bytes() + job.columns.bytes());
      job.rows.copy(stages.stage(), maps, stages.loaded(), step * kPixels);
      job.columns.copy(stages.stage(), maps, stages.loaded(), step * kPixels);
    }
  }

  DEVICE void rewrite(const Job& job, int share) {
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
      stages.loaded().wait(stages.parity);
      job.rows.rewrite(buffers, stages.stage(), step * kPixels, share);
      job.columns.rewrite(buffers, stages.stage(), step * kPixels, share);
      publish(stages.ready());
    }
  }

  DEVICE void multiply(const Job& job, Sums& sums, int first_block) {
    Barrier used = {0};
    sums.pin();
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
      (kRewritten ? stages.ready() : stages.loaded()).wait(stages.parity);
      const Side right(Columns::address(stages.stage(), 0), Columns::kBoxBytes);
      begin_products();
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          const int box = (first_block + block) * (kProductRows / Rows::kBoxChannels);
          const Side left(Rows::address(stages.stage(), box), Rows::kBoxBytes);
          multiply_add<kType, kWidth>(sums.at[block], left, right, product);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step > job.first_step) used.arrive_for_warp();
      used = stages.freed();
    }
    wait_for_products<0>();
    sums.pin();
    used.arrive_for_warp();
  }

  DEVICE void store(const Job& job, int part, const Sums& sums, int first_block) const {
    constexpr Type kOutType = Config::kOutType;
    constexpr int kColumnStride = Config::Columns::kChannelStride;
    const int warp = threadIdx.x / 32 % 4, lane = lane_index();
    u8* const target =
        static_cast<u8*>(buffers.at[Config::kTarget]) +
        (u64(part) * Config::kWeights + job.rows.group * Config::kGroupStride) * size_of(kOutType);
    int row_offsets[kBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const u32 row = (first_block + i / 2) * kProductRows + warp * 16 + i % 2 * 8 + lane / 4;
      row_offsets[i / 2][i % 2] =
          job.rows.weight_offset(row / Rows::kBoxChannels, row % Rows::kBoxChannels);
    }
#pragma unroll
    for (int column = 0; column < kWidth; column += 8) {
      const int column_offset = job.columns.weight_offset(
          column / Columns::kBoxChannels, column % Columns::kBoxChannels + lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int row_offset = row_offsets[i / 2][i % 2];
        if ((row_offset | column_offset) < 0) continue;
        const float* pair = sums.at[i / 2] + column / 2 + i % 2 * 2;
        const int offset = row_offset + column_offset;
        if constexpr (kColumnStride == 1) {
          store_floats<kOutType, 2>(target, offset, pair);
        } else {
          store_floats<kOutType, 1>(target, offset, pair);
          store_floats<kOutType, 1>(target, offset + kColumnStride, pair + 1);
        }
      }
    }
  }

  DEVICE void run() {
    if (threadIdx.x == 0) {
      stages.init(kTransformingWarps, 8);
      fence_for_async_units();
    }
    __syncthreads();
    const int warp = warp_index();
    if (warp < 4) {
      shrink_registers<Config::kProducerRegisters>();
      if (warp == 0) {
        if (is_elected_lane()) for_each_job([&](const Job& job) { copy(job); });
      } else if constexpr (kRewritten) {
        for_each_job([&](const Job& job) { rewrite(job, warp - 1); });
      }
    } else {
      grow_registers<Config::kConsumerRegisters>();
      const int first_block = (warp / 4 - 1) * kBlocks;
      for_each_job([&](const Job& job) {
        Sums sums;
        multiply(job, sums, first_block);
        store(job, job.part, sums, first_block);
        // A streamed tile may have fewer blocks than others. Its last one zeroes the spare parts.
        if (job.end_step < Config::kSteps) return;
#pragma unroll 1
        for (int unused = job.part + 1; unused < Config::kParts; ++unused) {
          store(job, unused, Sums{}, first_block);
        }
      });
    }
  }
};

}  // namespace jaxdnn::sm90

namespace jaxdnn {

template <class Config>
DEVICE void wgmma_wgrad(const Buffers& buffers, const TensorMap* maps) {
  sm90::Wgrad<Config>{buffers, maps}.run();
}

}  // namespace jaxdnn
