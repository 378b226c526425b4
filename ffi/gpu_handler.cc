#include "ffi/gpu_handler.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "ffi/cuda_driver.h"

namespace jaxdnn {
namespace {

namespace ffi = xla::ffi;

// A plan is a flat array of integers in which each list is preceded by its length.
class PlanReader {
 public:
  explicit PlanReader(ffi::Span<const int64_t> words) : words_(words) {}

  int64_t next() {
    if (position_ == words_.size()) throw std::runtime_error("the call's plan is cut short");
    return words_[position_++];
  }

  template <class T>
  std::vector<T> list() {
    std::vector<T> values;
    for (int64_t left = next(); left > 0; --left) values.push_back(static_cast<T>(next()));
    return values;
  }

 private:
  ffi::Span<const int64_t> words_;
  size_t position_ = 0;
};

struct BufferPlan {
  bool is_operand;
  size_t bytes;
};

struct TensorMapPlan {
  size_t buffer;
  int data_type;
  std::vector<uint64_t> dims, byte_strides;
  std::vector<uint32_t> box, steps;
  std::vector<int> lower_corner, upper_corner;
};

struct LaunchPlan {
  std::string name;
  unsigned blocks, threads, shared_bytes;
  void* kernel = nullptr;
};

class GpuCall {
 public:
  static ffi::TypeId id;

  GpuCall(std::string_view binary, std::string_view kernels, PlanReader plan) : binary_(binary) {
    for (int64_t left = plan.next(); left > 0; --left) {
      buffers_.push_back({plan.next() != 0, static_cast<size_t>(plan.next())});
    }
    for (int64_t left = plan.next(); left > 0; --left) {
      tensor_maps_.push_back({static_cast<size_t>(plan.next()), static_cast<int>(plan.next()),
                              plan.list<uint64_t>(), plan.list<uint64_t>(), plan.list<uint32_t>(),
                              plan.list<uint32_t>(), plan.list<int>(), plan.list<int>()});
    }
    std::istringstream names{std::string(kernels)};
    for (std::string name; names >> name;) {
      launches_.push_back({name, static_cast<unsigned>(plan.next()),
                           static_cast<unsigned>(plan.next()), static_cast<unsigned>(plan.next())});
    }
    if (launches_.empty()) throw std::runtime_error("the call names no kernel");
  }

  ~GpuCall() {
    if (library_) CudaDriver::get().unload_library(library_);
  }

