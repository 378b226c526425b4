#include "ffi/cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace jaxdnn {
namespace {

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) {
    throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name +
                             ": install one for CUDA 12 or later");
  }
}

CudaDriver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    throw std::runtime_error(std::string("cannot open the NVIDIA driver: ") + dlerror());
  CudaDriver driver;
  find(library, "cuGetErrorString", driver.get_error_string);
  find(library, "cuCtxGetDevice", driver.get_current_device);
  find(library, "cuLibraryLoadData", driver.load_library);
  find(library, "cuLibraryUnload", driver.unload_library);
  find(library, "cuLibraryGetKernel", driver.get_kernel);
  find(library, "cuKernelSetAttribute", driver.set_kernel_attribute);
  find(library, "cuLaunchKernel", driver.launch_kernel);
  find(library, "cuTensorMapEncodeTiled", driver.encode_tiled);
  find(library, "cuTensorMapEncodeIm2col", driver.encode_im2col);
  return driver;
}

}  // namespace

const CudaDriver& CudaDriver::get() {
  static const CudaDriver driver = open_driver();
  return driver;
}

void CudaDriver::check(int result, const char* action, const std::string& subject) const {
  if (result == 0) return;
  const char* text = nullptr;
  get_error_string(result, &text);
  throw std::runtime_error(std::string("cannot ") + action + " " + subject + ": " +
                           (text ? text : "unknown error") + " (CUDA error " +
                           std::to_string(result) + ")");
}

}  // namespace jaxdnn
