#include <initializer_list>

#include "cuda/activation.cuh"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "experts/experts.h"

namespace apex::experts {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kLoads = 4;            // of rows, that a thread has in flight while it sums them
constexpr int kClearingBlocks = 16;  // for each expert

__device__ __forceinline__ int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// In these two a thread has one access of one token.
template <class T, class Access>
__global__ void __launch_bounds__(kThreads) spread_kernel(const Routing routing, const Transfer transfer) {
  const int64_t element = thread_number() * Access::kSize;
  const int64_t token = element / transfer.width, column = element % transfer.width;
  if (token >= routing.tokens) return;
  const Access values = Access::load(static_cast<const T*>(transfer.of_tokens) + element);
  for (int64_t choice = 0; choice < routing.choices; ++choice) {
    const int64_t row = routing.rows[token * routing.choices + choice];
    if (routing.has(row)) values.store(static_cast<T*>(transfer.of_rows) + row * transfer.width + column);
  }
}

template <class T, class Access>
__global__ void __launch_bounds__(kThreads) collect_kernel(const Routing routing, const Transfer transfer) {
  constexpr int kSize = Access::kSize;
  const int64_t element = thread_number() * kSize;
  const int64_t token = element / transfer.width, column = element % transfer.width;
  if (token >= routing.tokens) return;
  float sums[kSize] = {};
  for (int64_t first = 0; first < routing.choices; first += kLoads) {
    Access loaded[kLoads] = {};
    APEX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int64_t row = first + i < routing.choices ? routing.rows[token * routing.choices + first + i] : kNoRow;
      if (routing.has(row)) {
        loaded[i] = Access::load(static_cast<const T*>(transfer.of_rows) + row * transfer.width + column);
      }
    }
    APEX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      float values[kSize];
      loaded[i].unpack(values);
      APEX_UNROLL
      for (int j = 0; j < kSize; ++j) sums[j] += values[j];
    }
  }
  Access::of(sums).store(static_cast<T*>(transfer.of_tokens) + element);
}

// In these two a warp has one pair.
template <class T, class Access>
__global__ void __launch_bounds__(kThreads) gate_forward_kernel(const Routing routing, const Gate problem) {
  constexpr int kSize = Access::kSize;
  const int64_t pair = thread_number() / kWarpSize, width = problem.width;
  if (pair >= routing.pairs()) return;
  const int64_t row = routing.rows[pair];
  const float weight = problem.weights.get(pair);
  if (!routing.has(row)) return;
  const T* projected = static_cast<const T*>(problem.projected) + row * 2 * width;
  T* product = static_cast<T*>(problem.product) + row * width;
  for (int64_t column = threadIdx.x % kWarpSize * kSize; column < width; column += kWarpSize * kSize) {
    float gate[kSize], up[kSize];
    Access::load(projected + column).unpack(gate);
    Access::load(projected + width + column).unpack(up);
    with_activation<T>(problem.activation, [&](auto curve) {
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) up[i] = weight * (curve(gate[i]).value * up[i]);
    });
    Access::of(up).store(product + column);
  }
}

template <class T, class Access>
__global__ void __launch_bounds__(kThreads)
    gate_backward_kernel(const Routing routing, const Gate problem, T* grad_projected, const AnyArray grad_weights) {
  constexpr int kSize = Access::kSize;
  const int64_t pair = thread_number() / kWarpSize, width = problem.width;
  if (pair >= routing.pairs()) return;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t row = routing.rows[pair];
  const float weight = problem.weights.get(pair);
  float of_weight = 0.0f;
  if (routing.has(row)) {
    const T* projected = static_cast<const T*>(problem.projected) + row * 2 * width;
    T* product = static_cast<T*>(problem.product) + row * width;
    grad_projected += row * 2 * width;
    for (int64_t column = lane * kSize; column < width; column += kWarpSize * kSize) {
      float gate[kSize], up[kSize], grad[kSize], of_gate[kSize], of_up[kSize];
      Access::load(projected + column).unpack(gate);
      Access::load(projected + width + column).unpack(up);
      Access::load(product + column).unpack(grad);
      with_activation<T>(problem.activation, [&](auto curve) {
        APEX_UNROLL
        for (int i = 0; i < kSize; ++i) {
          const Activated activated = curve(gate[i]);
          const float unweighted = activated.value * up[i], weighted_grad = weight * grad[i];
          of_weight += grad[i] * unweighted;
          of_gate[i] = weighted_grad * up[i] * activated.slope;
          of_up[i] = weighted_grad * activated.value;
          up[i] = weight * unweighted;
        }
      });
      Access::of(of_gate).store(grad_projected + column);
      Access::of(of_up).store(grad_projected + width + column);
      Access::of(up).store(product + column);
    }
  }
  of_weight = warp_reduce(of_weight, Sum{});
  if (lane == 0) grad_weights.set(pair, of_weight);
}

