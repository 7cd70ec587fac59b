// A block takes a row of a head's products, sums it, and overwrites it with its gradient. Memory is read once: the
// start of the row waits in shared memory, and the rest is read again from its end, which L2 still has.
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/status.cuh"
#include "xentropy/row.cuh"

namespace apex::xentropy {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 1024;  // of a multiprocessor too, at 64 registers each
constexpr int kInFlight = 4;
constexpr int kMaxResident = 8;
// Loads in flight take room in L1, which is what shared memory leaves.
constexpr int kLeftToL1 = 32 << 10;

// A product's logit, and the logit's slope.
template <class T, bool kCapped>
__device__ __forceinline__ float2 logit_of(const Head& head, float inner_scale, float product) {
  // Never fused into a later sum: both walks must round a logit alike.
  if (!kCapped) return {__fmul_rn(product, head.scale), head.scale};
  const float unit = tanh_for<T>(product * inner_scale);
  return {__fmul_rn(unit, head.cap), head.scale * fmaf(-unit, unit, 1.0f)};
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads, 1)
    head_kernel(const Problem problem, const Head head, float* losses, int held_packs) {
  constexpr int kSize = Pack<T>::kSize;
  extern __shared__ uint4 shared[];
  Pack<T>* held = reinterpret_cast<Pack<T>*>(shared);  // each thread reads only what it wrote

  const int64_t row = blockIdx.x, label = problem.labels[row];
  T* products = static_cast<T*>(const_cast<void*>(problem.logits)) + row * problem.row_stride;
  const Peeled<T> peeled(products, problem.classes);
  T* aligned = products + peeled.head;
  const int packs = static_cast<int>(peeled.packs), singles = static_cast<int>(peeled.singles);
  const int threads = blockDim.x, step = kInFlight * threads;

  if (is_padding(problem, label)) {
    if (threadIdx.x == 0) losses[row] = 0.0f;
    if (!head.grad_losses) return;
    for (int pack = threadIdx.x; pack < packs; pack += threads) Pack<T>{}.store(aligned + pack * kSize);
    for (int single = threadIdx.x; single < singles; single += threads) products[peeled.column_of_single(single)] = T{};
    return;
  }

  const float inner_scale = kCapped ? head.scale / head.cap : 0.0f;
  const auto logit = [&](float product) { return logit_of<T, kCapped>(head, inner_scale, product); };
  const bool has_target = label >= 0 && label < problem.classes;
  const float target = threadIdx.x == 0 && has_target ? widen(products[label]) : NAN;

  Running<T> running;
  for (int single = threadIdx.x; single < singles; single += threads) {
    const float value[1] = {logit(widen(products[peeled.column_of_single(single)])).x};
    running.add(value);
  }
  int first = threadIdx.x;
  for (; first < packs; first += step) {
    Pack<T> loaded[kInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      if (const int pack = first + k * threads; pack < packs) loaded[k] = Pack<T>::load(aligned + pack * kSize);
    }
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int pack = first + k * threads;
      if (pack >= packs) break;
      if (pack < held_packs) held[pack] = loaded[k];
      float values[kSize];
      loaded[k].unpack(values);
      APEX_UNROLL
      for (float& value : values) value = logit(value).x;
      running.add(values);
    }
  }

  running.raise_to(block_max(running.maximum));
  const float2 sums = block_sum(float2{running.exps, running.gaps});
  const float maximum = running.maximum, log_sum = logf(sums.x);
  const float total = head.z_loss == 0.0f ? 0.0f : maximum + log_sum;
  if (threadIdx.x == 0) {
    losses[row] =
        log_sum + loss_above_log_sum(problem, maximum - logit(target).x, sums.y) + head.z_loss * total * total;
  }
  if (!head.grad_losses) return;

  const float grad_loss = head.grad_losses[row * head.grad_stride];
  const float per_exp = grad_loss * fmaf(2.0f * head.z_loss, total, 1.0f) / sums.x;
  const float off_target = grad_loss * (problem.smoothing / problem.classes);
  const auto gradient = [&](float product, float expected) {
    const float2 point = logit(product);
    return fmaf(exp_for<T>(point.x - maximum), per_exp, -expected) * point.y;
  };
  for (first -= step; first >= 0; first -= step) {
    Pack<T> loaded[kInFlight] = {};
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int pack = first + k * threads;
      if (pack < packs) loaded[k] = pack < held_packs ? held[pack] : Pack<T>::load(aligned + pack * kSize);
    }
    APEX_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int pack = first + k * threads;
      if (pack >= packs) break;
      float values[kSize];
      loaded[k].unpack(values);
      APEX_UNROLL
      for (float& value : values) value = gradient(value, off_target);
      Pack<T>::of(values).store(aligned + pack * kSize);
    }
  }
  for (int single = threadIdx.x; single < singles; single += threads) {
    T& product = products[peeled.column_of_single(single)];
    product = narrow<T>(gradient(widen(product), off_target));
  }
  __syncthreads();
  if (threadIdx.x == 0 && has_target) {
    products[label] = narrow<T>(gradient(target, fmaf(grad_loss, 1.0f - problem.smoothing, off_target)));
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
    return options.cap != 0.0f ? head_kernel<T, true> : head_kernel<T, false>;
  });
  const int shared_bytes = held_packs * kPackBytes;
  // Always the device's limit, so that host threads launching different widths cannot undercut each other.
  if (shared_bytes > 47 << 10) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  kernel<<<static_cast<unsigned>(problem.rows), threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(
      problem, options, losses, held_packs);
  return last_launch();
}

}  // namespace apex::xentropy
