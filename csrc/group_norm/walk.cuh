// How GroupNorm's passes share a tensor out, in either memory format. A block has `columns` × `lanes` threads. A
// column keeps the same channels throughout, and so their constants and sums stay in registers; its lanes take steps
// along the pixels. A step is one load: a pack of channels, a pack of pixels, or a single element.
#pragma once

#include <algorithm>

#include "cuda/chain.cuh"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "group_norm/group_norm.h"

namespace apex::group_norm {

constexpr int kThreads = 256;
constexpr int kMostCombineThreads = 1024;

template <class T, class LoadUnit, int kChannelsPerStep>
struct Access {
  using Element = T;
  using Unit = LoadUnit;
  static constexpr int kSize = Unit::kSize;
  static constexpr int kChannels = kChannelsPerStep;  // kSize or 1: element i of a step has channel i % kChannels
};

// Calls `function` with the widest Access that the shape and the tensors' alignment allow.
template <class Function>
Status dispatch_access(const Problem& problem, bool aligned, Function&& function) {
  return dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSize = cuda::Pack<T>::kSize;
    const int64_t adjacent = problem.channels_last ? problem.channels : problem.pixels;
    if (!aligned || adjacent % kSize != 0) return function(Access<T, cuda::Single<T>, 1>{});
    if (problem.channels_last) return function(Access<T, cuda::Pack<T>, kSize>{});
    return function(Access<T, cuda::Pack<T>, 1>{});
  });
}

// Each block takes one slab of the steps, for one tile of the channels of one sample.
struct Plan {
  int columns, lanes;
  int64_t steps, step_stride, channel_stride;
  int64_t tiles, slabs;

  int64_t blocks(const Problem& problem) const { return problem.samples * tiles * slabs; }
};

template <class A>
Plan plan_of_one_slab(const Problem& problem) {
  constexpr int kLeastStepsPerLane = 4, kChannelsPerTile = 128;
  const int all_columns = problem.channels / A::kChannels;
  Plan plan = {};
  if (problem.channels_last) {
    plan.steps = problem.pixels;
    plan.step_stride = problem.channels;
    plan.channel_stride = 1;
    // Whole pixels make a block's loads contiguous; past a quarter of the block they would leave many threads idle.
    plan.columns = all_columns <= kThreads / 4 ? all_columns : std::min(all_columns, kChannelsPerTile / A::kChannels);
    plan.lanes = kThreads / plan.columns;
  } else {
    plan.steps = problem.pixels / A::kSize;
    plan.step_stride = A::kSize;
    plan.channel_stride = problem.pixels;
    plan.lanes = 2;
    while (plan.lanes < kThreads && 2 * plan.lanes * kLeastStepsPerLane <= plan.steps) plan.lanes *= 2;
    plan.columns = kThreads / plan.lanes;
  }
  plan.tiles = ceil_div(all_columns, plan.columns);
  plan.slabs = 1;
  return plan;
}

// A summing pass is one wave of blocks where it can be: that leaves the fewest partial sums, and no tail.
template <class A>
Plan plan_to_sum(const Problem& problem, int64_t resident_blocks, int steps_in_flight) {
  Plan plan = plan_of_one_slab<A>(problem);
  const int64_t most = std::min(problem.max_slabs, ceil_div(plan.steps, plan.lanes * steps_in_flight));
  plan.slabs = std::clamp<int64_t>(resident_blocks / plan.blocks(problem), 1, most);
  return plan;
}

template <class A>
Plan plan_to_apply(const Problem& problem, int64_t resident_blocks, int steps_in_flight, int most_steps_per_lane) {
  Plan plan = plan_of_one_slab<A>(problem);
  const int64_t most = ceil_div(plan.steps, plan.lanes * steps_in_flight);
  const int64_t wanted =
      std::max(resident_blocks / plan.blocks(problem), ceil_div(plan.steps, plan.lanes * most_steps_per_lane));
  plan.slabs = std::min(wanted, most);
  return plan;
}

constexpr Status kTooManyBlocks = {"GroupNorm has too many samples for one launch; split the batch"};

enum class Pass { kSum, kApply };

// One thread's share. Summing slabs interleave, so that together they sweep the pixels from first to last. Applying
// slabs are contiguous and start from the last pixels, which that sweep has left in L2.
template <class A, Pass kPass>
struct Walk {
  int64_t sample, slab;
  int column, lane, tile_channel, channel;
  int64_t offset, stride;  // in elements: to the first step, and from each to the next
  int64_t count;           // of steps; 0 for a thread with nothing to do

  __device__ __forceinline__ Walk(const Problem& problem, const Plan& plan) {
    const unsigned tiles = static_cast<unsigned>(plan.tiles), samples = static_cast<unsigned>(problem.samples);
    sample = blockIdx.x / tiles % samples;
    slab = blockIdx.x / tiles / samples;
    const unsigned adjacent = problem.channels_last ? plan.columns : plan.lanes;
    const int near_index = threadIdx.x % adjacent, far_index = threadIdx.x / adjacent;
    column = problem.channels_last ? near_index : far_index;
    lane = problem.channels_last ? far_index : near_index;
    tile_channel = blockIdx.x % tiles * plan.columns * A::kChannels;
    channel = tile_channel + column * A::kChannels;

    int64_t first = slab * plan.lanes + lane, end = plan.steps, skip = plan.slabs * plan.lanes;
    if constexpr (kPass == Pass::kApply) {
      const int64_t span = ceil_div(plan.steps, skip) * plan.lanes;
      first = (plan.slabs - 1 - slab) * span + lane;
      end = min(end, first - lane + span);
      skip = plan.lanes;
    }
    offset = sample * problem.channels * problem.pixels + channel * plan.channel_stride + first * plan.step_stride;
    stride = skip * plan.step_stride;
    count = lane < plan.lanes && channel < problem.channels && first < end ? ceil_div(end - first, skip) : 0;
  }

