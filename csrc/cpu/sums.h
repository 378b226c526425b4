// What several kernels do with their finished sums.
#pragma once

#include "csrc/cpu/vector.h"

namespace jaxdnn::cpu {
namespace {

JAXDNN_INLINE void add_floats(float* to, const float* from, Index count) {
  const Index whole = count / kLanes * kLanes;
  for (Index i = 0; i < whole; i += kLanes) store(to + i, load(to + i) + load(from + i));
  for (Index i = whole; i < count; ++i) to[i] += from[i];
}

// Leaves the sum of the rows in the first. Pairwise, for accuracy.
void add_rows(float* rows, Index count, Index length) {
  for (; count > 1; count -= count / 2)
    add_floats(rows, rows + (count - count / 2) * length, count / 2 * length);
}

// For kernels that may spread a NaN too far, or make one of an infinity. Their second result has a
// flag for each task, on which a later call does the work again directly.
class FiniteCheck {
 public:
  JAXDNN_INLINE Vector operator()(Vector value) {
    zeros_ += value * 0.f;
    return value;
  }

  JAXDNN_INLINE void report(const Worker& worker, Index task) const {
    static_cast<bool*>(worker.results[1])[task] = sum_lanes(zeros_)[0] != 0;
  }

 private:
  Vector zeros_ = {};
};

}  // namespace
}  // namespace jaxdnn::cpu
