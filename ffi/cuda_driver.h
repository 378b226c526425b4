// The few CUDA driver calls that the launcher makes, found with dlopen so that building needs no
// CUDA toolkit. Every call returns a CUresult, where 0 is success.
#pragma once

#include <cstdint>
#include <string>

namespace jaxdnn {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct CudaDriver {
  static constexpr int kMaxDynamicSharedBytes = 8;  // a CUfunction_attribute
  static constexpr int kNoInterleave = 0;
  static constexpr int kSwizzle128Bytes = 3;
  static constexpr int kPromoteTo128Bytes = 2;
  static constexpr int kFillWithZeros = 0;

  int (*get_error_string)(int result, const char** text);
  int (*get_current_device)(int* device);
  int (*load_library)(void** library, const void* binary, int*, void**, unsigned, int*, void**,
                      unsigned);
  int (*unload_library)(void* library);
  int (*get_kernel)(void** kernel, void* library, const char* name);
  int (*set_kernel_attribute)(int attribute, int value, void* kernel, int device);
  int (*launch_kernel)(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                       void* stream, void** parameters, void** extra);
  int (*encode_tiled)(TensorMap* map, int data_type, uint32_t rank, void* address,
                      const uint64_t* dims, const uint64_t* byte_strides, const uint32_t* box,
                      const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
  int (*encode_im2col)(TensorMap* map, int data_type, uint32_t rank, void* address,
                       const uint64_t* dims, const uint64_t* byte_strides, const int* lower_corner,
                       const int* upper_corner, uint32_t channels, uint32_t pixels,
                       const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);

  // Throws std::runtime_error if there is no driver, or it is too old.
  static const CudaDriver& get();

  // Throws std::runtime_error, saying what failed and why, unless `result` is success.
  void check(int result, const char* action, const std::string& subject) const;
};

}  // namespace jaxdnn
