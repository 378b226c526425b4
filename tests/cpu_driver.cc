// Runs calls of the CPU kernels without XLA, each buffer in an allocation of its exact size.
// For each call it reads the plan, the number of operands and the operands, each array after its
// length in bytes, and then the number of results and their lengths. It writes the results.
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

std::vector<void*> addresses(std::vector<std::vector<char>>& buffers) {
  std::vector<void*> found;
  for (std::vector<char>& each : buffers) found.push_back(each.data());
  return found;
}

}  // namespace

int main() {
  constexpr char kNan = -1;  // in every type, so that whatever is read unwritten shows
  const jaxdnn::cpu::InstructionSet& kernels = jaxdnn::cpu::JAXDNN_INSTRUCTION_SET;
  for (std::vector<char> words; !(words = read_bytes()).empty();) {
    const jaxdnn::cpu::Plan plan =
        jaxdnn::read_cpu_plan(reinterpret_cast<int64_t*>(words.data()), words.size() / 8);
    std::vector<std::vector<char>> operands(read_length());
    for (std::vector<char>& each : operands) each = read_bytes();
    std::vector<std::vector<char>> results(read_length());
    for (std::vector<char>& each : results) each.assign(read_length(), kNan);
    std::vector<char> scratch(plan.scratch.bytes, kNan);
    const std::vector<void*> read = addresses(operands), written = addresses(results);
    jaxdnn::cpu::Worker worker = {read.data(), written.data(), scratch.data(), false};
    // Backwards, so that a task which writes beyond its own results spoils finished ones.
    for (int64_t task = kernels.count_tasks(plan); task--;) kernels.run_task(plan, worker, task);
    kernels.finish(plan, worker);
    for (const std::vector<char>& each : results) std::fwrite(each.data(), 1, each.size(), stdout);
    std::fflush(stdout);
  }
}