  void load() {
    const CudaDriver& driver = CudaDriver::get();
    driver.check(
        driver.load_library(&library_, binary_.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load", name());
    for (LaunchPlan& launch : launches_) {
      driver.check(driver.get_kernel(&launch.kernel, library_, launch.name.c_str()), "find",
                   launch.name);
    }
  }

  void run(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    const CudaDriver& driver = CudaDriver::get();
    prepare_device(driver);
    std::vector<void*> addresses = checked_addresses(operands, results);
    std::vector<TensorMap> maps;
    for (const TensorMapPlan& plan : tensor_maps_) {
      maps.push_back(encode(driver, plan, addresses.at(plan.buffer)));
    }
    void* parameters[] = {addresses.data(), maps.data()};
    for (const LaunchPlan& launch : launches_) {
      driver.check(driver.launch_kernel(launch.kernel, launch.blocks, 1, 1, launch.threads, 1, 1,
                                        launch.shared_bytes, stream, parameters, nullptr),
                   "launch", launch.name);
    }
  }

 private:
  const std::string& name() const { return launches_.front().name; }

  // One executable may run on several devices, and each keeps its own limit on shared memory.
  void prepare_device(const CudaDriver& driver) {
    int device;
    driver.check(driver.get_current_device(&device), "find the device of", name());
    const std::lock_guard lock(mutex_);
    if (std::count(prepared_devices_.begin(), prepared_devices_.end(), device)) return;
    for (const LaunchPlan& launch : launches_) {
      if (launch.shared_bytes == 0) continue;
      driver.check(driver.set_kernel_attribute(CudaDriver::kMaxDynamicSharedBytes,
                                               launch.shared_bytes, launch.kernel, device),
                   "reserve shared memory for", launch.name);
    }
    prepared_devices_.push_back(device);
  }

  std::vector<void*> checked_addresses(ffi::RemainingArgs operands,
                                       ffi::RemainingRets results) const {
    std::vector<void*> addresses;
    size_t operand = 0, result = 0;
    for (const BufferPlan& plan : buffers_) {
      if (plan.is_operand ? operand == operands.size() : result == results.size()) {
        throw std::runtime_error(name() + " was given too few buffers");
      }
      const ffi::AnyBuffer buffer = plan.is_operand
                                        ? operands.get<ffi::AnyBuffer>(operand++).value()
                                        : *results.get<ffi::AnyBuffer>(result++).value();
      if (buffer.size_bytes() != plan.bytes) {
        throw std::runtime_error(name() + " was planned for " + std::to_string(plan.bytes) +
                                 " bytes in buffer " + std::to_string(addresses.size()) +
                                 ", but was given " + std::to_string(buffer.size_bytes()));
      }
      addresses.push_back(buffer.untyped_data());
    }
    return addresses;
  }

  TensorMap encode(const CudaDriver& driver, const TensorMapPlan& plan, void* address) const {
    TensorMap map;
    const uint32_t rank = plan.dims.size();
    const int result =
        plan.lower_corner.empty()
            ? driver.encode_tiled(&map, plan.data_type, rank, address, plan.dims.data(),
                                  plan.byte_strides.data(), plan.box.data(), plan.steps.data(),
                                  CudaDriver::kNoInterleave, CudaDriver::kSwizzle128Bytes,
                                  CudaDriver::kPromoteTo128Bytes, CudaDriver::kFillWithZeros)
            : driver.encode_im2col(&map, plan.data_type, rank, address, plan.dims.data(),
                                   plan.byte_strides.data(), plan.lower_corner.data(),
                                   plan.upper_corner.data(), plan.box.at(0), plan.box.at(1),
                                   plan.steps.data(), CudaDriver::kNoInterleave,
                                   CudaDriver::kSwizzle128Bytes, CudaDriver::kPromoteTo128Bytes,
                                   CudaDriver::kFillWithZeros);
    driver.check(result, "describe a tensor for", name());
    return map;
  }

  const std::string binary_;  // the driver may read it lazily
  std::vector<BufferPlan> buffers_;
  std::vector<TensorMapPlan> tensor_maps_;
  std::vector<LaunchPlan> launches_;
  void* library_ = nullptr;
  std::mutex mutex_;
  std::vector<int> prepared_devices_;
};

ffi::TypeId GpuCall::id = {};

ffi::Error internal_error(const std::exception& error) {
  return ffi::Error::Internal(std::string("jaxdnn: ") + error.what());
}

ffi::ErrorOr<std::unique_ptr<GpuCall>> instantiate(std::string_view binary,
                                                   std::string_view kernels,
                                                   ffi::Span<const int64_t> plan) try {
  auto call = std::make_unique<GpuCall>(binary, kernels, PlanReader(plan));
  call->load();
  return call;
} catch (const std::exception& error) {
  return ffi::Unexpected(internal_error(error));
}

ffi::Error execute(void* stream, GpuCall* call, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Dictionary) try {
  call->run(stream, operands, results);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return internal_error(error);
}

}  // namespace

ffi::TypeId* gpu_state_id() { return &GpuCall::id; }

const ffi::TypeInfo* gpu_state_info() {
  static constexpr ffi::TypeInfo kInfo = ffi::MakeTypeInfo<GpuCall>();
  return &kInfo;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdnn_gpu_instantiate, instantiate,
                              ffi::Ffi::BindInstantiate()
                                  .Attr<std::string_view>("binary")
                                  .Attr<std::string_view>("kernels")
                                  .Attr<ffi::Span<const int64_t>>("plan"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdnn_gpu_execute, execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::State<GpuCall>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jaxdnn
