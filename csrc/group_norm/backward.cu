#include "group_norm/hold.cuh"
#include "group_norm/walk.cuh"

namespace apex::group_norm {
namespace {

using namespace cuda;

template <class A>
constexpr int kHeldBlocks = A::kChannels == 1 ? 2 : 1;  // on one multiprocessor
constexpr int kSumBlocks = 2;
constexpr int kSumInFlight = 4;
constexpr int kApplyBlocks = 2;
constexpr int kApplyInFlight = 4;
constexpr int kApplySteps = 8;
constexpr int kChannelsPerBlock = 4;  // for dγ and dβ: one sector of partial sums

// dx = scale·du − offset − slope·(x − μ)
struct Correction {
  float offset, slope;

  static __device__ __forceinline__ Correction of(float rstd, float2 means) {
    return {rstd * means.x, rstd * means.y * rstd};
  }
};

template <class A>
struct Step {
  using T = typename A::Element;
  typename A::Unit input, grad_output;

  static __device__ __forceinline__ Step load(const Problem& problem, const Gradients& gradients, int64_t offset,
                                              bool streaming) {
    return {load_unit<A>(static_cast<const T*>(problem.input) + offset, streaming),
            load_unit<A>(static_cast<const T*>(gradients.output) + offset, streaming)};
  }

  // Gives x − μ and du.
  __device__ __forceinline__ void unpack(const Affine* affines, bool silu, float* centred, float* grads) const {
    input.unpack(centred);
    grad_output.unpack(grads);
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) centred[i] -= affines[i % A::kChannels].mean;
    if (!silu) return;
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) {
      const Affine& affine = affines[i % A::kChannels];
      grads[i] = silu_backward<T>(centred[i] * affine.scale + affine.shift, grads[i]);
    }
  }

  // Adds du and du·(x − μ) to the sums of their channels, and gives du.
  __device__ __forceinline__ typename A::Unit add_to(float2* sums, const Affine* affines, bool silu) const {
    float centred[A::kSize], grads[A::kSize];
    unpack(affines, silu, centred, grads);
    float2 of_step[A::kChannels];
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) {
      float2& sum = A::kChannels == 1 ? of_step[0] : sums[i];  // one long chain of additions would lose digits
      if (A::kChannels == 1 && i == 0) sum = {};
      sum.x += grads[i];
      sum.y += grads[i] * centred[i];
    }
    if constexpr (A::kChannels == 1) sums[0] = Sum{}(sums[0], of_step[0]);
    return A::Unit::of(grads);
  }

  __device__ __forceinline__ typename A::Unit grad_input(const Affine* affines, const Correction* corrections,
                                                         bool silu) const {
    float centred[A::kSize], grads[A::kSize];
    unpack(affines, silu, centred, grads);
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) {
      const Correction& correction = corrections[i % A::kChannels];
      grads[i] = affines[i % A::kChannels].scale * grads[i] - correction.offset - correction.slope * centred[i];
    }
    return A::Unit::of(grads);
  }
};

// Σ dz and Σ dz·x̂, from the sums of `add_to`.
template <class A>
__device__ __forceinline__ float2 finished(const Problem& problem, float2 sums, float rstd) {
  const float fraction = fraction_of_z<typename A::Element>(problem);
  return {sums.x * fraction, sums.y * fraction * rstd};
}

APEX_HD bool wants_parameters(const Gradients& gradients) { return gradients.weight.data || gradients.bias.data; }

__device__ __forceinline__ float2 means_of(const Problem& problem, float2 sums) {
  const float count = static_cast<float>(problem.pixels * (problem.channels / problem.groups));
  return {sums.x / count, sums.y / count};
}

// Gives dx, and leaves Σ dz and Σ dz·x̂ for each channel, with a slab for each block of a cluster.
template <class A>
__global__ void __launch_bounds__(kMostHoldingThreads, kHeldBlocks<A>)
    held_kernel(const Problem problem, const HoldPlan plan, const Gradients gradients) {
#if APEX_HAS_CLUSTERS
  using Unit = typename A::Unit;
  Holder<A, 2, float2> holder(problem, plan, {problem.input, gradients.output});
  await_previous_kernel();
  if (wants_parameters(gradients)) admit_next_kernel();
  // A bundle has no more groups than a block has threads.
  float2 statistics = {};
  if (threadIdx.x < plan.groups) {
    statistics = reinterpret_cast<const float2*>(problem.statistics)[holder.first_group + threadIdx.x];
  }
  holder.start();
  if (threadIdx.x < plan.groups) holder.statistics[threadIdx.x] = statistics;
  __syncthreads();
  Affine affines[A::kChannels];
  holder.get_affines(affines);

  float2 sums[A::kChannels] = {};
  holder.sweep([&](const Unit* units) {
    const Unit du = Step<A>{units[0], units[1]}.add_to(sums, affines, problem.silu);
    holder.keep(du);  // rounded, as torch's is between its two operators
  });
  holder.for_each_channel(
      [&](int i, int, int group) { sums[i] = finished<A>(problem, sums[i], holder.statistics[group].y); });
  const auto weighted = [&](float2 sum, int channel) {
    return float2{holder.parameters[channel].x * sum.x, holder.parameters[channel].x * sum.y};
  };
  holder.combine_groups(sums, weighted, Sum{},
                        [&](float2 total, int group) { holder.means[group] = means_of(problem, total); });

  float2* partials = reinterpret_cast<float2*>(problem.partials) +
                     (int64_t{holder.sample} * plan.blocks + holder.rank) * problem.channels + holder.first_channel;
#pragma unroll 1
  for (int channel = threadIdx.x; channel < plan.channels; channel += plan.threads) {
    float2 total = {};
#pragma unroll 1
    for (int row = 0; row < plan.rows; ++row) total = Sum{}(total, holder.sum_of(row, channel));
    partials[channel] = total;
  }

  Correction corrections[A::kChannels];
  holder.for_each_channel(
      [&](int i, int, int group) { corrections[i] = Correction::of(holder.statistics[group].y, holder.means[group]); });
  holder.sweep_back(gradients.input, [&](const Unit* units, bool held) {
    return Step<A>{units[0], units[1]}.grad_input(affines, corrections, problem.silu && !held);
  });
#endif
}