  // Calls `use(load(offset), offset)` for each step, with kInFlight loads ahead of their use.
  template <int kInFlight, class Load, class Use>
  __device__ __forceinline__ void for_each_step(Load load, Use use) const {
    int64_t at = offset;
    for (int64_t left = count; left > 0; left -= kInFlight, at += kInFlight * stride) {
      decltype(load(at)) loaded[kInFlight];
      APEX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (i < left) loaded[i] = load(at + i * stride);
      }
      APEX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (i < left) use(loaded[i], at + i * stride);
      }
    }
  }

  // Asks L2 for a tensor's first steps, which then arrive while the thread waits for its constants.
  template <int kInFlight>
  __device__ __forceinline__ void prefetch(const void* tensor) const {
    APEX_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i < count) cuda::prefetch_line(static_cast<const typename A::Element*>(tensor) + offset + i * stride);
    }
  }

  // Calls `function(i, index into [samples, groups])` for each of the thread's channels.
  template <class Function>
  __device__ __forceinline__ void for_each_channel(const Problem& problem, Function function) const {
    const int group_size = problem.channels / problem.groups;
    int64_t group = sample * problem.groups + channel / group_size;
    int within = channel % group_size;
    APEX_UNROLL
    for (int i = 0; i < A::kChannels; ++i) {
      function(i, group);
      if (++within == group_size) {
        within = 0;
        ++group;
      }
    }
  }

  // Combines each channel's values over the lanes, into partials[sample, slab, channel]. The whole block calls it.
  template <class Value, class Combine>
  __device__ __forceinline__ void store_partials(const Problem& problem, const Plan& plan, const Value* values,
                                                 Combine combine) const {
    static_assert(sizeof(Value) <= kFloatsPerPartial * sizeof(float));
    __shared__ Value of_thread[A::kChannels][kThreads + 1];  // padded against bank conflicts
    APEX_UNROLL
    for (int i = 0; i < A::kChannels; ++i) of_thread[i][threadIdx.x] = values[i];
    __syncthreads();

    const int outputs = min(plan.columns * A::kChannels, problem.channels - tile_channel);
    const int column_stride = problem.channels_last ? 1 : plan.lanes,
              lane_stride = problem.channels_last ? plan.columns : 1;
    int team = 1;
    while (team < cuda::kWarpSize && 2 * team * outputs <= kThreads) team *= 2;
    Value* partials = reinterpret_cast<Value*>(problem.partials) + (sample * plan.slabs + slab) * problem.channels;
    for (int first = 0; first < outputs; first += kThreads / team) {
      const int output = first + threadIdx.x / team, member = threadIdx.x % team;
      Value total = {};
      for (int from = member; output < outputs && from < plan.lanes; from += team) {
        total = combine(total,
                        of_thread[output % A::kChannels][output / A::kChannels * column_stride + from * lane_stride]);
      }
      total = cuda::warp_reduce(total, combine, team);
      if (output < outputs && member == 0) partials[tile_channel + output] = total;
    }
  }
};

// Combining waits on reads of L2, so it takes a thread for each of a block's terms while the card has room.
inline unsigned threads_to_combine(int64_t terms, int64_t blocks, int multiprocessors) {
  unsigned threads = 128;
  while (threads < kMostCombineThreads && threads < terms && threads * blocks < int64_t{512} * multiprocessors) {
    threads *= 2;
  }
  return threads;
}

// Combines `term(partial, channel)` over the slabs and channels of group `blockIdx.x` of [samples, groups].
template <class Value, class Term, class Combine>
__device__ __forceinline__ Value combine_group(const Problem& problem, int64_t slabs, Term term, Combine combine) {
  constexpr int kInFlight = 4;
  const int group_size = problem.channels / problem.groups, first_channel = blockIdx.x % problem.groups * group_size;
  const Value* partials =
      reinterpret_cast<const Value*>(problem.partials) + blockIdx.x / problem.groups * slabs * problem.channels;
  Value total = {};
  const int columns = min(group_size, static_cast<int>(blockDim.x)), lanes = blockDim.x / columns;
  const int lane = threadIdx.x / columns;
  for (int column = threadIdx.x % columns; column < group_size && lane < lanes; column += columns) {
    const int channel = first_channel + column;
    for (int64_t first = lane; first < slabs; first += kInFlight * lanes) {
      Value loaded[kInFlight] = {};
      APEX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * lanes < slabs) loaded[i] = partials[(first + i * lanes) * problem.channels + channel];
      }
      APEX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * lanes < slabs) total = combine(total, term(loaded[i], channel));
      }
    }
  }
  return cuda::block_reduce(total, combine, Value{});
}

// z = (x − mean)·scale + shift. Folding the mean into the shift would lose digits where it dwarfs the spread.
struct Affine {
  float mean, scale, shift;

  static __device__ __forceinline__ Affine of(const Problem& problem, int channel, int64_t group) {
    const float2 statistics = reinterpret_cast<const float2*>(problem.statistics)[group];
    return {statistics.x, statistics.y * problem.weight.get_or(channel, 1.0f), problem.bias.get_or(channel, 0.0f)};
  }
};

}  // namespace apex::group_norm
