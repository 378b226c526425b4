// What a GPU compiler provides without being asked. It is put in front of every kernel source.

#include <math.h>

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
#define __constant__ const
// One block runs at a time, and nothing else in a kernel's library is a zero-filled static.
#define __shared__ static
#define CHECK_ACCESS check_access

struct EmulatedIndex {
  unsigned x;
};

extern "C" {
extern EmulatedIndex threadIdx, blockIdx;
void __syncthreads();
void check_access(const void* address, int bytes);

__attribute__((visibility("hidden"))) extern char __bss_start[], _end[];
__global__ char* shared_memory_bounds[] = {__bss_start, _end};
}

#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
