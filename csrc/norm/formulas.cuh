// Arithmetic that the norms' kernels share.
#pragma once

#include <float.h>

#include "cuda/vector.cuh"
#include "norm/norm.h"

namespace apex::norm {

// The hardware's estimate, refined by a Newton step unless it is 0 or infinite.
__device__ __forceinline__ float inverse_root(float value) {
  const float estimate = rsqrtf(value), miss = fmaf(-value * estimate, estimate, 1.0f);
  return fabsf(miss) < 1.0f ? fmaf(0.5f * estimate, miss, estimate) : estimate;
}

// unit = (x - pivot) * rstd + shift
struct Scaling {
  float rstd, shift;
};

// `moments` are the sums of x - pivot and of its square. The pivot is a first estimate of the mean, so nothing cancels
// where the mean dwarfs the spread. One thread of the row `writes` its statistics.
__device__ __forceinline__ Scaling scaling_of(const Forward& args, int64_t row, float pivot, float2 moments,
                                              float per_column, bool writes) {
  const float correction = moments.x * per_column;
  const float variance = fmaf(-correction, correction, moments.y * per_column);
  const float rstd = inverse_root((variance < 0.0f ? 0.0f : variance) + args.eps);
  if (writes) {
    if (args.mean) args.mean[row] = pivot + correction;
    args.rstd[row] = rstd;
  }
  return {rstd, args.mean ? -correction * rstd : 0.0f};
}

// The larger magnitude, or NaN if either is.
struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
    return larger;
#else
    return __int_as_float(max(__float_as_int(a) & INT32_MAX, __float_as_int(b) & INT32_MAX));
#endif
  }
};

// Rounding keeps order, so only the largest value need be rounded.
__device__ __forceinline__ void write_row_max(const Forward& args, int64_t row, float largest) {
  cuda::visit(args.y.dtype, [&](auto zero) { args.row_max[row] = widen(narrow<decltype(zero)>(largest)); });
}

// (y - bias) / weight, where the divisor keeps a magnitude of at least eps.
__device__ __forceinline__ float unit_of_output(float y, float weight, float bias, float eps) {
  const float least = fmaxf(eps, FLT_MIN);
  return __fdividef(y - bias, weight < 0.0f ? fminf(weight, -least) : fmaxf(weight, least));
}

}  // namespace apex::norm
