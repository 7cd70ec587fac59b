// A block takes a row of a head's products, sums it, and overwrites it with its gradient. Memory is read once: the
// start of the row waits in shared memory, and the rest is read again from its end, which L2 still has.
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/status.cuh"
#include "xentropy/head.cuh"

namespace apex::xentropy {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 1024;  // of a multiprocessor too, at 64 registers each
constexpr int kMaxResident = 8;
// Loads in flight take room in L1, which is what shared memory leaves.
constexpr int kLeftToL1 = 32 << 10;

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads, 1)
    head_kernel(const Problem problem, const Head head, float* losses, int held_packs) {
  const int64_t index = blockIdx.x, label = problem.labels[index];
  const HeadRow<T> row(problem, held_packs);
  if (is_padding(problem, label)) {
    if (threadIdx.x == 0) losses[index] = 0.0f;
    if (head.grad_losses) row.clear();
    return;
  }

  const Logit<T, kCapped> logit(head.logits);
  const bool has_target = label >= 0 && label < problem.classes;
  const float target = threadIdx.x == 0 && has_target ? widen(row.products[label]) : NAN;

  Running<T> running;
  const int end = row.read([&](auto& values, int) {
    APEX_UNROLL
    for (float& value : values) value = logit(value).x;
    running.add(values);
  });

  running.raise_to(block_max(running.maximum));
  const float2 sums = block_sum(float2{running.exps, running.gaps});
  const float maximum = running.maximum, log_sum = logf(sums.x);
  const float total = head.z_loss == 0.0f ? 0.0f : maximum + log_sum;
  if (threadIdx.x == 0) {
    losses[index] =
        log_sum + loss_above_log_sum(problem, maximum - logit(target).x, sums.y) + head.z_loss * total * total;
  }
  if (!head.grad_losses) return;

  const float grad_loss = head.grad_losses[index * head.grad_stride];
  const float per_exp = grad_loss * fmaf(2.0f * head.z_loss, total, 1.0f) / sums.x;
  const float off_target = grad_loss * (problem.smoothing / problem.classes);
  const auto gradient = [&](float product, float expected) {
    const float2 point = logit(product);
    return fmaf(exp_for<T>(point.x - maximum), per_exp, -expected) * point.y;
  };
  row.overwrite(end, [&](float product) { return gradient(product, off_target); });
  __syncthreads();
  if (threadIdx.x == 0 && has_target) {
    row.products[label] = narrow<T>(gradient(target, fmaf(grad_loss, 1.0f - problem.smoothing, off_target)));
  }
}

}  // namespace

Status head(const Problem& problem, const Head& options, float* losses, Stream stream) {
  if (problem.rows == 0) return {};
  if (problem.rows > INT32_MAX) return kTooManyRows;
  const int shared_limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 1024;  // less the reductions'
  if (const Status status = last_launch(); status.error) return status;

  // As many blocks share a multiprocessor as can hold three quarters of their rows there.
  const int64_t packs = packs_per_row(problem), room = std::max(shared_limit - kLeftToL1, 0) / kPackBytes;
  int resident = 1;
  while (resident < kMaxResident && 2 * resident * (packs - packs / 4) <= room) resident *= 2;
  const int threads = std::max(kWarpSize, threads_for(packs / kInFlight, kMaxThreads / resident));
  const int held_packs = options.grad_losses ? static_cast<int>(std::min(packs, room / resident)) : 0;

  const auto kernel = dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    return options.logits.cap != 0.0f ? head_kernel<T, true> : head_kernel<T, false>;
  });
  const int shared_bytes = held_packs * kPackBytes;
  // Always the device's limit, so that host threads launching different widths cannot undercut each other.
  if (shared_bytes > 47 << 10) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  kernel<<<static_cast<unsigned>(problem.rows), threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(
      problem, options, losses, held_packs);
  return last_launch();
}

}  // namespace apex::xentropy
