#include "cuda/status.cuh"
#include "cuda/vector.cuh"
#include "elementwise/elementwise.h"

namespace apex::elementwise {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kInFlight = 2;
constexpr int kPackedSize = Pack<float>::kSize;

template <int kSize>
__global__ void __launch_bounds__(kThreads) scaled_sum_kernel(const ScaledSum problem) {
  const int64_t start = (int64_t{blockIdx.x} * kInFlight * kThreads + threadIdx.x) * kSize;
  AnyVector<kSize> first[kInFlight] = {}, second[kInFlight] = {};
  APEX_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t index = start + k * kThreads * kSize;
    if (index < problem.count) first[k] = AnyVector<kSize>::load(problem.first, index);
    if (index < problem.count && problem.second.data) second[k] = AnyVector<kSize>::load(problem.second, index);
  }
  const float factor = problem.factor ? *problem.factor : 1.0f;
  APEX_UNROLL
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t index = start + k * kThreads * kSize;
    if (index >= problem.count) break;
    float values[kSize], others[kSize];
    first[k].unpack(problem.first.dtype, values);
    second[k].unpack(problem.second.dtype, others);
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = (values[i] + others[i]) * factor;
    AnyVector<kSize>::store(problem.output, index, values);
  }
}

}  // namespace

Status scaled_sum(const ScaledSum& problem, Stream stream) {
  if (problem.count == 0) return {};
  const bool packed = problem.count % kPackedSize == 0 && is_pack_aligned(problem.first.data) &&
                      is_pack_aligned(problem.second.data) && is_pack_aligned(problem.output.data);
  const int64_t blocks = ceil_div(problem.count, kThreads * kInFlight * (packed ? kPackedSize : 1));
  if (blocks > INT32_MAX) return {"the sum has too many elements for one launch; split the batch"};
  const auto kernel = packed ? scaled_sum_kernel<kPackedSize> : scaled_sum_kernel<1>;
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(problem);
  return last_launch();
}

}  // namespace apex::elementwise
