// Reductions over a warp or a block, in a fixed order, so that results repeat bit for bit. Every thread gets the
// result. A value is a float or any struct of 32-bit fields; `combine` must be commutative.
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "core/portability.h"

namespace apex::cuda {

constexpr int kWarpSize = 32;
constexpr int kMaxWarps = 32;  // in one block
constexpr unsigned kAllLanes = 0xffffffffu;

struct Sum {
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
  __device__ __forceinline__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

// Skips NaN, as fmaxf does.
struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int lane_mask) {
  static_assert(sizeof(Value) % sizeof(uint32_t) == 0);
  constexpr int kWords = sizeof(Value) / sizeof(uint32_t);
  uint32_t words[kWords];
  memcpy(words, &value, sizeof value);
  APEX_UNROLL
  for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(kAllLanes, words[i], lane_mask);
  memcpy(&value, words, sizeof value);
  return value;
}

// Reduces each aligned group of `lanes` lanes, a power of two. The whole warp must call it.
template <class Value, class Combine>
__device__ __forceinline__ Value warp_reduce(Value value, Combine combine, int lanes = kWarpSize) {
  APEX_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

// Reduces a one-dimensional block of whole warps, all of which must call it. It may be called again at once.
template <class Value, class Combine>
__device__ __forceinline__ Value block_reduce(Value value, Combine combine, Value identity) {
  __shared__ Value of_warp[kMaxWarps];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_reduce(value, combine);
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarpSize ? of_warp[lane] : identity;
  __syncthreads();
  return warp_reduce(value, combine);
}

__device__ __forceinline__ float block_sum(float value) { return block_reduce(value, Sum{}, 0.0f); }
__device__ __forceinline__ float2 block_sum(float2 value) { return block_reduce(value, Sum{}, float2{0.0f, 0.0f}); }
__device__ __forceinline__ float block_max(float value) { return block_reduce(value, Max{}, -INFINITY); }

}  // namespace apex::cuda
