// GroupNorm's passes in one kernel. A cluster sweeps its bundle to sum it, keeping it in shared memory; combines the
// sums; and sweeps back to apply them. A thread's slots are a ring that only it touches, so the sweeps need no
// barriers. Of a bundle that is too large the ring keeps the end, and the way back finds the rest in L2.
#pragma once

#include "group_norm/cluster.cuh"
#include "group_norm/hold_plan.h"
#include "group_norm/walk.cuh"

namespace apex::group_norm {

template <class... Parameters, class... Arguments>
void launch_held(void (*kernel)(Problem, HoldPlan, Parameters...), const Problem& problem, const HoldPlan& plan,
                 Stream stream, const Arguments&... arguments) {
  launch_clusters(kernel, static_cast<unsigned>(problem.samples * plan.bundles), plan.blocks, plan.threads,
                  plan.shared_bytes, stream, problem, plan, arguments...);
}

// One thread's share of kTensors tensors, whose channels it sums into Values.
template <class A, int kTensors, class Value>
struct Holder {
  using T = typename A::Element;
  using Unit = typename A::Unit;
  static constexpr bool kChannelsLast = A::kChannels > 1;
  static constexpr int kWarpSize = cuda::kWarpSize;
  static constexpr int kAhead = kTensors == 1 ? 8 : kChannelsLast ? 6 : 4;  // steps copied before their use

  // Nothing if clusters do not serve the card or the problem. kKernel is bound to kResidentBlocks of the largest size.
  template <auto kKernel, int kResidentBlocks>
  static std::optional<HoldPlan> plan_for(const Problem& problem, int multiprocessors) {
    const int cluster_blocks = most_cluster_blocks<kKernel, kMostHoldingThreads>();
    if (cluster_blocks == 0) return std::nullopt;
    const Card card = {multiprocessors, cluster_blocks, cuda::device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                       cuda::device_attribute(cudaDevAttrL2CacheSize)};
    return plan_to_hold(problem, {A::kSize, kTensors, sizeof(Value), kAhead, kResidentBlocks * kMostHoldingThreads},
                        card);
  }

  const Problem& problem;
  const HoldPlan& plan;
  const T* tensors[kTensors];  // at the next step to be fetched
  int sample, rank, first_channel, group_size, column, lane;
  int64_t first_group;                              // in [samples, groups]
  int64_t offset, stride;                           // in elements: to the first step, and from each to the next
  int count;                                        // of steps; 0 for a thread with nothing to do
  uint32_t slot, ring_begin, ring_end, slot_bytes;  // shared addresses: of the next step, and of the thread's ring

  // Shared memory, in this order after the rings' [slots, warps, kTensors, lanes of a warp]. Channels and groups count
  // from the bundle's first.
  Mailbox* mailbox;
  float2* parameters;  // γ and β, [channels]
  float2* statistics;  // μ and ρ, [groups]
  float2* means;       // of w and w·x̂, [groups]
  Value* of_row;       // [rows, A::kChannels, columns]
  Value* of_block;     // [groups, blocks]

  __device__ __forceinline__ Holder(const Problem& problem, const HoldPlan& plan,
                                    const void* const (&sources)[kTensors])
      : problem(problem), plan(plan) {
    const unsigned cluster = blockIdx.x / plan.blocks, adjacent = kChannelsLast ? plan.columns : plan.lanes;
    rank = blockIdx.x % plan.blocks;
    sample = cluster / plan.bundles;
    first_channel = cluster % plan.bundles * plan.channels;
    first_group = int64_t{cluster} * plan.groups;
    group_size = static_cast<unsigned>(plan.channels) / plan.groups;
    column = kChannelsLast ? threadIdx.x % adjacent : threadIdx.x / adjacent;
    lane = kChannelsLast ? threadIdx.x / adjacent : threadIdx.x % adjacent;

    const int first = rank * plan.span + lane, end = min(plan.steps, (rank + 1) * plan.span);
    const int64_t step_stride = kChannelsLast ? problem.channels : A::kSize;
    offset = sample * problem.pixels * problem.channels + first * step_stride +
             (first_channel + column * A::kChannels) * (kChannelsLast ? 1 : problem.pixels);
    stride = plan.lanes * step_stride;
    APEX_UNROLL
    for (int i = 0; i < kTensors; ++i) tensors[i] = static_cast<const T*>(sources[i]) + offset;
    const bool works = lane < plan.lanes && column < plan.columns && first < end;
    count = works ? static_cast<unsigned>(end - first - 1) / plan.lanes + 1 : 0;

    extern __shared__ uint4 shared[];
    slot_bytes = plan.threads * kTensors * cuda::kPackBytes;
    slot = ring_begin = shared_address(shared + threadIdx.x + threadIdx.x / kWarpSize * kWarpSize * (kTensors - 1));
    ring_end = ring_begin + plan.slots * slot_bytes;
    mailbox = reinterpret_cast<Mailbox*>(shared + plan.slots * kTensors * plan.threads);
    parameters = reinterpret_cast<float2*>(mailbox + 1);
    statistics = parameters + plan.channels;
    means = statistics + plan.groups;
    of_row = reinterpret_cast<Value*>(means + plan.groups);
    of_block = of_row + plan.rows * plan.channels;
    if (plan.blocks > 1) mailbox->open(plan.groups * plan.blocks * sizeof(Value));
  }

