// The one FFI handler for GPUs. It loads the binary that the call carries and launches its kernels
// as the call's plan says; jaxdnn/runtime/launcher.py writes that plan.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace jaxdnn {

xla::ffi::TypeId* gpu_state_id();
const xla::ffi::TypeInfo* gpu_state_info();

XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxdnn_gpu_instantiate);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxdnn_gpu_execute);

}  // namespace jaxdnn
