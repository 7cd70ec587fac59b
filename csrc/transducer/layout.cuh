// From rows to cells and back, and the launch shape of the kernels that take a row at a time.
#pragma once

#include <cuda_runtime.h>

#include "cuda/pack.cuh"
#include "transducer/transducer.h"

namespace apex::transducer {

// Fails a device assert unless each length lies between `least_length` and its maximum, and the ends agree with the
// lengths. Every other kernel is launched after this one, and trusts the layout.
void check_layout(const Layout& layout, int least_length, cudaStream_t stream);

struct Cell {
  bool exists;
  int64_t sample, t, u;
};

// A sample's cell (t, u) is row start + t·stride + u.
struct SampleRows {
  int64_t start, stride;
};

__device__ __forceinline__ SampleRows rows_of(const Layout& layout, int64_t sample) {
  if (layout.ends) return {sample ? layout.ends[sample - 1] : 0, layout.positions[sample]};
  return {sample * layout.max_frames * layout.max_positions, layout.max_positions};
}

// `batch` for a spare row.
__device__ __forceinline__ int64_t sample_of(const Layout& layout, int64_t row) {
  if (!layout.ends) return row / (layout.max_frames * layout.max_positions);
  int64_t low = 0, high = layout.batch;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (layout.ends[middle] > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

__device__ __forceinline__ Cell cell_of(const Layout& layout, int64_t row) {
  const int64_t sample = sample_of(layout, row);
  if (sample >= layout.batch) return {};
  const SampleRows rows = rows_of(layout, sample);
  const int64_t t = (row - rows.start) / rows.stride, u = row - rows.start - t * rows.stride;
  return {t < layout.frames[sample] && u < layout.positions[sample], sample, t, u};
}

constexpr int kRowThreads = 128;
constexpr int kInFlight = 4;  // accesses of one thread

// A row belongs to the blockDim.x lanes that share a threadIdx.y: a power of two, within one warp.
__device__ __forceinline__ int64_t row_of_thread() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

struct RowPlan {
  bool packed;  // whether accesses are packs
  int64_t accesses_per_row;
  dim3 blocks, threads;

  RowPlan(int64_t rows, int64_t width, DType dtype, bool aligned) {
    const int pack_size = cuda::kPackBytes / size_of(dtype);
    packed = aligned && width % pack_size == 0;
    accesses_per_row = packed ? width / pack_size : width;
    int lanes = 1;
    while (lanes * kInFlight < accesses_per_row && lanes < 32) lanes *= 2;
    threads = dim3(lanes, kRowThreads / lanes);
    blocks = dim3(static_cast<unsigned>(ceil_div(rows, threads.y)));
  }
};

}  // namespace apex::transducer
