#include "cuda/exponential.cuh"
#include "group_norm/walk.cuh"

namespace apex::group_norm {
namespace {

using namespace cuda;

constexpr int kSumBlocks = 2;  // on one multiprocessor
constexpr int kSumInFlight = 4;
constexpr int kApplyBlocks = 2;
constexpr int kApplyInFlight = 4;
constexpr int kApplySteps = 8;
constexpr int kChannelsPerBlock = 4;  // for dγ and dβ: one sector of partial sums

template <class A>
struct Step {
  using T = typename A::Element;
  typename A::Unit input, grad_output;

  static __device__ __forceinline__ Step load(const Problem& problem, const Gradients& gradients, int64_t offset) {
    return {A::Unit::load(static_cast<const T*>(problem.input) + offset),
            A::Unit::load(static_cast<const T*>(gradients.output) + offset)};
  }

  // Gives x − μ and dz.
  __device__ __forceinline__ void unpack(const Affine* affines, bool silu, float* centred, float* grads) const {
    input.unpack(centred);
    grad_output.unpack(grads);
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) centred[i] -= affines[i % A::kChannels].mean;
    if (!silu) return;
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) {
      const Affine& affine = affines[i % A::kChannels];
      const float z = centred[i] * affine.scale + affine.shift, sigmoid = sigmoid_for<T>(z);
      grads[i] *= sigmoid * (1.0f + z * (1.0f - sigmoid));
    }
  }
};

// Leaves Σ dz and Σ dz·x̂ for each channel and slab.
template <class A>
__global__ void __launch_bounds__(kThreads, kSumBlocks)
    sum_kernel(const Problem problem, const Gradients gradients, const Plan plan) {
  const Walk<A, Pass::kSum> walk(problem, plan);
  await_previous_kernel();
  admit_next_kernel();
  float2 sums[A::kSize] = {};
  if (walk.count > 0) {
    Affine affines[A::kChannels];
    walk.for_each_channel(problem,
                          [&](int i, int64_t group) { affines[i] = Affine::of(problem, walk.channel + i, group); });
    walk.template for_each_step<kSumInFlight>([&](int64_t offset) { return Step<A>::load(problem, gradients, offset); },
                                              [&](const Step<A>& step, int64_t) {
                                                float centred[A::kSize], grads[A::kSize];
                                                step.unpack(affines, problem.silu, centred, grads);
                                                APEX_UNROLL
                                                for (int i = 0; i < A::kSize; ++i) {
                                                  sums[i].x += grads[i];
                                                  sums[i].y += grads[i] * centred[i];
                                                }
                                              });
    APEX_UNROLL
    for (int i = A::kChannels; i < A::kSize; ++i) sums[0] = Sum{}(sums[0], sums[i]);
    walk.for_each_channel(problem, [&](int i, int64_t group) { sums[i].y *= problem.statistics[2 * group + 1]; });
  }
  walk.store_partials(problem, plan, sums, Sum{});
}

__device__ __forceinline__ void store_group_means(const Problem& problem, const Gradients& gradients, int64_t slabs) {
  const auto weighted = [&](float2 partial, int channel) {
    const float weight = problem.weight.get_or(channel, 1.0f);
    return float2{weight * partial.x, weight * partial.y};
  };
  const float2 sums = combine_group<float2>(problem, slabs, weighted, Sum{});
  if (threadIdx.x != 0) return;
  const float count = static_cast<float>(problem.pixels * (problem.channels / problem.groups));
  reinterpret_cast<float2*>(gradients.group_means)[blockIdx.x] = {sums.x / count, sums.y / count};
}

