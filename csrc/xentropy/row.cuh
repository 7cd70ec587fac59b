// What the cross-entropy kernels share: how a row is walked, and the sums along it.
#pragma once

#include <float.h>

#include "cuda/exponential.cuh"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "xentropy/xentropy.h"

namespace apex::xentropy {

using cuda::exp_for;
using cuda::kPackBytes;
using cuda::Pack;

constexpr int kLineBytes = 128;

// A row as single elements up to the first cache line boundary, whole packs, and single elements again.
template <class T>
struct Peeled {
  int64_t head, packs, singles;

  __device__ Peeled(const T* row, int64_t classes) {
    const int64_t to_boundary = (0 - reinterpret_cast<uintptr_t>(row)) % kLineBytes / sizeof(T);
    head = min(to_boundary, classes);
    packs = (classes - head) / Pack<T>::kSize;
    singles = classes - packs * Pack<T>::kSize;
  }

  __device__ int64_t column_of_pack(int64_t pack) const { return head + pack * Pack<T>::kSize; }
  __device__ int64_t column_of_single(int64_t single) const {
    return single < head ? single : column_of_pack(packs) + single - head;
  }
};

// One thread's sums over the logits that it has seen, relative to their maximum.
template <class T>
struct Running {
  float maximum = -FLT_MAX;  // finite, so that a logit of -inf gives exp(-inf) and not NaN
  float exps = 0.0f, gaps = 0.0f, count = 0.0f;

  __device__ __forceinline__ void raise_to(float higher) {
    if (count > 0.0f) gaps += count * (higher - maximum);
    exps *= exp_for<T>(maximum - higher);
    maximum = higher;
  }

  template <int kCount>
  __device__ __forceinline__ void add(const float (&logits)[kCount]) {
    float higher = maximum;
    APEX_UNROLL
    for (int i = 0; i < kCount; ++i) higher = fmaxf(higher, logits[i]);
    raise_to(higher);
    float new_exps = 0.0f, new_gaps = 0.0f;
    APEX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float gap = maximum - logits[i];
      new_exps += exp_for<T>(-gap);
      new_gaps += gap;
    }
    exps += new_exps;
    gaps += new_gaps;
    count += kCount;
  }
};

__device__ __forceinline__ bool is_padding(const Problem& problem, int64_t label) {
  return problem.has_padding && label == problem.padding_label;
}

// From the maximum's lead over the target, and the sum of its leads over all classes.
__device__ __forceinline__ float loss_above_log_sum(const Problem& problem, float target_gap, float gaps) {
  const float loss = (1.0f - problem.smoothing) * target_gap;
  // The gaps are inf if any logit is -inf.
  return problem.smoothing == 0.0f ? loss : loss + problem.smoothing * (gaps / problem.classes);
}

inline int64_t packs_per_row(const Problem& problem) {
  return ceil_div(problem.classes * size_of(problem.dtype), kPackBytes);
}

// The least power of two that covers `wanted`, from 4 (whose packs fill two sectors) up to `most`.
inline int threads_for(int64_t wanted, int most) {
  int threads = 4;
  while (threads < wanted && threads < most) threads *= 2;
  return threads;
}

constexpr Status kTooManyRows = {"cross-entropy has too many rows for one launch; split the batch"};

}  // namespace apex::xentropy
