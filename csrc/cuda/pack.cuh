// Sixteen bytes of one element type: the widest access that a thread makes, and the densest way to hold a row in
// registers. 16-bit values convert two at a time, which halves the instructions that narrowing costs.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#include "core/dtype.h"

namespace apex::cuda {

constexpr int kPackBytes = 16;

APEX_HD bool is_pack_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % kPackBytes == 0; }

// Asks L2 for the 128 bytes around an address, without waiting.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The two 16-bit values of a word, the one at the lower address first.
template <class T>
__device__ __forceinline__ float2 widen_pair(uint32_t word) {
  return {widen(T{static_cast<uint16_t>(word)}), widen(T{static_cast<uint16_t>(word >> 16)})};
}

template <>
__device__ __forceinline__ float2 widen_pair<BFloat16>(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float first, float second) {
  return narrow<T>(first).bits | uint32_t{narrow<T>(second).bits} << 16;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
template <>
__device__ __forceinline__ uint32_t narrow_pair<Float16>(float first, float second) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

template <>
__device__ __forceinline__ uint32_t narrow_pair<BFloat16>(float first, float second) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}
#endif

// `Pack<T>{}` holds zeros. Addresses given to `load` and `store` must be pack-aligned.
template <class T>
struct alignas(kPackBytes) Pack {
  static constexpr int kSize = kPackBytes / sizeof(T);
  uint32_t words[4];

  static __device__ __forceinline__ Pack load(const T* address) {
    const uint4 bits = *reinterpret_cast<const uint4*>(address);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  __device__ __forceinline__ void store(T* address) const {
    *reinterpret_cast<uint4*>(address) = make_uint4(words[0], words[1], words[2], words[3]);
  }

  // Rounds `values[0 .. kSize)`.
  static __device__ __forceinline__ Pack of(const float* values) {
    Pack pack;
    APEX_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSize == 4) {
        pack.words[i] = __float_as_uint(values[i]);
      } else {
        pack.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return pack;
  }

  // Fills `values[0 .. kSize)`.
  __device__ __forceinline__ void unpack(float* values) const {
    APEX_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSize == 4) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = widen_pair<T>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }
};

}  // namespace apex::cuda
