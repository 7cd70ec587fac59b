#include <algorithm>

#include "cuda/exponential.cuh"
#include "cuda/pack.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "dense/dense.h"

namespace apex::dense {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kMaxLanes = 32;  // of a block, side by side in a row
constexpr int kRowsInFlight = 4;
constexpr int64_t kMaxSlabs = 65535;                // the most that a grid has along y
constexpr int kTotalColumns = 8, kTotalLanes = 64;  // the block that adds up the slabs

// ½(1 + tanh z) = σ(2z), so GELU is x·σ(x(a + bx²)).
constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = kGeluLinear * 0.044715f;

template <class T>
__device__ __forceinline__ float gelu_gate(float x) {
  return sigmoid_for<T>(x * (kGeluLinear + kGeluCubic * (x * x)));
}

template <class T, int kSize>
__device__ __forceinline__ void activate(Activation activation, float (&values)[kSize]) {
  if (activation == Activation::kRelu) {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = values[i] < 0.0f ? 0.0f : values[i];
  } else if (activation == Activation::kSigmoid) {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = sigmoid_for<T>(values[i]);
  } else if (activation == Activation::kGelu) {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] *= gelu_gate<T>(values[i]);
  }
}

template <class T, int kSize>
__device__ __forceinline__ void apply_slope(Activation activation, const float (&saved)[kSize],
                                            const float (&bias)[kSize], float (&grads)[kSize]) {
  if (activation == Activation::kRelu) {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) grads[i] = saved[i] <= 0.0f ? 0.0f : grads[i];
  } else if (activation == Activation::kSigmoid) {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) grads[i] *= saved[i] * (1.0f - saved[i]);
  } else {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const float x = saved[i] + bias[i], gate = gelu_gate<T>(x);
      grads[i] *= gate + x * gate * (1.0f - gate) * (kGeluLinear + 3.0f * kGeluCubic * (x * x));
    }
  }
}

// A thread keeps to one access's worth of columns. The slabs, along the grid's y, take turns at tiles of rows.
template <class T, class Access>
struct Strip {
  int64_t column, first_row, tile_step;
  bool exists;
  float bias[Access::kSize];

  __device__ explicit Strip(const Problem& problem) {
    column = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * Access::kSize;
    first_row = int64_t{blockIdx.y} * kRowsInFlight * blockDim.y + threadIdx.y;
    tile_step = int64_t{gridDim.y} * kRowsInFlight * blockDim.y;
    exists = column < problem.columns;
    APEX_UNROLL
    for (int i = 0; i < Access::kSize; ++i) {
      bias[i] = exists && problem.bias ? widen(static_cast<const T*>(problem.bias)[column + i]) : 0.0f;
    }
  }
};

template <class T, class Access>
__global__ void __launch_bounds__(kThreads, 1) forward_kernel(const Problem problem, const T* product, T* output) {
  const Strip<T, Access> strip(problem);
  for (int64_t first = strip.first_row; strip.exists && first < problem.rows; first += strip.tile_step) {
    Access loaded[kRowsInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = first + k * blockDim.y;
      if (row < problem.rows) loaded[k] = Access::load(product + row * problem.columns + strip.column);
    }
    APEX_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = first + k * blockDim.y;
      if (row >= problem.rows) break;
      float values[Access::kSize];
      loaded[k].unpack(values);
      APEX_UNROLL
      for (int i = 0; i < Access::kSize; ++i) values[i] += strip.bias[i];
      activate<T>(problem.activation, values);
      Access::of(values).store(output + row * problem.columns + strip.column);
    }
  }
}

// Adds up the sums of the block's threads that share columns, and writes them to its slab's row.
template <int kSize>
__device__ __forceinline__ void write_partials(const float (&sums)[kSize], int64_t columns, float* partials) {
  __shared__ float of_thread[kThreads * kSize];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, width = blockDim.x * kSize;
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) of_thread[thread * kSize + i] = sums[i];
  __syncthreads();
  const int64_t column = int64_t{blockIdx.x} * width + thread;
  if (thread >= width || column >= columns) return;
  float sum = 0.0f;
  for (unsigned y = 0; y < blockDim.y; ++y) sum += of_thread[y * width + thread];
  partials[blockIdx.y * columns + column] = sum;
}

