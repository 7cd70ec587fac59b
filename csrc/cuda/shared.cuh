// What kernels need to reach shared memory from PTX: their own block's or, from Hopper on, a cluster's.
#pragma once

#include <stdint.h>

// Code that uses clusters is left out for older cards, which never launch it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define APEX_HAS_CLUSTERS 1
#else
#define APEX_HAS_CLUSTERS 0
#endif

namespace apex::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace apex::cuda
