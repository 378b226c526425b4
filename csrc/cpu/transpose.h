// Moves channels between first and last place. XLA's own copies take longer than most convolutions.
#pragma once

#include "csrc/cpu/vector.h"

namespace jaxdnn::cpu {
namespace {

template <class T>
JAXDNN_INLINE void copy_strided(const T* from, Index from_step, T* to, Index to_step, Index count) {
  _Pragma("GCC unroll 4") for (Index i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
}

template <class From, class To>
JAXDNN_INLINE void convert_strided(const From* from, Index from_step, To* to, Index to_step,
                                   Index count) {
  if (from_step == 1 && to_step == 1) return convert(from, to, count);
  Index i = 0;
  for (; from_step == 2 && to_step == 1 && i + kLanes < count; i += kLanes) {
    store(to + i, shuffle<Unzip<0>>(load(from + 2 * i), load(from + 2 * i + kLanes)));
  }
  if constexpr (std::is_same_v<From, To>) {
    copy_strided(from + i * from_step, from_step, to + i * to_step, to_step, count - i);
  } else {
    for (; i < count; i += kLanes) {
      const Index lanes = min(kLanes, count - i);
      store_lanes(to + i * to_step, to_step, lanes,
                  load_lanes(from + i * from_step, from_step, lanes));
    }
  }
}

// to[j * to_step + i] = from[i * from_step + j]. The last squares may overlap those before them.
template <class From, class To>
void transpose_matrix(const From* from, Index from_step, To* to, Index to_step, Index rows,
                      Index columns) {
  if (rows < kLanes || columns < kLanes) {
    if (columns > rows) {
      for (Index i = 0; i < rows; ++i)
        convert_strided(from + i * from_step, 1, to + i, to_step, columns);
    } else {
      for (Index j = 0; j < columns; ++j)
        convert_strided(from + j, from_step, to + j * to_step, 1, rows);
    }
    return;
  }
  // The inner loop follows the rows that lie further apart, so that few are in flight at once.
  const bool along_from = from_step >= to_step;
  const Index outer = along_from ? rows : columns, inner = along_from ? columns : rows;
  for (Index a = 0; a < outer; a += kLanes) {
    for (Index b = 0; b < inner; b += kLanes) {
      const Index i = min(along_from ? a : b, rows - kLanes);
      const Index j = min(along_from ? b : a, columns - kLanes);
      Vector square[kLanes];
      JAXDNN_UNROLL
      for (int k = 0; k < kLanes; ++k) square[k] = load(from + (i + k) * from_step + j);
      transpose_square(square);
      JAXDNN_UNROLL
      for (int k = 0; k < kLanes; ++k) store(to + (j + k) * to_step + i, square[k]);
    }
  }
}

// This step's axes are the matrices, their rows and their columns.
Index count_transpose_tasks(const Plan& plan) {
  Index tasks = 1;
  for (const Axis& axis : plan.axes) tasks *= ceil_div(axis.source_size, axis.tile);
  return tasks;
}

void transpose_task(const Plan& plan, Worker& worker, Index task) {
  const Index height = plan.axes[2].source_size, width = plan.axes[3].source_size;
  const Range columns = take_piece(task, width, plan.axes[3].tile);
  const Range rows = take_piece(task, height, plan.axes[2].tile);
  const Range matrices = take_piece(task, plan.axes[1].source_size, plan.axes[1].tile);
  with_type(plan.source.type, [&](auto element) {
    using T = decltype(element);
    for (Index i = matrices.first; i < matrices.first + matrices.count; ++i) {
      const T* from = static_cast<const T*>(worker.operands[0]) + i * height * width;
      T* to = static_cast<T*>(worker.results[0]) + i * height * width;
      transpose_matrix(from + rows.first * width + columns.first, width,
                       to + columns.first * height + rows.first, height, rows.count, columns.count);
    }
  });
}

}  // namespace
}  // namespace jaxdnn::cpu
