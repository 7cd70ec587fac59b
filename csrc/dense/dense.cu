#include <algorithm>

#include "cuda/activation.cuh"
#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/status.cuh"
#include "cuda/vector.cuh"
#include "dense/dense.h"

namespace apex::dense {
namespace {

using namespace cuda;

constexpr int kThreads = kColumnSumThreads;
constexpr int kMaxLanes = 32;  // of a block, side by side in a row
constexpr int kRowsInFlight = 4;
constexpr int64_t kMaxSlabs = 65535;  // the most that a grid has along y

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
    with_activation<T>(activation, [&](auto curve) {
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) grads[i] *= curve(saved[i] + bias[i]).slope;
    });
  }
}

// A thread keeps to one access's worth of columns. The slabs, along the grid's y, take turns at tiles of rows.
template <class Access>
struct Strip {
  int64_t column, first_row, tile_step;
  bool exists;
  float bias[Access::kSize] = {};

  __device__ explicit Strip(const Problem& problem) {
    column = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * Access::kSize;
    first_row = int64_t{blockIdx.y} * kRowsInFlight * blockDim.y + threadIdx.y;
    tile_step = int64_t{gridDim.y} * kRowsInFlight * blockDim.y;
    exists = column < problem.columns;
    if (!exists || !problem.bias.data) return;
    visit(problem.bias.dtype, [&](auto zero) {
      const auto* source = static_cast<const decltype(zero)*>(problem.bias.data) + column;
      APEX_UNROLL
      for (int i = 0; i < Access::kSize; ++i) bias[i] = widen(source[i]);
    });
  }
};

template <class T, class Access>
__global__ void __launch_bounds__(kThreads, 1) forward_kernel(const Problem problem, const T* product, T* output) {
  const Strip<Access> strip(problem);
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
      with_activation<T>(problem.activation, [&](auto curve) {
        APEX_UNROLL
        for (int i = 0; i < Access::kSize; ++i) values[i] = curve(values[i] + strip.bias[i]).value;
      });
      Access::of(values).store(output + row * problem.columns + strip.column);
    }
  }
}

// What backward does besides its sums. The less it does, the more blocks keep loads in flight.
enum class Work { kActivation, kConversion, kNothing };

template <class T, class Access, Work kWork>
__global__ void __launch_bounds__(kThreads, kWork == Work::kActivation   ? 2
                                            : kWork == Work::kConversion ? 3
                                                                         : 4)
    backward_kernel(const Problem problem, const Gradients gradients) {
  constexpr int kSize = Access::kSize;
  static_assert(kMaxLanes * kSize <= kThreads, "write_column_sums gives each column a thread");
  constexpr bool kActivated = kWork == Work::kActivation;
  using Mask = Vector<uint8_t, kSize>;
  const Strip<Access> strip(problem);
  const bool is_masked = kWork == Work::kConversion && gradients.mask;
  if (gradients.of_bias.data) admit_next_kernel();
  float sums[kSize] = {};
  for (int64_t first = strip.first_row; strip.exists && first < problem.rows; first += strip.tile_step) {
    Access loaded_grads[kRowsInFlight] = {}, loaded_saved[kRowsInFlight] = {};
    Mask masks[kRowsInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kRowsInFlight; ++k) {
      const int64_t row = first + k * blockDim.y, offset = row * problem.columns + strip.column;
      const bool exists = row < problem.rows;
      if (exists) loaded_grads[k] = Access::load(static_cast<const T*>(gradients.of_output) + offset);
      if (exists && kActivated) loaded_saved[k] = Access::load(static_cast<const T*>(gradients.saved) + offset);
      if (exists && is_masked) masks[k] = Mask::load(gradients.mask + offset);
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
        Access::of(grads).store(static_cast<T*>(gradients.of_product.data) + offset);
      } else if (kWork == Work::kConversion) {
        // A product, as in torch, so that a dropped infinity still shows as NaN.
        APEX_UNROLL
        for (int i = 0; i < kSize; ++i) grads[i] *= !is_masked ? 1.0f : masks[k].is_set(i) ? gradients.scale : 0.0f;
        AnyVector<kSize>::store(gradients.of_product, offset, grads);
      }
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) sums[i] += grads[i];
    }
  }
  if (!gradients.of_bias.data) return;
  const int64_t start = int64_t{blockIdx.x} * blockDim.x * kSize;
  write_column_sums(sums, problem.columns - start, gradients.partials + blockIdx.y * problem.columns + start);
}

template <class T, class Access>
auto backward_kernel_for(const Problem& problem, const Gradients& gradients) {
  if (problem.activation != Activation::kNone) return &backward_kernel<T, Access, Work::kActivation>;
  return gradients.of_product.data ? &backward_kernel<T, Access, Work::kConversion>
                                   : &backward_kernel<T, Access, Work::kNothing>;
}

template <class T>
using Packed = Vector<T, Pack<T>::kSize>;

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
    const auto kernel = plan.packed ? forward_kernel<T, Packed<T>> : forward_kernel<T, Vector<T, 1>>;
    kernel<<<plan.blocks, plan.threads, 0, static_cast<cudaStream_t>(stream)>>>(problem, static_cast<const T*>(product),
                                                                                static_cast<T*>(output));
  });
  return last_launch();
}

Status backward(const Problem& problem, const Gradients& gradients, Stream stream) {
  if (problem.columns == 0) return {};
  Plan plan = plan_for(problem, is_pack_aligned(gradients.of_output) && is_pack_aligned(gradients.saved) &&
                                    is_pack_aligned(gradients.mask) && is_pack_aligned(gradients.of_product.data));
  if (gradients.of_bias.data) plan.blocks.y = static_cast<unsigned>(std::min<int64_t>(plan.blocks.y, gradients.slabs));
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.packed ? backward_kernel_for<T, Packed<T>>(problem, gradients)
                                    : backward_kernel_for<T, Vector<T, 1>>(problem, gradients);
    kernel<<<plan.blocks, plan.threads, 0, cuda_stream>>>(problem, gradients);
  });
  if (gradients.of_bias.data) {
    add_partials({gradients.partials, static_cast<int>(plan.blocks.y), 1, problem.columns}, gradients.of_bias, {},
                 stream);
  }
  return last_launch();
}

}  // namespace apex::dense
