#include "cuda/status.cuh"
#include "xentropy/row.cuh"

namespace apex::xentropy {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 1024;
constexpr int kForwardThreads = 128;  // on an H100, 256 is up to 1% slower and 512 up to 4%
constexpr int kBackwardThreads = 128;
constexpr int kForwardPacks = 4;  // that a thread has in flight
constexpr int kBackwardPacks = 4;

template <int kPacks, class T>
__device__ __forceinline__ void add_packs(Running<T>& running, const T* first, int stride) {
  constexpr int kSize = Pack<T>::kSize;
  Pack<T> packs[kPacks];
  APEX_UNROLL
  for (int i = 0; i < kPacks; ++i) packs[i] = Pack<T>::load(first + i * stride * kSize);
  APEX_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    float logits[kSize];
    packs[i].unpack(logits);
    running.add(logits);
  }
}

// `threads_per_row` is the whole block, or a power of two within a warp.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_kernel(const Problem problem, float* losses, int threads_per_row) {
  const int lane = threadIdx.x % threads_per_row;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / threads_per_row) + threadIdx.x / threads_per_row;
  const int64_t label = row < problem.rows ? problem.labels[row] : 0;
  const bool counts = row < problem.rows && !is_padding(problem, label);

  Running<T> running;
  float target = NAN;
  if (counts) {
    const T* logits = static_cast<const T*>(problem.logits) + row * problem.row_stride;
    if (lane == 0 && label >= 0 && label < problem.classes) target = widen(logits[label]);
    const Peeled<T> peeled(logits, problem.classes);
    for (int single = lane; single < peeled.singles; single += threads_per_row) {
      const float logit[1] = {widen(logits[peeled.column_of_single(single)])};
      running.add(logit);
    }
    int64_t pack = lane;
    for (; pack + (kForwardPacks - 1) * threads_per_row < peeled.packs; pack += kForwardPacks * threads_per_row) {
      add_packs<kForwardPacks>(running, logits + peeled.column_of_pack(pack), threads_per_row);
    }
    for (; pack < peeled.packs; pack += threads_per_row) {
      add_packs<1>(running, logits + peeled.column_of_pack(pack), threads_per_row);
    }
  }

  const bool in_warp = threads_per_row <= kWarpSize;
  running.raise_to(in_warp ? warp_reduce(running.maximum, Max{}, threads_per_row) : block_max(running.maximum));
  float2 sums = {running.exps, running.gaps};
  sums = in_warp ? warp_reduce(sums, Sum{}, threads_per_row) : block_sum(sums);
  if (lane != 0 || row >= problem.rows) return;

  const float log_sum = logf(sums.x);
  losses[row] = counts ? log_sum + loss_above_log_sum(problem, running.maximum - target, sums.y) : 0.0f;
  problem.maxima[row] = counts ? running.maximum : 0.0f;
  problem.log_sums[row] = counts ? log_sum : 0.0f;
}

// Rows of a slice, unlike those of a contiguous tensor, may be aligned differently from their gradient's.
template <class T>
__device__ __forceinline__ Pack<T> load_anywhere(const T* address) {
  if (is_pack_aligned(address)) return Pack<T>::load(address);
  T elements[Pack<T>::kSize];
  APEX_UNROLL
  for (int i = 0; i < Pack<T>::kSize; ++i) elements[i] = address[i];
  Pack<T> pack;
  memcpy(&pack, elements, sizeof pack);
  return pack;
}

// A block takes one tile of a long row, or several short rows.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(const Problem problem, const float* grad_losses, T* grad_logits, unsigned tiles_per_row) {
  constexpr int kSize = Pack<T>::kSize;
  const int64_t row = int64_t{blockIdx.x / tiles_per_row} * blockDim.y + threadIdx.y;
  if (row >= problem.rows) return;
  const unsigned tile = blockIdx.x % tiles_per_row;
  const T* logits = static_cast<const T*>(problem.logits) + row * problem.row_stride;
  T* grads = grad_logits + row * problem.classes;
  const Peeled<T> peeled(grads, problem.classes);
  const int64_t first_pack = int64_t{tile} * blockDim.x * kBackwardPacks + threadIdx.x;
  const int64_t label = problem.labels[row];
  const bool counts = !is_padding(problem, label);

  Pack<T> packs[kBackwardPacks] = {};
  APEX_UNROLL
  for (int i = 0; i < kBackwardPacks; ++i) {
    const int64_t pack = first_pack + i * blockDim.x;
    if (counts && pack < peeled.packs) packs[i] = load_anywhere(logits + peeled.column_of_pack(pack));
  }

  const float maximum = problem.maxima[row], log_sum = problem.log_sums[row], grad_loss = grad_losses[row];
  const float off_target = problem.smoothing / problem.classes, on_target = 1.0f - problem.smoothing + off_target;
  const auto gradient = [&](float logit, bool is_target) {
    return grad_loss * (exp_for<T>(logit - maximum - log_sum) - (is_target ? on_target : off_target));
  };

  APEX_UNROLL
  for (int i = 0; i < kBackwardPacks; ++i) {
    const int64_t pack = first_pack + i * blockDim.x, column = peeled.column_of_pack(pack);
    if (pack >= peeled.packs) break;
    const int target = label >= column && label < column + kSize ? static_cast<int>(label - column) : -1;
    float values[kSize];
    packs[i].unpack(values);
    APEX_UNROLL
    for (int j = 0; j < kSize; ++j) values[j] = gradient(values[j], j == target);
    (counts ? Pack<T>::of(values) : Pack<T>{}).store(grads + column);
  }
  if (tile != 0) return;
  for (int single = threadIdx.x; single < peeled.singles; single += blockDim.x) {
    const int64_t column = peeled.column_of_single(single);
    grads[column] = narrow<T>(counts ? gradient(widen(logits[column]), column == label) : 0.0f);
  }
}

}  // namespace

Status forward(const Problem& problem, float* losses, Stream stream) {
  if (problem.rows == 0) return {};
  // With few rows, only large blocks keep enough loads in flight.
  const int most = problem.rows < 1024 ? kMaxThreads : kForwardThreads;
  const int threads_per_row = threads_for(packs_per_row(problem) / (2 * kForwardPacks), most);
  const int threads = threads_per_row > kWarpSize ? threads_per_row : kForwardThreads;
  const int64_t blocks = ceil_div(problem.rows, threads / threads_per_row);
  if (blocks > INT32_MAX) return kTooManyRows;
  dispatch(problem.dtype, [&](auto zero) {
    forward_kernel<decltype(zero)><<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(
        problem, losses, threads_per_row);
  });
  return last_launch();
}

Status backward(const Problem& problem, const float* grad_losses, void* grad_logits, Stream stream) {
  if (problem.rows == 0 || problem.classes == 0) return {};
  const int64_t threads_wanted = ceil_div(packs_per_row(problem), kBackwardPacks);
  const int threads_per_row = threads_for(threads_wanted, kBackwardThreads);
  const dim3 threads(threads_per_row, kBackwardThreads / threads_per_row);
  const int64_t tiles_per_row = ceil_div(threads_wanted, threads_per_row);
  const int64_t blocks = ceil_div(problem.rows, threads.y) * tiles_per_row;
  if (blocks > INT32_MAX) return kTooManyRows;
  dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    backward_kernel<T><<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(
        problem, grad_losses, static_cast<T*>(grad_logits), static_cast<unsigned>(tiles_per_row));
  });
  return last_launch();
}

}  // namespace apex::xentropy