  // Starts the first copies, and fills `parameters`, which can be read after the block's next barrier. They are asked
  // for first, or they would queue behind the copies. A bundle has no more channels than a block has threads.
  __device__ __forceinline__ void start() {
    const int channel = min(static_cast<int>(threadIdx.x), plan.channels - 1);
    const StoredParameters stored(problem, first_channel + channel);
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step)
      fetch(step < count, ring_begin + step * slot_bytes, is_held(step), stride);
    if (threadIdx.x < plan.channels) parameters[channel] = stored.widened(problem);
  }

  // Calls `use(units)` for each step. All threads go round equally often, which leaves the counting to uniform
  // registers.
  template <class Use>
  __device__ __forceinline__ void sweep(Use use) {
    uint32_t free_slot = ring_begin + (kAhead < plan.slots ? kAhead * slot_bytes : 0);
#pragma unroll 1
    for (int step = 0; step < plan.depth; ++step) {
      await_batches_but<kAhead - 1>();
      if (step < count) {
        Unit units[kTensors];
        take(units);
        use(units);
      }
      fetch(step + kAhead < count, free_slot, is_held(step + kAhead), stride);
      if ((slot += slot_bytes) == ring_end) slot = ring_begin;
      if ((free_slot += slot_bytes) == ring_end) free_slot = ring_begin;
    }
  }

  // During `sweep`, replaces the last tensor's unit for the way back.
  __device__ __forceinline__ void keep(const Unit& unit) const { unit.store(held(kTensors - 1)); }

  // Stores `use(units, whether they were held)` for each step, from the last to the first.
  template <class Use>
  __device__ __forceinline__ void sweep_back(void* target, Use use) {
    advance(-(kAhead + 1 + plan.slots) * stride);
    T* to = static_cast<T*>(target) + offset + (plan.depth - 1) * stride;
#pragma unroll 1
    for (int step = plan.depth - 1; step >= 0; --step, to -= stride) {
      slot = (slot == ring_begin ? ring_end : slot) - slot_bytes;
      await_batches_but<kAhead - 1>();
      if (step < count) {
        Unit units[kTensors];
        take(units);
        store_unit<A>(use(units, is_held(step)), to, plan.streaming);
      }
      if (step >= plan.slots) {
        fetch(step - plan.slots < count, slot, true, -stride);
      } else {
        end_batch();
      }
    }
  }

  // Calls `function(i, channel, group)` for each of the thread's channels.
  template <class Function>
  __device__ __forceinline__ void for_each_channel(Function function) const {
    const unsigned channel = min(column, plan.columns - 1) * A::kChannels;
    int group = channel / group_size, within = channel % group_size;
    APEX_UNROLL
    for (int i = 0; i < A::kChannels; ++i) {
      function(i, channel + i, group);
      if (++within == group_size) {
        within = 0;
        ++group;
      }
    }
  }

  __device__ __forceinline__ void get_affines(Affine* affines) const {
    for_each_channel([&](int i, int channel, int group) {
      affines[i] = Affine::of<T>(problem, statistics[group], parameters[channel]);
    });
  }

  __device__ __forceinline__ const Value& sum_of(int row, unsigned channel) const {
    return of_row[row * plan.channels + channel % A::kChannels * plan.columns + channel / A::kChannels];
  }

