// e^x and the sigmoid, as exact as data stored in T can show. The hardware's approximations are a few fp32 roundings
// off, far below a 16-bit one; fp32 data moves twice the bytes, which pays for the exact forms.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

namespace apex::cuda {

template <class T>
__device__ __forceinline__ float exp_for(float x) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return expf(x);
  } else {
    float power;  // __expf would spend three more instructions on results below 2^-126
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.4426950408889634f));
    return power;
  }
}

template <class T>
__device__ __forceinline__ float sigmoid_for(float x) {
  const float denominator = 1.0f + exp_for<T>(-x);
  if constexpr (sizeof(T) == sizeof(float)) {
    return 1.0f / denominator;
  } else {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(denominator));
    return reciprocal;
  }
}

}  // namespace apex::cuda
