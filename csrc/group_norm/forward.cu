#include "cuda/exponential.cuh"
#include "group_norm/hold.cuh"
#include "group_norm/walk.cuh"

namespace apex::group_norm {
namespace {

using namespace cuda;

constexpr int kHeldBlocks = 2;  // on one multiprocessor
constexpr int kSumBlocks = 4;
constexpr int kSumInFlight = 4;
constexpr int kApplyBlocks = 3;
constexpr int kApplyInFlight = 4;
constexpr int kApplySteps = 8;

// 1/count, without the care that __fdividef takes of denormals.
__device__ __forceinline__ float share_of(float count) { return reciprocal_for<Float16>(count); }

// Welford's form, which takes no difference of large sums.
struct Moments {
  float count, mean, squares;  // squares is Σ (x − mean)²
};

struct Merge {
  __device__ __forceinline__ Moments operator()(const Moments& a, const Moments& b) const {
    const float count = a.count + b.count, gap = b.mean - a.mean;
    const float step = a.count == 0.0f ? gap : gap * (b.count * share_of(count));
    return {count, a.mean + step, a.squares + b.squares + a.count * step * gap};
  }
};

// A thread's moments, for each element of a step.
template <class A>
struct Tally {
  Moments moments[A::kSize] = {};
  float count = 0.0f;

  __device__ __forceinline__ void add(const typename A::Unit& unit) {
    float values[A::kSize];
    unit.unpack(values);
    const float share = share_of(++count);
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) {
      const float gap = values[i] - moments[i].mean;
      moments[i].mean += gap * share;
      moments[i].squares += gap * (values[i] - moments[i].mean);
    }
  }

  // Call it once, at the end.
  __device__ __forceinline__ Moments* by_channel() {
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) {
      moments[i].count = count;
      if (i >= A::kChannels) moments[0] = Merge{}(moments[0], moments[i]);
    }
    return moments;
  }
};

__device__ __forceinline__ float2 statistics_of(const Moments& total, float eps) {
  return {total.mean, 1.0f / sqrtf(total.squares / total.count + eps)};
}

template <class A>
__device__ __forceinline__ typename A::Unit normalised(const typename A::Unit& unit, const Affine* affines, bool silu) {
  float values[A::kSize];
  unit.unpack(values);
  APEX_UNROLL
  for (int i = 0; i < A::kSize; ++i) {
    const Affine& affine = affines[i % A::kChannels];
    values[i] = (values[i] - affine.mean) * affine.scale + affine.shift;
  }
  if (silu) {
    APEX_UNROLL
    for (int i = 0; i < A::kSize; ++i) values[i] = silu_of<typename A::Element>(values[i]);
  }
  return A::Unit::of(values);
}

template <class A>
__global__ void __launch_bounds__(kMostHoldingThreads, kHeldBlocks)
    held_kernel(const Problem problem, const HoldPlan plan, float eps, void* output) {
#if APEX_HAS_CLUSTERS
  Holder<A, 1, Moments> holder(problem, plan, {problem.input});
  await_previous_kernel();
  holder.start();
  Tally<A> tally;
  holder.sweep([&](const typename A::Unit* units) { tally.add(units[0]); });
  holder.combine_groups(
      tally.by_channel(), [](const Moments& moments, int) { return moments; }, Merge{},
      [&](const Moments& total, int group) {
        const float2 statistics = holder.statistics[group] = statistics_of(total, eps);
        if (holder.rank == 0) reinterpret_cast<float2*>(problem.statistics)[holder.first_group + group] = statistics;
      });
  Affine affines[A::kChannels];
  holder.get_affines(affines);
  holder.sweep_back(
      output, [&](const typename A::Unit* units, bool) { return normalised<A>(units[0], affines, problem.silu); });
#endif
}

template <class A>
__global__ void __launch_bounds__(kThreads, kSumBlocks) sum_kernel(const Problem problem, const Plan plan) {
  const Walk<A, Pass::kSum> walk(problem, plan);
  await_previous_kernel();
  admit_next_kernel();
  const auto* input = static_cast<const typename A::Element*>(problem.input);
  Tally<A> tally;
  walk.template for_each_step<kSumInFlight>([&](int64_t offset) { return A::Unit::load(input + offset); },
                                            [&](const typename A::Unit& unit, int64_t) { tally.add(unit); });
  walk.store_partials(problem, plan, tally.by_channel(), Merge{});
}

__global__ void __launch_bounds__(kMostCombineThreads)
    statistics_kernel(const Problem problem, int64_t slabs, float eps) {
  admit_next_kernel();
  await_previous_kernel();
  const Moments total =
      combine_group<Moments>(problem, slabs, [](const Moments& partial, int) { return partial; }, Merge{});
  if (threadIdx.x == 0) reinterpret_cast<float2*>(problem.statistics)[blockIdx.x] = statistics_of(total, eps);
}

template <class A>
__global__ void __launch_bounds__(kThreads, kApplyBlocks)
    apply_kernel(const Problem problem, const Plan plan, typename A::Element* output) {
  using T = typename A::Element;
  const Walk<A, Pass::kApply> walk(problem, plan);
  walk.template prefetch<kApplyInFlight>(problem.input);
  await_previous_kernel();
  if (walk.count == 0) return;
  Affine affines[A::kChannels];
  walk.for_each_channel(problem,
                        [&](int i, int64_t group) { affines[i] = Affine::of<T>(problem, walk.channel + i, group); });
  walk.template for_each_step<kApplyInFlight>(
      [&](int64_t offset) { return load_unit<A>(static_cast<const T*>(problem.input) + offset, plan.streaming); },
      [&](const typename A::Unit& unit, int64_t offset) {
        store_unit<A>(normalised<A>(unit, affines, problem.silu), output + offset, plan.streaming);
      });
}

}  // namespace

Status forward(const Problem& problem, float eps, void* output, Stream stream) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  return dispatch_access(problem, is_pack_aligned(problem.input) && is_pack_aligned(output), [&](auto access) {
    using A = decltype(access);
    if constexpr (A::kSize > 1) {
      if (const auto plan =
              Holder<A, 1, Moments>::template plan_for<held_kernel<A>, kHeldBlocks>(problem, multiprocessors)) {
        launch_held(held_kernel<A>, problem, *plan, stream, eps, output);
        return last_launch();
      }
    }
    const Plan sum = plan_to_sum<A>(problem, multiprocessors * kSumBlocks, kSumInFlight);
    const Plan apply = plan_to_apply<A>(problem, multiprocessors * kApplyBlocks, kApplyInFlight, kApplySteps, 1);
    const int64_t groups = problem.samples * problem.groups;
    if (std::max({sum.blocks(problem), groups, apply.blocks(problem)}) > INT32_MAX) return kTooManyBlocks;
    launch_chained(sum_kernel<A>, static_cast<unsigned>(sum.blocks(problem)), kThreads, 0, stream, problem, sum);
    const unsigned threads =
        threads_to_combine(sum.slabs * (problem.channels / problem.groups), groups, multiprocessors);
    launch_chained(statistics_kernel, static_cast<unsigned>(groups), threads, 0, stream, problem, sum.slabs, eps);
    launch_chained(apply_kernel<A>, static_cast<unsigned>(apply.blocks(problem)), kThreads, 0, stream, problem, apply,
                   static_cast<typename A::Element*>(output));
    return last_launch();
  });
}

}  // namespace apex::group_norm
