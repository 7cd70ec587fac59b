// CUDA's error codes as a launcher's status.
#pragma once

#include <cuda_runtime.h>

#include "core/launch.h"

namespace apex::cuda {

inline Status status_of(cudaError_t error) { return {error == cudaSuccess ? nullptr : cudaGetErrorString(error)}; }

inline Status last_launch() { return status_of(cudaGetLastError()); }

}  // namespace apex::cuda
