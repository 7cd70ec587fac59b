// How GroupNorm's passes share a tensor out, in either memory format. A block has `columns` × `lanes` threads. A
// column keeps the same channels throughout, and so their constants and sums stay in registers; its lanes take steps
// along the pixels. A step is one load: a pack of channels, a pack of pixels, or a single element.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/chain.cuh"
#include "cuda/exponential.cuh"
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

// A load or store whose line should be the first to leave L2, if `streaming`.
template <class A>
__device__ __forceinline__ typename A::Unit load_unit(const typename A::Element* from, bool streaming) {
  if constexpr (A::kSize > 1) {
    if (streaming) {
      const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(from));
      return {{bits.x, bits.y, bits.z, bits.w}};
    }
  }
  return A::Unit::load(from);
}

template <class A>
__device__ __forceinline__ void store_unit(const typename A::Unit& unit, typename A::Element* to, bool streaming) {
  if constexpr (A::kSize > 1) {
    if (streaming)
      return __stcs(reinterpret_cast<uint4*>(to), {unit.words[0], unit.words[1], unit.words[2], unit.words[3]});
  }
  unit.store(to);
}

// Each block takes one slab of the steps, for one tile of the channels of one sample.
struct Plan {
  int columns, lanes;
  int64_t steps, step_stride, channel_stride;
  int64_t tiles, slabs;
  bool streaming;  // as in hold_plan.h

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
Plan plan_to_apply(const Problem& problem, int64_t resident_blocks, int steps_in_flight, int most_steps_per_lane,
                   int tensors) {
  Plan plan = plan_of_one_slab<A>(problem);
  const int64_t most = ceil_div(plan.steps, plan.lanes * steps_in_flight);
  const int64_t wanted =
      std::max(resident_blocks / plan.blocks(problem), ceil_div(plan.steps, plan.lanes * most_steps_per_lane));
  plan.slabs = std::min(wanted, most);
  const int64_t bytes = problem.samples * problem.pixels * problem.channels * tensors * sizeof(typename A::Element);
  plan.streaming = bytes > cuda::device_attribute(cudaDevAttrL2CacheSize);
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

// A channel's γ and β as they are stored. Widening waits for the loads, so it is a step of its own.
struct StoredParameters {
  uint32_t weight = 0, bias = 0;

  __device__ __forceinline__ StoredParameters(const Problem& problem, int channel) {
    const auto load = [&](const AnyArray& array, uint32_t& bits) {
      if (array.data && array.dtype == DType::kFloat32) bits = static_cast<const uint32_t*>(array.data)[channel];
      if (array.data && array.dtype != DType::kFloat32) bits = static_cast<const uint16_t*>(array.data)[channel];
    };
    load(problem.weight, weight);
    load(problem.bias, bias);
  }

  __device__ __forceinline__ float2 widened(const Problem& problem) const {
    const auto value = [](const AnyArray& array, uint32_t bits) {
      const float narrow =
          array.dtype == DType::kFloat16 ? widen(Float16{static_cast<uint16_t>(bits)}) : __uint_as_float(bits << 16);
      return array.dtype == DType::kFloat32 ? __uint_as_float(bits) : narrow;
    };
    return {problem.weight.data ? value(problem.weight, weight) : 1.0f, value(problem.bias, bias)};
  }
};

// With h = z/2, SiLU is h + h·tanh h: one special function where the sigmoid takes two. The hardware's tanh is good to
// 11 bits, which is enough for bf16 only.
template <class T>
constexpr bool kSiluByTanh = std::is_same_v<T, BFloat16>;

__device__ __forceinline__ float rough_tanh(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
  return tanh;
}

// The kernels work with u = fraction·z, so that h costs no instruction, and with du = dz/fraction.
template <class T>
__device__ __forceinline__ float fraction_of_z(const Problem& problem) {
  return kSiluByTanh<T> && problem.silu ? 0.5f : 1.0f;
}

template <class T>
__device__ __forceinline__ float silu_of(float u) {
  if constexpr (kSiluByTanh<T>) {
    return fmaf(u, rough_tanh(u), u);
  } else {
    return u * cuda::sigmoid_for<T>(u);
  }
}

// Gives du.
template <class T>
__device__ __forceinline__ float silu_backward(float u, float dy) {
  if constexpr (kSiluByTanh<T>) {
    const float tanh = rough_tanh(u), gated = fmaf(dy, tanh, dy);
    return fmaf(gated, fmaf(-u, tanh, u), gated);
  } else {
    const float sigmoid = cuda::sigmoid_for<T>(u);
    return dy * (sigmoid * (1.0f + u * (1.0f - sigmoid)));
  }
}

// u = (x − mean)·scale + shift. Folding the mean into the shift would lose digits where it dwarfs the spread.
struct Affine {
  float mean, scale, shift;

  template <class T>
  static __device__ __forceinline__ Affine of(const Problem& problem, float2 statistics, float2 parameters) {
    const float fraction = fraction_of_z<T>(problem);
    return {statistics.x, statistics.y * parameters.x * fraction, parameters.y * fraction};
  }

  template <class T>
  static __device__ __forceinline__ Affine of(const Problem& problem, int channel, int64_t group) {
    return of<T>(problem, reinterpret_cast<const float2*>(problem.statistics)[group],
                 StoredParameters(problem, channel).widened(problem));
  }
};

}  // namespace apex::group_norm
