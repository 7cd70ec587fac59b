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

}  // namespace apex::cuda