  // Combines `term(value, channel)` over each group's channels and the cluster's threads, all of which must call it.
  // One thread of each block calls `finish(total, group)`, with the same bits in all, before the block goes on.
  template <class Term, class Combine, class Finish>
  __device__ __forceinline__ void combine_groups(Value* values, Term term, Combine combine, Finish finish) const {
    store_rows(values, combine);
    if (plan.blocks > 1) Mailbox::await_all_open();
    __syncthreads();
    const auto own_share = [&](int group, int member) {
      Value total = {};
#pragma unroll 1
      for (unsigned index = member; index < plan.rows * group_size; index += kMostClusterBlocks) {
        const int channel = group * group_size + index % group_size;
        total = combine(total, term(sum_of(index / group_size, channel), channel));
      }
      return total;
    };
    const auto finish_once = [&](const Value& total, int group, int member) {
      if (member == 0) finish(total, group);
    };
    if (plan.blocks == 1) {
      reduce_in_teams(own_share, combine, finish_once);
    } else {
      reduce_in_teams(own_share, combine, [&](const Value& total, int group, int member) {
        if (member < plan.blocks) mailbox->send(member, of_block + group * plan.blocks + rank, total);
      });
      __syncwarp();
      const auto received = [&](int group, int member) {
        mailbox->await_mail();
        return member < plan.blocks ? of_block[group * plan.blocks + member] : Value{};
      };
      reduce_in_teams(received, combine, finish_once);
    }
    __syncthreads();
  }

 private:
  static constexpr uint32_t kTensorBytes = kWarpSize * cuda::kPackBytes;  // from one tensor's unit to the next's

  __device__ __forceinline__ bool is_held(int step) const { return step >= plan.depth - plan.slots; }

  __device__ __forceinline__ void advance(int64_t elements) {
    APEX_UNROLL
    for (int i = 0; i < kTensors; ++i) tensors[i] += elements;
  }

  // Every step makes one batch, so that a fixed number of them are under way.
  __device__ __forceinline__ void fetch(bool wanted, uint32_t into, bool last_use, int64_t to_next) {
    const uint64_t policy = eviction_policy(last_use && plan.streaming);
    if (wanted) {
      APEX_UNROLL
      for (int i = 0; i < kTensors; ++i) start_copy(into + i * kTensorBytes, tensors[i], policy);
    }
    end_batch();
    advance(to_next);
  }

  __device__ __forceinline__ T* held(int tensor) const {
    return static_cast<T*>(__cvta_shared_to_generic(slot + tensor * kTensorBytes));
  }

  __device__ __forceinline__ void take(Unit* units) const {
    APEX_UNROLL
    for (int i = 0; i < kTensors; ++i) units[i] = Unit::load(held(i));
  }

  // Combines the values of a warp's threads that share a column.
  template <class Combine>
  __device__ __forceinline__ void store_rows(Value* values, Combine combine) const {
    const int in_warp = threadIdx.x % kWarpSize;
    if constexpr (kChannelsLast) {
#pragma unroll 1
      for (int distance = plan.columns; distance < kWarpSize; distance *= 2) {
        const bool has_partner = in_warp + distance < kWarpSize;
        APEX_UNROLL
        for (int i = 0; i < A::kChannels; ++i) {
          const Value other = cuda::shuffle_xor(values[i], has_partner ? in_warp ^ (in_warp + distance) : 0);
          if (has_partner) values[i] = combine(values[i], other);
        }
      }
      if (in_warp >= plan.columns) return;
      APEX_UNROLL
      for (int i = 0; i < A::kChannels; ++i) {
        of_row[threadIdx.x / kWarpSize * plan.channels + i * plan.columns + column] = values[i];
      }
    } else {
      const Value total = cuda::warp_reduce(values[0], combine, plan.lanes);
      if (lane % kWarpSize == 0 && column < plan.columns) of_row[lane / kWarpSize * plan.channels + column] = total;
    }
  }

  // A team has a member for each block of the largest cluster, and takes a group at a time.
  template <class Share, class Combine, class Finish>
  __device__ __forceinline__ void reduce_in_teams(Share share, Combine combine, Finish finish) const {
    constexpr int kTeam = kMostClusterBlocks, kTeamsInWarp = cuda::kWarpSize / kTeam;
    const int team = threadIdx.x / kTeam, member = threadIdx.x % kTeam;
#pragma unroll 1
    for (int group = team; group - team % kTeamsInWarp < plan.groups; group += plan.threads / kTeam) {
      Value total = cuda::warp_reduce(group < plan.groups ? share(group, member) : Value{}, combine, kTeam);
      total = cuda::shuffle_xor(total, member);  // the first member's, since each rounds in its own order
      if (group < plan.groups) finish(total, group, member);
    }
  }
};

}  // namespace apex::group_norm