template <class T, class Access>
__global__ void __launch_bounds__(kThreads) clear_idle_kernel(const int32_t* ends, int64_t count, T* grad) {
  constexpr int64_t kStep = int64_t{kClearingBlocks} * kThreads * Access::kSize;
  const int64_t expert = blockIdx.x / kClearingBlocks;
  if (ends[expert] != (expert > 0 ? ends[expert - 1] : 0)) return;
  for (int64_t element = thread_number() * Access::kSize % kStep; element < count; element += kStep) {
    Access{}.store(grad + expert * count + element);
  }
}

// Calls `launcher(T{}, Access{})`, with packs if rows of this width divide into aligned ones at each address.
template <class Launcher>
Status with_access(DType dtype, int64_t width, std::initializer_list<const void*> addresses, Launcher launcher) {
  bool packed = width % (kPackBytes / size_of(dtype)) == 0;
  for (const void* address : addresses) packed = packed && is_pack_aligned(address);
  return dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    return packed ? launcher(zero, Pack<T>{}) : launcher(zero, Single<T>{});
  });
}

template <class... Parameters, class... Arguments>
Status launch(void (*kernel)(Parameters...), int64_t threads, Stream stream, const Arguments&... arguments) {
  const int64_t blocks = ceil_div(threads, kThreads);
  if (blocks == 0) return {};
  if (blocks > INT32_MAX) return {"the experts have too many elements for one launch; split the batch"};
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  return last_launch();
}

}  // namespace

Status spread(const Routing& routing, const Transfer& transfer, Stream stream) {
  const int64_t elements = routing.tokens * transfer.width;
  return with_access(transfer.dtype, transfer.width, {transfer.of_tokens, transfer.of_rows}, [&](auto zero, auto any) {
    using Access = decltype(any);
    return launch(spread_kernel<decltype(zero), Access>, elements / Access::kSize, stream, routing, transfer);
  });
}

Status collect(const Routing& routing, const Transfer& transfer, Stream stream) {
  const int64_t elements = routing.tokens * transfer.width;
  return with_access(transfer.dtype, transfer.width, {transfer.of_tokens, transfer.of_rows}, [&](auto zero, auto any) {
    using Access = decltype(any);
    return launch(collect_kernel<decltype(zero), Access>, elements / Access::kSize, stream, routing, transfer);
  });
}

Status gate_forward(const Routing& routing, const Gate& gate, Stream stream) {
  const int64_t threads = routing.pairs() * kWarpSize;
  return with_access(gate.dtype, gate.width, {gate.projected, gate.product}, [&](auto zero, auto any) {
    return launch(gate_forward_kernel<decltype(zero), decltype(any)>, threads, stream, routing, gate);
  });
}

Status gate_backward(const Routing& routing, const Gate& gate, void* grad_projected, AnyArray grad_weights,
                     Stream stream) {
  const int64_t threads = routing.pairs() * kWarpSize;
  return with_access(gate.dtype, gate.width, {gate.projected, gate.product, grad_projected}, [&](auto zero, auto any) {
    using T = decltype(zero);
    return launch(gate_backward_kernel<T, decltype(any)>, threads, stream, routing, gate,
                  static_cast<T*>(grad_projected), grad_weights);
  });
}

Status clear_idle(const int32_t* ends, int32_t experts, DType dtype, int64_t count, void* grad, Stream stream) {
  const int64_t threads = int64_t{experts} * kClearingBlocks * kThreads;
  return with_access(dtype, count, {grad}, [&](auto zero, auto any) {
    using T = decltype(zero);
    return launch(clear_idle_kernel<T, decltype(any)>, threads, stream, ends, count, static_cast<T*>(grad));
  });
}

}  // namespace apex::experts
