// Sums over rows without atomics: each block writes its share as a row of partial sums, and a small kernel adds those
// rows in a fixed order.
#pragma once

#include <cuda_runtime.h>

#include "core/any_array.h"
#include "core/launch.h"

namespace apex::cuda {

constexpr int kColumnSumThreads = 256;

// In a block of kColumnSumThreads, thread (x, y) has sums of the columns from x·kSize on. This adds them up over y, and
// writes the first `columns`. There must be no more columns than threads. A second call needs a barrier before it.
template <int kSize>
__device__ __forceinline__ void write_column_sums(const float (&sums)[kSize], int64_t columns, float* partials) {
  __shared__ float of_thread[kColumnSumThreads * kSize];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, width = blockDim.x * kSize;
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) of_thread[thread * kSize + i] = sums[i];
  __syncthreads();
  if (thread >= width || thread >= columns) return;
  float sum = 0.0f;
  for (unsigned y = 0; y < blockDim.y; ++y) sum += of_thread[y * width + thread];
  partials[thread] = sum;
}

struct Partials {
  const float* data;  // [parts, sets, width]
  int parts, sets;    // one set or two
  int64_t width;
};

// Launches the totals of each set whose target is present. A failure shows in the next `last_launch`.
void add_partials(Partials partials, AnyArray first, AnyArray second, Stream stream);

}  // namespace apex::cuda
