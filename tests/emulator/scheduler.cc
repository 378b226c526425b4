// Runs a kernel's blocks one after another. Each thread is a fiber, which runs until a barrier.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct EmulatedIndex {
  unsigned x;
};

extern "C" {
EmulatedIndex threadIdx, blockIdx;
}

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 * 1024;

enum Event { kNone, kAtBarrier, kReturned, kFaulted };

// swapcontext makes a system call, so it only starts a fiber. Later switches are long jumps.
struct Fiber {
  void* stack;
  jmp_buf resume;
};

Fiber fibers[kMaxThreads];
jmp_buf scheduler;
void (*kernel)(char* const*);
char* const* buffers;
char* const* buffer_ends;
char* const* shared_bounds;
char fault[512];

void yield(Event event) {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, event);
}

void fiber_main() {
  while (true) {
    kernel(buffers);
    yield(kReturned);
  }
}

Event advance(Fiber& fiber) {
  switch (_setjmp(scheduler)) {
    case kNone:
      break;
    case kAtBarrier:
      return kAtBarrier;
    case kReturned:
      return kReturned;
    default:
      return kFaulted;
  }
  if (fiber.stack) _longjmp(fiber.resume, 1);
  ucontext_t context;
  getcontext(&context);
  fiber.stack = malloc(kStackBytes);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
  abort();
}

bool run_block(int threads) {
  // Threads run now in rising and now in falling order, so that a missing barrier shows.
  for (unsigned round = blockIdx.x;; ++round) {
    int waiting = 0;
    for (int i = 0; i < threads; ++i) {
      threadIdx.x = round % 2 ? threads - 1 - i : i;
      const Event event = advance(fibers[threadIdx.x]);
      if (event == kFaulted) return false;
      waiting += event == kAtBarrier;
    }
    if (waiting == 0) return true;
    if (waiting < threads) {
      snprintf(fault, sizeof fault, "only %d of %d threads reach a barrier", waiting, threads);
      return false;
    }
  }
}

void fail(const char* what, int bytes) {
  snprintf(fault, sizeof fault, "thread %u of block %u accesses %d bytes %s", threadIdx.x,
           blockIdx.x, bytes, what);
  _longjmp(scheduler, kFaulted);
}

}  // namespace

extern "C" {

void __syncthreads() { yield(kAtBarrier); }

void check_access(char* address, int bytes) {
  if (reinterpret_cast<size_t>(address) % (bytes < 16 ? bytes : 16)) fail("misaligned", bytes);
  if (address >= shared_bounds[0] && address + bytes <= shared_bounds[1]) return;
  for (int i = 0; buffer_ends[i]; ++i) {
    if (address >= buffers[i] && address + bytes <= buffer_ends[i]) return;
  }
  fail("out of bounds", bytes);
}

// `ends` closes with a null. Returns what went wrong, or null.
const char* run_grid(void (*entry)(char* const*), char* const* starts, char* const* ends,
                     int blocks, int threads, char* const* shared_memory_bounds) {
  kernel = entry;
  buffers = starts;
  buffer_ends = ends;
  shared_bounds = shared_memory_bounds;
  for (blockIdx.x = 0; blockIdx.x < unsigned(blocks); ++blockIdx.x) {
    memset(shared_bounds[0], 0xff, shared_bounds[1] - shared_bounds[0]);
    if (run_block(threads)) continue;
    for (Fiber& fiber : fibers) {
      free(fiber.stack);
      fiber.stack = nullptr;
    }
    return fault;
  }
  return nullptr;
}
}
