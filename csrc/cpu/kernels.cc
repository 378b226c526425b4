// Compiled once for each instruction set, which JAXDNN_INSTRUCTION_SET names. The descriptor at the
// end is all that a build exports.
#include "csrc/cpu/depthwise.h"
#include "csrc/cpu/gather.h"
#include "csrc/cpu/map.h"
#include "csrc/cpu/planes.h"
#include "csrc/cpu/pool.h"
#include "csrc/cpu/weights.h"
#include "csrc/cpu/wgrad.h"
#include "csrc/cpu/winograd.h"

#define JAXDNN_QUOTE(name) #name
#define JAXDNN_NAME(name) JAXDNN_QUOTE(name)

namespace jaxdnn::cpu {
namespace {

struct Kernel {
  Index (*count_tasks)(const Plan&);
  void (*run_task)(const Plan&, Worker&, Index);
  void (*finish)(const Plan&, const Worker&) = nullptr;
};

// In the order of Step.
constexpr Kernel kKernels[] = {
    {count_pack_tasks, pack_task},
    {count_gather_tasks, gather_task},
    {count_wgrad_tasks, wgrad_task},
    {count_sum_tasks, sum_task},
    {count_pack_tasks, winograd_pack_task},
    {count_winograd_tasks, winograd_task},
    {count_wgrad_tasks, winograd_wgrad_task},
    {count_tiles, depthwise_task},
    {count_wgrad_tasks, depthwise_wgrad_task},
    {count_transpose_tasks, transpose_task},
    {count_map_tasks, map_task, finish_map},
    {count_pool_tasks, add_windows_task<false>},
    {count_pool_tasks, add_windows_task<true>},
    {count_pool_tasks, search_windows_task<1>},
    {count_pool_tasks, search_windows_task<-1>},
    {count_planes_tasks, planes_task},
    {count_wgrad_tasks, planes_wgrad_task, finish_planes_wgrad},
};

Index count_tasks(const Plan& plan) { return kKernels[Index(plan.step)].count_tasks(plan); }

void run_task(const Plan& plan, Worker& worker, Index task) {
  kKernels[Index(plan.step)].run_task(plan, worker, task);
}

void finish(const Plan& plan, const Worker& worker) {
  if (const auto last_step = kKernels[Index(plan.step)].finish) last_step(plan, worker);
}

}  // namespace

const InstructionSet JAXDNN_INSTRUCTION_SET = {
    JAXDNN_NAME(JAXDNN_INSTRUCTION_SET), kLanes, kRegisters, count_tasks, run_task, finish};

}  // namespace jaxdnn::cpu