__device__ __forceinline__ void store_parameter_gradients(const Problem& problem, const Gradients& gradients,
                                                          int64_t slabs, int first_channel) {
  const int channels = min(kChannelsPerBlock, problem.channels - first_channel);
  struct Sums {
    float2 of[kChannelsPerBlock];
  } sums = {};
  const auto add = [](Sums a, const Sums& b) {
    APEX_UNROLL
    for (int i = 0; i < kChannelsPerBlock; ++i) a.of[i] = Sum{}(a.of[i], b.of[i]);
    return a;
  };
  for (int64_t row = threadIdx.x; row < problem.samples * slabs; row += kCombineThreads) {
    const float2* partials = reinterpret_cast<const float2*>(problem.partials) + row * problem.channels + first_channel;
    APEX_UNROLL
    for (int i = 0; i < kChannelsPerBlock; ++i) {
      if (i < channels) sums.of[i] = Sum{}(sums.of[i], partials[i]);
    }
  }
  sums = block_reduce(sums, add, Sums{});
  APEX_UNROLL
  for (int i = 0; i < kChannelsPerBlock; ++i) {
    if (threadIdx.x != i || i >= channels) continue;
    gradients.bias.set(first_channel + i, sums.of[i].x);
    gradients.weight.set(first_channel + i, sums.of[i].y);
  }
}

// One block for each group of each sample, then blocks for dγ and dβ: a launch of their own would take longer.
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const Problem problem, const Gradients gradients, int64_t slabs) {
  admit_next_kernel();
  await_previous_kernel();
  const int64_t past_groups = blockIdx.x - problem.samples * problem.groups;
  if (past_groups < 0) {
    store_group_means(problem, gradients, slabs);
  } else {
    store_parameter_gradients(problem, gradients, slabs, static_cast<int>(past_groups) * kChannelsPerBlock);
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads, kApplyBlocks)
    apply_kernel(const Problem problem, const Gradients gradients, const Plan plan) {
  const Walk<A, Pass::kApply> walk(problem, plan);
  walk.template prefetch<kApplyInFlight>(problem.input);
  walk.template prefetch<kApplyInFlight>(gradients.output);
  await_previous_kernel();
  if (walk.count == 0) return;
  Affine affines[A::kChannels];
  float offsets[A::kChannels], slopes[A::kChannels];  // dx = scale·dz − offset − slope·(x − μ)
  walk.for_each_channel(problem, [&](int i, int64_t group) {
    affines[i] = Affine::of(problem, walk.channel + i, group);
    const float rstd = problem.statistics[2 * group + 1];
    const float2 means = reinterpret_cast<const float2*>(gradients.group_means)[group];
    offsets[i] = rstd * means.x;
    slopes[i] = rstd * means.y * rstd;
  });
  walk.template for_each_step<kApplyInFlight>(
      [&](int64_t offset) { return Step<A>::load(problem, gradients, offset); },
      [&](const Step<A>& step, int64_t offset) {
        float centred[A::kSize], grads[A::kSize];
        step.unpack(affines, problem.silu, centred, grads);
        APEX_UNROLL
        for (int i = 0; i < A::kSize; ++i) {
          const int channel = i % A::kChannels;
          grads[i] = affines[channel].scale * grads[i] - offsets[channel] - slopes[channel] * centred[i];
        }
        A::Unit::of(grads).store(static_cast<typename A::Element*>(gradients.input) + offset);
      });
}

}  // namespace

Status backward(const Problem& problem, const Gradients& gradients, Stream stream) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const bool aligned =
      is_pack_aligned(problem.input) && is_pack_aligned(gradients.output) && is_pack_aligned(gradients.input);
  return dispatch_access(problem, aligned, [&](auto access) {
    using A = decltype(access);
    const Plan sum = plan_to_sum<A>(problem, multiprocessors * kSumBlocks, kSumInFlight);
    const Plan apply = plan_to_apply<A>(problem, multiprocessors * kApplyBlocks, kApplyInFlight, kApplySteps);
    int64_t combining = problem.samples * problem.groups;
    if (gradients.weight.data || gradients.bias.data) combining += ceil_div(problem.channels, kChannelsPerBlock);
    if (std::max({sum.blocks(problem), combining, apply.blocks(problem)}) > INT32_MAX) return kTooManyBlocks;
    launch_chained(sum_kernel<A>, static_cast<unsigned>(sum.blocks(problem)), kThreads, 0, stream, problem, gradients,
                   sum);
    launch_chained(combine_kernel, static_cast<unsigned>(combining), kCombineThreads, 0, stream, problem, gradients,
                   sum.slabs);
    launch_chained(apply_kernel<A>, static_cast<unsigned>(apply.blocks(problem)), kThreads, 0, stream, problem,
                   gradients, apply);
    return last_launch();
  });
}

}  // namespace apex::group_norm
