// What launchers ask about the current device. A failure gives 0, and shows in the next `last_launch`.
#pragma once

#include <cuda_runtime.h>

namespace apex::cuda {

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// A tight launch bound, loosened by a block from Blackwell on, where the same code takes more registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
template <int kBlocks>
constexpr int kResidentBound = kBlocks > 2 ? kBlocks - 1 : kBlocks;
#else
template <int kBlocks>
constexpr int kResidentBound = kBlocks;
#endif

}  // namespace apex::cuda
