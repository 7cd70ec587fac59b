// What every binding needs from torch's stable ABI.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdio>
#include <exception>
#include <optional>

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline DType dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "apex: kernels take float32, float16 or bfloat16, not ",
                  torch::headeronly::toString(type));
  return DType::kFloat32;
}

inline void check(Status status) { STD_TORCH_CHECK(!status.error, "apex: a kernel failed to launch: ", status.error); }

#if defined(USE_CUDA)
// Runs `launcher(stream)` with `device` current, on torch's current stream there.
template <class Launcher>
void launch_on(int32_t device, Launcher&& launcher) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  Stream stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  check(launcher(stream));
}
#endif

// The library carries its own C++ runtime, so torch must do the throwing: built by MSVC, it would not catch an
// exception of mingw's, and the process would hang.
template <auto* kOp>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t outputs) {
  char message[1024];  // nothing is left to destroy when torch's exception passes through
  try {
    return TORCH_BOX(kOp)(stack, arguments, outputs);
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
  }
  aoti_torch_check(false, __func__, __FILE__, __LINE__, message);
}

}  // namespace apex::bindings

// Redefined, so that no op can be registered without that.
#undef TORCH_BOX
#define TORCH_BOX(op) ::apex::bindings::boxed<op>
