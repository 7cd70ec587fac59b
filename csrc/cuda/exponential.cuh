// e^x and its kin, as exact as data stored in T can show. The hardware's approximations are a few fp32 roundings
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
__device__ __forceinline__ float reciprocal_for(float x) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return 1.0f / x;
  } else {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
    return reciprocal;
  }
}

template <class T>
__device__ __forceinline__ float sigmoid_for(float x) {
  return reciprocal_for<T>(1.0f + exp_for<T>(-x));
}

// The hardware's own tanh is good to 11 bits only, which a soft cap would multiply.
template <class T>
__device__ __forceinline__ float tanh_for(float x) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return tanhf(x);
  } else {
    return fmaf(2.0f, sigmoid_for<T>(2.0f * x), -1.0f);
  }
}

}  // namespace apex::cuda
