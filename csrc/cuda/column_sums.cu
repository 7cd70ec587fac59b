#include <algorithm>

#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/reduce.cuh"
#include "cuda/rows.cuh"

namespace apex::cuda {
namespace {

constexpr int kPartLanes = 16;
constexpr int kInFlight = 9;

// Blocks are (32 columns, kPartLanes); blockIdx.y is the set.
__global__ void __launch_bounds__(kWarpSize* kPartLanes)
    add_partials_kernel(const Partials partials, const AnyArray first_totals, const AnyArray second_totals) {
  __shared__ float of_lane[kPartLanes][kWarpSize];
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const AnyArray totals = blockIdx.y == 0 ? first_totals : second_totals;
  await_previous_kernel();
  float total = 0.0f;
  if (column < partials.width && totals.data) {
    for (int first = threadIdx.y; first < partials.parts; first += kInFlight * kPartLanes) {
      float values[kInFlight];
      APEX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first + i * kPartLanes;
        const int64_t index = (partials.sets * part + blockIdx.y) * partials.width + column;
        values[i] = part < partials.parts ? partials.data[index] : 0.0f;
      }
      APEX_UNROLL
      for (float value : values) total += value;
    }
  }
  of_lane[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= partials.width) return;
  double sum = 0.0;
  APEX_UNROLL
  for (int lane = 0; lane < kPartLanes; ++lane) sum += of_lane[lane][threadIdx.x];
  totals.set(column, static_cast<float>(sum));
}

constexpr int kSumsOfThread = 4, kSumsOfBlock = kSumsOfThread * kWarpSize;

// Does the same in fewer blocks. They are (32, lanes of parts), and blockIdx.y is the set.
__global__ void __launch_bounds__(kWarpSize* kPartLanes, 1)
    add_wide_partials_kernel(const Partials partials, const AnyArray first_totals, const AnyArray second_totals) {
  __shared__ float of_lane[kPartLanes][kSumsOfBlock];
  const int64_t start = int64_t{blockIdx.x} * kSumsOfBlock;
  const int end = columns_in_tile(partials.width, start, kSumsOfBlock);
  await_previous_kernel();
  float sums[kSumsOfThread] = {};
#pragma unroll 1
  for (int first = threadIdx.y * kInFlight; first < partials.parts; first += blockDim.y * kInFlight) {
    float values[kInFlight][kSumsOfThread];
    APEX_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float* mine =
          partials.data + (partials.sets * (first + i) + blockIdx.y) * partials.width + start + threadIdx.x;
      APEX_UNROLL
      for (int j = 0; j < kSumsOfThread; ++j) {
        const bool exists = first + i < partials.parts && j * kWarpSize + static_cast<int>(threadIdx.x) < end;
        values[i][j] = exists ? mine[j * kWarpSize] : 0.0f;
      }
    }
    APEX_UNROLL
    for (int i = 0; i < kInFlight * kSumsOfThread; ++i)
      sums[i % kSumsOfThread] += values[i / kSumsOfThread][i % kSumsOfThread];
  }
  APEX_UNROLL
  for (int j = 0; j < kSumsOfThread; ++j) of_lane[threadIdx.y][j * kWarpSize + threadIdx.x] = sums[j];
  __syncthreads();
  const AnyArray totals = blockIdx.y == 0 ? first_totals : second_totals;
#pragma unroll 1
  for (int column = threadIdx.y * kWarpSize + threadIdx.x; column < end; column += blockDim.x * blockDim.y) {
    double total = 0.0;
#pragma unroll 4
    for (unsigned lane = 0; lane < blockDim.y; ++lane) total += of_lane[lane][column];
    totals.set(start + column, static_cast<float>(total));
  }
}

}  // namespace

void add_partials(Partials partials, AnyArray first, AnyArray second, Stream stream) {
  const unsigned sets = second.data ? 2 : 1;
  // With a wide block for each multiprocessor, the narrow ones would need several waves.
  const int64_t wide_blocks = ceil_div(partials.width, kSumsOfBlock);
  if (wide_blocks * sets >= device_attribute(cudaDevAttrMultiProcessorCount)) {
    const int lanes = std::clamp(static_cast<int>(ceil_div(partials.parts, kInFlight)), 1, kPartLanes);
    return launch_chained(add_wide_partials_kernel, dim3(static_cast<unsigned>(wide_blocks), sets),
                          dim3(kWarpSize, lanes), 0, stream, partials, first, second);
  }
  const dim3 grid(static_cast<unsigned>(ceil_div(partials.width, kWarpSize)), sets);
  launch_chained(add_partials_kernel, grid, dim3(kWarpSize, kPartLanes), 0, stream, partials, first, second);
}

}  // namespace apex::cuda
