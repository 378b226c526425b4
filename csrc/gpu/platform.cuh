// Everything that differs between CUDA, HIP and a host compiler. Run-time compilers have no
// standard library, so nothing here or in any kernel includes one.
#pragma once

#define DEVICE __device__ __forceinline__

// To HIP a second argument would count waves on a SIMD, and not blocks on a core.
#if defined(__CUDA_ARCH__)
#define KERNEL_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#else
#define KERNEL_BOUNDS(threads, blocks) __launch_bounds__(threads)
#endif

// The host emulator defines this, to catch accesses that are misaligned or out of bounds.
#ifndef CHECK_ACCESS
#define CHECK_ACCESS(address, bytes)
#endif

namespace jaxdnn {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 to_bits(float value) { return __float_as_uint(value); }

#if defined(__CUDA_ARCH__)

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#else

DEVICE float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 to_float16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800

DEVICE u32 pack_bfloat16(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 pack_float16(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// Unlike fmaxf and fminf, and like XLA, these keep a NaN.
DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

#else

DEVICE u32 to_bfloat16(float value) {
  const u32 bits = to_bits(value);
  return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 pack_bfloat16(float low, float high) {
  return to_bfloat16(low) | to_bfloat16(high) << 16;
}

DEVICE u32 pack_float16(float low, float high) {
  return to_float16(low) | u32(to_float16(high)) << 16;
}

DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

#endif

// Starts to bring global memory into the L2 cache, at no cost in registers.
DEVICE void prefetch_to_l2(const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Hides how a pointer into shared memory was computed, so that a constant added to it stays in the
// instruction that reads.
DEVICE const u8* opaque_shared(const u8* pointer) {
#if defined(__CUDA_ARCH__)
  u32 address = __cvta_generic_to_shared(pointer);
  asm("" : "+r"(address));
  return static_cast<const u8*>(__cvta_shared_to_generic(address));
#else
  return pointer;
#endif
}

// The host emulator has its own of all that follows.
#if !defined(EMULATED)

// The launch's dynamic shared memory.
DEVICE u8* shared_memory() {
  extern __shared__ __attribute__((aligned(128))) u8 dynamic_shared[];
  return dynamic_shared;
}

// Among 32 neighbouring threads, all of which must call. `sync_lanes` orders their shared memory.
#if defined(__CUDA_ARCH__)
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE bool any_lane(bool holds) { return __any_sync(~0u, holds); }
DEVICE void sync_lanes() { __syncwarp(); }
DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#else
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor(value, mask); }
DEVICE bool any_lane(bool holds) { return u32(__ballot(holds) >> (__lane_id() & 32)) != 0; }
DEVICE void sync_lanes() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}
#endif

// Copies 4, 8 or 16 bytes from global to shared memory, or zeros without reading if not `inside`.
// `commit_copies` closes a thread's batch, and `await_copies` leaves only its last few pending.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800

template <int kBytes>
DEVICE void copy_async(void* to, const void* from, bool inside) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(inside ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(inside ? kBytes : 0), "n"(kBytes));
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending = 0>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else

template <int kBytes>
DEVICE void copy_async(void* to, const void* from, bool inside) {
  struct alignas(kBytes) Bytes {
    u32 at[kBytes / 4];
  };
  *static_cast<Bytes*>(to) = inside ? *static_cast<const Bytes*>(from) : Bytes{};
}

DEVICE void commit_copies() {}

template <int kPending = 0>
DEVICE void await_copies() {}

#endif
#endif

}  // namespace jaxdnn
