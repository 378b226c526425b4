// Runs calls of the CPU kernels without XLA, each buffer in an allocation of its exact size.
// For each call it reads the plan and two operands, each after its length in bytes, and then the
// result's length. It writes the result.
#include <cstdio>
#include <vector>

#include "csrc/cpu/kernels.cc"
#include "ffi/cpu_plan.h"

namespace {

size_t read_length() {
  int64_t length = 0;
  return std::fread(&length, sizeof length, 1, stdin) ? length : 0;
}

std::vector<char> read_bytes() {
  std::vector<char> bytes(read_length());
  if (!bytes.empty()) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stdin));
  return bytes;
}

}  // namespace

int main() {
  constexpr char kNan = -1;  // in every type, so that whatever is read unwritten shows
  const jaxdnn::cpu::InstructionSet& kernels = jaxdnn::cpu::JAXDNN_INSTRUCTION_SET;
  for (std::vector<char> words; !(words = read_bytes()).empty();) {
    const jaxdnn::cpu::Plan plan =
        jaxdnn::read_cpu_plan(reinterpret_cast<int64_t*>(words.data()), words.size() / 8);
    const std::vector<char> first = read_bytes(), second = read_bytes();
    std::vector<char> result(read_length(), kNan), scratch(plan.scratch.bytes, kNan);
    jaxdnn::cpu::Worker worker = {
        {first.data(), second.data()}, result.data(), scratch.data(), false};
    // Backwards, so that a task which writes beyond its own results spoils finished ones.
    for (int64_t task = kernels.count_tasks(plan); task--;) kernels.run_task(plan, worker, task);
    std::fwrite(result.data(), 1, result.size(), stdout);
    std::fflush(stdout);
  }
}
