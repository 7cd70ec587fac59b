#include "cuda/activation.cuh"
#include "cuda/pack.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "gated/gated.h"

namespace apex::gated {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

// Each thread makes one access to each tensor, at these elements.
template <class Access>
struct Place {
  int64_t output, input;

  __device__ __forceinline__ explicit Place(const Problem& problem) {
    output = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Access::kSize;
    input = problem.half_width > 0 ? 2 * output - output % problem.half_width : output;
  }
};

template <class T, class Access>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Problem problem) {
  const Place<Access> place(problem);
  if (place.output >= problem.count) return;
  float gate[Access::kSize], up[Access::kSize];
  Access::load(static_cast<const T*>(problem.gate) + place.input).unpack(gate);
  Access::load(static_cast<const T*>(problem.up) + place.input).unpack(up);
  with_activation<T>(problem.activation, [&](auto curve) {
    APEX_UNROLL
    for (int i = 0; i < Access::kSize; ++i) up[i] *= curve(gate[i]).value;
  });
  Access::of(up).store(static_cast<T*>(problem.output) + place.output);
}

template <class T, class Access>
__global__ void __launch_bounds__(kThreads) backward_kernel(const Problem problem, const Gradients gradients) {
  constexpr int kSize = Access::kSize;
  const Place<Access> place(problem);
  if (place.output >= problem.count) return;
  float gate[kSize], up[kSize], grad[kSize], of_gate[kSize], of_up[kSize];
  Access::load(static_cast<const T*>(problem.gate) + place.input).unpack(gate);
  Access::load(static_cast<const T*>(problem.up) + place.input).unpack(up);
  Access::load(static_cast<const T*>(gradients.of_output) + place.output).unpack(grad);
  with_activation<T>(problem.activation, [&](auto curve) {
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Activated activated = curve(gate[i]);
      of_gate[i] = grad[i] * up[i] * activated.slope;
      of_up[i] = grad[i] * activated.value;
      up[i] *= activated.value;
    }
  });
  Access::of(of_gate).store(static_cast<T*>(gradients.of_gate) + place.input);
  Access::of(of_up).store(static_cast<T*>(gradients.of_up) + place.input);
  if (problem.output) Access::of(up).store(static_cast<T*>(problem.output) + place.output);
}

// Calls `launcher(T{}, packed, blocks)`, where `packed` says whether every tensor divides into aligned packs.
template <class Launcher>
Status launch(const Problem& problem, bool others_aligned, Launcher launcher) {
  if (problem.count == 0) return {};
  const int pack_size = kPackBytes / size_of(problem.dtype);
  const bool packed = others_aligned && (problem.count | problem.half_width) % pack_size == 0 &&
                      is_pack_aligned(problem.gate) && is_pack_aligned(problem.up) && is_pack_aligned(problem.output);
  const int64_t blocks = ceil_div(packed ? problem.count / pack_size : problem.count, kThreads);
  if (blocks > INT32_MAX) return {"the gated activation has too many elements for one launch; split the batch"};
  dispatch(problem.dtype, [&](auto zero) { launcher(zero, packed, static_cast<unsigned>(blocks)); });
  return last_launch();
}

}  // namespace

Status forward(const Problem& problem, Stream stream) {
  return launch(problem, true, [&](auto zero, bool packed, unsigned blocks) {
    using T = decltype(zero);
    const auto kernel = packed ? forward_kernel<T, Pack<T>> : forward_kernel<T, Single<T>>;
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(problem);
  });
}

Status backward(const Problem& problem, const Gradients& gradients, Stream stream) {
  const bool aligned =
      is_pack_aligned(gradients.of_output) && is_pack_aligned(gradients.of_gate) && is_pack_aligned(gradients.of_up);
  return launch(problem, aligned, [&](auto zero, bool packed, unsigned blocks) {
    using T = decltype(zero);
    const auto kernel = packed ? backward_kernel<T, Pack<T>> : backward_kernel<T, Single<T>>;
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(problem, gradients);
  });
}

}  // namespace apex::gated