// Leaves Σ dz and Σ dz·x̂ for each channel and slab.
template <class A>
__global__ void __launch_bounds__(kThreads, kSumBlocks)
    sum_kernel(const Problem problem, const Gradients gradients, const Plan plan) {
  const Walk<A, Pass::kSum> walk(problem, plan);
  await_previous_kernel();
  admit_next_kernel();
  float2 sums[A::kChannels] = {};
  if (walk.count > 0) {
    Affine affines[A::kChannels];
    walk.for_each_channel(problem, [&](int i, int64_t group) {
      affines[i] = Affine::of<typename A::Element>(problem, walk.channel + i, group);
    });
    walk.template for_each_step<kSumInFlight>(
        [&](int64_t offset) { return Step<A>::load(problem, gradients, offset, false); },
        [&](const Step<A>& step, int64_t) { step.add_to(sums, affines, problem.silu); });
    walk.for_each_channel(problem, [&](int i, int64_t group) {
      sums[i] = finished<A>(problem, sums[i], problem.statistics[2 * group + 1]);
    });
  }
  walk.store_partials(problem, plan, sums, Sum{});
}

__device__ __forceinline__ void store_group_means(const Problem& problem, const Gradients& gradients, int64_t slabs) {
  const auto weighted = [&](float2 partial, int channel) {
    const float weight = problem.weight.get_or(channel, 1.0f);
    return float2{weight * partial.x, weight * partial.y};
  };
  const float2 sums = combine_group<float2>(problem, slabs, weighted, Sum{});
  if (threadIdx.x == 0) reinterpret_cast<float2*>(gradients.group_means)[blockIdx.x] = means_of(problem, sums);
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
  for (int64_t row = threadIdx.x; row < problem.samples * slabs; row += blockDim.x) {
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

// A block for the means of each of `groups` groups, then blocks for dγ and dβ: a launch of their own would take longer.
__global__ void __launch_bounds__(kMostCombineThreads)
    combine_kernel(const Problem problem, const Gradients gradients, int64_t slabs, int64_t groups) {
  if (groups > 0) admit_next_kernel();
  await_previous_kernel();
  const int64_t past_groups = blockIdx.x - groups;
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
  Correction corrections[A::kChannels];
  walk.for_each_channel(problem, [&](int i, int64_t group) {
    affines[i] = Affine::of<typename A::Element>(problem, walk.channel + i, group);
    corrections[i] = Correction::of(problem.statistics[2 * group + 1],
                                    reinterpret_cast<const float2*>(gradients.group_means)[group]);
  });
  walk.template for_each_step<kApplyInFlight>(
      [&](int64_t offset) { return Step<A>::load(problem, gradients, offset, plan.streaming); },
      [&](const Step<A>& step, int64_t offset) {
        store_unit<A>(step.grad_input(affines, corrections, problem.silu),
                      static_cast<typename A::Element*>(gradients.input) + offset, plan.streaming);
      });
}

}  // namespace

Status backward(const Problem& problem, const Gradients& gradients, Stream stream) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const bool aligned =
      is_pack_aligned(problem.input) && is_pack_aligned(gradients.output) && is_pack_aligned(gradients.input);
  const int64_t for_parameters = wants_parameters(gradients) ? ceil_div(problem.channels, kChannelsPerBlock) : 0;
  return dispatch_access(problem, aligned, [&](auto access) {
    using A = decltype(access);
    if constexpr (A::kSize > 1) {
      if (const auto plan =
              Holder<A, 2, float2>::template plan_for<held_kernel<A>, kHeldBlocks<A>>(problem, multiprocessors)) {
        launch_held(held_kernel<A>, problem, *plan, stream, gradients);
        if (for_parameters > 0) {
          const unsigned threads = threads_to_combine(problem.samples * plan->blocks, for_parameters, multiprocessors);
          launch_chained(combine_kernel, static_cast<unsigned>(for_parameters), threads, 0, stream, problem, gradients,
                         int64_t{plan->blocks}, int64_t{0});
        }
        return last_launch();
      }
    }
    const Plan sum = plan_to_sum<A>(problem, multiprocessors * kSumBlocks, kSumInFlight);
    const Plan apply = plan_to_apply<A>(problem, multiprocessors * kApplyBlocks, kApplyInFlight, kApplySteps, 2);
    const int64_t groups = problem.samples * problem.groups, combining = groups + for_parameters;
    if (std::max({sum.blocks(problem), combining, apply.blocks(problem)}) > INT32_MAX) return kTooManyBlocks;
    launch_chained(sum_kernel<A>, static_cast<unsigned>(sum.blocks(problem)), kThreads, 0, stream, problem, gradients,
                   sum);
    const int64_t terms = sum.slabs * std::max<int64_t>(problem.samples, problem.channels / problem.groups);
    launch_chained(combine_kernel, static_cast<unsigned>(combining),
                   threads_to_combine(terms, combining, multiprocessors), 0, stream, problem, gradients, sum.slabs,
                   groups);
    launch_chained(apply_kernel<A>, static_cast<unsigned>(apply.blocks(problem)), kThreads, 0, stream, problem,
                   gradients, apply);
    return last_launch();
  });
}

}  // namespace apex::group_norm
