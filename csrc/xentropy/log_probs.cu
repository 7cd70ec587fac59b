// A block takes a row of a head's products: forward for its statistics, and backward for its gradient.
#include <algorithm>

#include "cuda/status.cuh"
#include "xentropy/head.cuh"

namespace apex::xentropy {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 256;
// exp(-kWidestGap) is 0. As a factor beside that 0, it stands for any wider gap: an infinite one would give NaN.
constexpr float kWidestGap = 128.0f;

// NaN only if all are.
template <int kCount>
__device__ __forceinline__ float largest_of(const float (&values)[kCount]) {
  float largest = values[0];
  APEX_UNROLL
  for (int i = 1; i < kCount; ++i) largest = fmaxf(largest, values[i]);
  return largest;
}

// One thread's sums of exp(-gap) and gap·exp(-gap), where a gap is the maximum's lead over a logit.
template <class T>
struct Spread {
  float maximum = -FLT_MAX;  // finite, as in `Running`
  float exps = 0.0f, weighted_gaps = 0.0f;

  __device__ __forceinline__ void raise_to(float higher) {
    const float rise = higher - maximum, factor = exp_for<T>(-rise);
    weighted_gaps = fmaf(exps, fminf(rise, kWidestGap), weighted_gaps) * factor;
    exps *= factor;
    maximum = higher;
  }

  template <int kCount>
  __device__ __forceinline__ void add(const float (&logits)[kCount]) {
    raise_to(fmaxf(maximum, largest_of(logits)));
    float new_exps = 0.0f, new_gaps = 0.0f;
    APEX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float gap = maximum - logits[i], power = exp_for<T>(-gap);
      new_exps += power;
      new_gaps = fmaf(power, fminf(gap, kWidestGap), new_gaps);
    }
    exps += new_exps;
    weighted_gaps += new_gaps;
  }
};

// A product and its column. That of the largest product is that of the largest logit, even where a cap rounds to ties.
struct Candidate {
  float product;
  int column;
};

// Of equals it takes the first, and it never takes a NaN as `b`.
struct Better {
  __device__ __forceinline__ Candidate operator()(Candidate a, Candidate b) const {
    return b.product > a.product || (b.product == a.product && b.column < a.column) ? b : a;
  }
};

template <int kCount>
__device__ __forceinline__ Candidate best_of(const float (&products)[kCount], int first_column) {
  const float largest = largest_of(products);
  int place = kCount - 1;
  APEX_UNROLL
  for (int i = kCount - 2; i >= 0; --i) place = products[i] == largest ? i : place;
  return {largest, first_column + place};
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads)
    statistics_kernel(const Problem problem, const Logits logits, Statistics* statistics, int64_t* argmax) {
  const int64_t index = blockIdx.x, label = problem.labels[index];
  if (is_padding(problem, label)) {
    if (threadIdx.x == 0) {
      statistics[index] = {};
      argmax[index] = -1;
    }
    return;
  }

  const HeadRow<T> row(problem, 0);
  const Logit<T, kCapped> logit(logits);
  const float target = threadIdx.x == 0 && label >= 0 && label < problem.classes ? widen(row.products[label]) : NAN;
  const Candidate least = {-INFINITY, static_cast<int>(problem.classes - 1)};  // so even a row of NaN gets a class
  Candidate best = least;
  Spread<T> spread;
  row.read([&](auto& values, int column) {
    best = Better{}(best, best_of(values, column));
    APEX_UNROLL
    for (float& value : values) value = logit(value).x;
    spread.add(values);
  });

  best = block_reduce(best, Better{}, least);
  spread.raise_to(block_max(spread.maximum));
  const float2 sums = block_sum(float2{spread.exps, spread.weighted_gaps});
  if (threadIdx.x == 0) {
    const float log_sum = logf(sums.x);
    statistics[index] = {logit(target).x - spread.maximum - log_sum, log_sum + sums.y / sums.x, spread.maximum,
                         log_sum};
    argmax[index] = best.column;
  }
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads)
    gradient_kernel(const Problem problem, const Logits logits, const StatisticsGradients given) {
  const int64_t index = blockIdx.x, label = problem.labels[index];
  const HeadRow<T> row(problem, 0);
  if (is_padding(problem, label)) return row.clear();

  const Logit<T, kCapped> logit(logits);
  const Statistics known = given.statistics[index];
  const float grad_log_prob = given.log_probs ? given.log_probs[index] : 0.0f;
  const float grad_entropy = given.entropy ? given.entropy[index] : 0.0f;
  const bool has_target = label >= given.first_class && label - given.first_class < problem.classes;
  T* target = threadIdx.x == 0 && has_target ? row.products + (label - given.first_class) : nullptr;
  const float target_slope = target ? logit(widen(*target)).y : 0.0f;
  __syncthreads();

  // A GEMM of another shape may round a product otherwise than forward's did. So none may pass the maximum, and the
  // target, whose 1 − p would magnify the difference, takes forward's probability.
  row.overwrite(row.end(), [&](float product) {
    const float2 point = logit(product);
    const float log_p = fmaxf(fminf(point.x - known.maximum, 0.0f), -kWidestGap) - known.log_sum;
    return -exp_for<T>(log_p) * fmaf(grad_entropy, log_p + known.entropy, grad_log_prob) * point.y;
  });
  __syncthreads();
  if (target) {
    const float from_entropy =
        grad_entropy * expf(known.log_prob) * (fmaxf(known.log_prob, -kWidestGap) + known.entropy);
    *target = narrow<T>(-fmaf(grad_log_prob, expm1f(known.log_prob), from_entropy) * target_slope);
  }
}

template <class Kernel, class... Arguments>
Status launch(Kernel kernel, Stream stream, const Problem& problem, Arguments... arguments) {
  if (problem.rows == 0) return {};
  if (problem.rows > INT32_MAX) return kTooManyRows;
  const int threads = std::max(kWarpSize, threads_for(packs_per_row(problem) / kInFlight, kMaxThreads));
  kernel<<<static_cast<unsigned>(problem.rows), threads, 0, static_cast<cudaStream_t>(stream)>>>(problem, arguments...);
  return last_launch();
}

}  // namespace

Status head_statistics(const Problem& problem, const Logits& logits, Statistics* statistics, int64_t* argmax,
                       Stream stream) {
  const auto kernel = dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    return logits.cap != 0.0f ? statistics_kernel<T, true> : statistics_kernel<T, false>;
  });
  return launch(kernel, stream, problem, logits, statistics, argmax);
}

Status head_statistics_backward(const Problem& problem, const Logits& logits, const StatisticsGradients& given,
                                Stream stream) {
  const auto kernel = dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    return logits.cap != 0.0f ? gradient_kernel<T, true> : gradient_kernel<T, false>;
  });
  return launch(kernel, stream, problem, logits, given);
}

}  // namespace apex::xentropy
