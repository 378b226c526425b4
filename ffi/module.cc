// Hands the FFI handlers to Python, which registers them with JAX.
#include <nanobind/nanobind.h>

#include "ffi/cpu_handler.h"
#include "ffi/gpu_handler.h"

namespace nb = nanobind;

namespace {

nb::capsule handler(XLA_FFI_Handler* function) {
  return nb::capsule(reinterpret_cast<void*>(function));
}

}  // namespace

NB_MODULE(_jaxdnn, module) {
  module.def("cpu_handler", [] { return handler(jaxdnn::jaxdnn_cpu_execute); });
  module.def("cpu_instruction_sets", [] {
    nb::list sets;
    for (const auto* each : jaxdnn::host_instruction_sets()) {
      sets.append(nb::make_tuple(each->name, each->lanes, each->registers));
    }
    return sets;
  });
  module.def("gpu_state_type", [] {
    nb::dict type;
    type["type_id"] = nb::capsule(jaxdnn::gpu_state_id());
    type["type_info"] = nb::capsule(jaxdnn::gpu_state_info());
    return type;
  });
  module.def("gpu_handlers", [] {
    nb::dict stages;
    stages["instantiate"] = handler(jaxdnn::jaxdnn_gpu_instantiate);
    stages["execute"] = handler(jaxdnn::jaxdnn_gpu_execute);
    return stages;
  });
}