// Without an activation it only sums, in so few registers that twice as many blocks keep loads in flight.
template <class T, class Access, bool kActivated>
__global__ void __launch_bounds__(kThreads, kActivated ? 2 : 4)
    backward_kernel(const Problem problem, const Gradients gradients) {
  constexpr int kSize = Access::kSize;
  static_assert(kMaxLanes * kSize <= kThreads, "write_partials gives each column a thread");
  const Strip<T, Access> strip(problem);
  float sums[kSize] = {};
  for (int64_t first = strip.first_row; strip.exists && first < problem.rows; first += strip.tile_step) {
    Access loaded_grads[kRowsInFlight] = {}, loaded_saved[kRowsInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = first + k * blockDim.y, offset = row * problem.columns + strip.column;
      const bool exists = row < problem.rows;
      if (exists) loaded_grads[k] = Access::load(static_cast<const T*>(gradients.of_output) + offset);
      if (exists && kActivated) loaded_saved[k] = Access::load(static_cast<const T*>(gradients.saved) + offset);
    }
    APEX_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = first + k * blockDim.y, offset = row * problem.columns + strip.column;
      if (row >= problem.rows) break;
      float grads[kSize], saved[kSize];
      loaded_grads[k].unpack(grads);
      if (kActivated) {
        loaded_saved[k].unpack(saved);
        apply_slope<T>(problem.activation, saved, strip.bias, grads);
        Access::of(grads).store(static_cast<T*>(gradients.of_product) + offset);
      }
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) sums[i] += grads[i];
    }
  }
  if (gradients.of_bias.data) write_partials(sums, problem.columns, gradients.partials);
}

__global__ void total_kernel(const float* partials, int64_t slabs, int64_t columns, AnyArray totals) {
  __shared__ float of_lane[kTotalLanes][kTotalColumns];
  const int64_t column = int64_t{blockIdx.x} * kTotalColumns + threadIdx.x;
  float sum = 0.0f;
  if (column < columns) {
    for (int64_t slab = threadIdx.y; slab < slabs; slab += kTotalLanes) sum += partials[slab * columns + column];
  }
  of_lane[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;
  for (int lane = 1; lane < kTotalLanes; ++lane) sum += of_lane[lane][threadIdx.x];
  totals.set(column, sum);
}

struct Plan {
  bool packed;
  dim3 blocks, threads;
};

// With as many slabs as there are tiles of rows.
Plan plan_for(const Problem& problem, bool aligned) {
  const int pack_size = kPackBytes / size_of(problem.dtype);
  const bool packed = aligned && problem.columns % pack_size == 0;
  const int64_t accesses = packed ? problem.columns / pack_size : problem.columns;
  int lanes = 1;
  while (lanes < accesses && lanes < kMaxLanes) lanes *= 2;
  const int64_t tiles = ceil_div(problem.rows, kRowsInFlight * (kThreads / lanes));
  const auto slabs = static_cast<unsigned>(std::clamp<int64_t>(tiles, 1, kMaxSlabs));
  return {packed, dim3(static_cast<unsigned>(ceil_div(accesses, lanes)), slabs), dim3(lanes, kThreads / lanes)};
}

}  // namespace

Status forward(const Problem& problem, const void* product, void* output, Stream stream) {
  if (problem.rows == 0 || problem.columns == 0) return {};
  const Plan plan = plan_for(problem, is_pack_aligned(product) && is_pack_aligned(output));
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? forward_kernel<T, Pack<T>> : forward_kernel<T, Single<T>>;
    kernel<<<plan.blocks, plan.threads, 0, static_cast<cudaStream_t>(stream)>>>(problem, static_cast<const T*>(product),
                                                                                static_cast<T*>(output));
  });
  return last_launch();
}

Status backward(const Problem& problem, const Gradients& gradients, Stream stream) {
  if (problem.columns == 0) return {};
  Plan plan = plan_for(problem, is_pack_aligned(gradients.of_output) && is_pack_aligned(gradients.saved) &&
                                    is_pack_aligned(gradients.of_product));
  if (gradients.of_bias.data) plan.blocks.y = static_cast<unsigned>(std::min<int64_t>(plan.blocks.y, gradients.slabs));
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    auto kernel = plan.packed ? backward_kernel<T, Pack<T>, true> : backward_kernel<T, Single<T>, true>;
    if (problem.activation == Activation::kNone) {
      kernel = plan.packed ? backward_kernel<T, Pack<T>, false> : backward_kernel<T, Single<T>, false>;
    }
    kernel<<<plan.blocks, plan.threads, 0, cuda_stream>>>(problem, gradients);
    if (!gradients.of_bias.data) return;
    const auto blocks = static_cast<unsigned>(ceil_div(problem.columns, kTotalColumns));
    total_kernel<<<blocks, dim3(kTotalColumns, kTotalLanes), 0, cuda_stream>>>(gradients.partials, plan.blocks.y,
                                                                               problem.columns, gradients.of_bias);
  });
  return last_launch();
}

}  // namespace apex::dense
