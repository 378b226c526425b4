// Reads the plan that jaxdnn/runtime/cpu_launcher.py writes.
#pragma once

#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <stdexcept>

#include "csrc/cpu/plan.h"

namespace jaxdnn {

// A plan is a flat array of integers: the structs field by field, each list after its length.
// The lists go on pointing into `words`.
inline cpu::Plan read_cpu_plan(const int64_t* words, size_t size) {
  size_t position = 0;
  const auto take = [&](size_t count) {
    if (count > size - position) throw std::runtime_error("the call's plan is cut short");
    position += count;
    return words + position - count;
  };
  const auto copy = [&](void* to, size_t bytes) {
    std::memcpy(to, take(bytes / sizeof(cpu::Index)), bytes);
  };
  const auto point = [&](std::initializer_list<cpu::List*> lists) {
    for (cpu::List* list : lists) {
      list->size = *take(1);
      list->values = take(list->size);
    }
  };
  cpu::Plan plan;
  copy(&plan, offsetof(cpu::Plan, axes));
  for (cpu::Axis& axis : plan.axes) {
    copy(&axis, offsetof(cpu::Axis, segments));
    point({&axis.segments, &axis.phase_starts, &axis.tap_floats, &axis.tap_weights});
  }
  copy(&plan.program, offsetof(cpu::Program, locations));
  point({&plan.program.locations, &plan.program.code, &plan.program.short_code});
  if (position != size) throw std::runtime_error("the call's plan is too long");
  return plan;
}

}  // namespace jaxdnn
