#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/reduce.cuh"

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

}  // namespace

void add_partials(Partials partials, AnyArray first, AnyArray second, Stream stream) {
  const dim3 grid(static_cast<unsigned>(ceil_div(partials.width, kWarpSize)), second.data ? 2 : 1);
  launch_chained(add_partials_kernel, grid, dim3(kWarpSize, kPartLanes), 0, stream, partials, first, second);
}

}  // namespace apex::cuda
