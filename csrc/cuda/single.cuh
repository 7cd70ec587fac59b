// One element behind Pack's interface, so that one kernel template also serves sizes and addresses that packs cannot.
#pragma once

#include "core/dtype.h"

namespace apex::cuda {

template <class T>
struct Single {
  static constexpr int kSize = 1;
  T value;

  static __device__ __forceinline__ Single load(const T* address) { return {*address}; }
  __device__ __forceinline__ void store(T* address) const { *address = value; }
  static __device__ __forceinline__ Single of(const float* values) { return {narrow<T>(values[0])}; }
  __device__ __forceinline__ void unpack(float* values) const { values[0] = widen(value); }
};

}  // namespace apex::cuda
