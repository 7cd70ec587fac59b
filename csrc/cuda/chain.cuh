// Launches that overlap the end of the kernel before them, from Hopper on, which saves a microsecond or two each.
// On older cards they are ordinary launches, and the device functions do nothing.
#pragma once

#include "core/launch.h"
#include "cuda/device.cuh"

namespace apex::cuda {

// Lets the stream's next kernel, if it is chained, start as this one's blocks leave. An op's last kernel does not call
// it, so other libraries' kernels meet the usual order.
__device__ __forceinline__ void admit_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A chained kernel must call this in every thread before it reads or writes global memory. It may prefetch first.
__device__ __forceinline__ void await_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline bool can_chain() {
  static const bool graphs_can_hold_it = [] {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return driver >= 12030;
  }();
  return graphs_can_hold_it && device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
}

// A failure shows in the next `last_launch`.
template <class... Parameters, class... Arguments>
void launch_chained(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, Stream stream,
                    const Arguments&... arguments) {
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      grid, block, shared_bytes, static_cast<cudaStream_t>(stream), &overlap, can_chain() ? 1u : 0u};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace apex::cuda
