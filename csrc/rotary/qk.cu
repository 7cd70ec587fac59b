// A thread keeps to eight channels, in a few heads of one token at a time, so that they share its table entries and
// weights. The lanes of a head lie along the block's x. Partners are read a second time, which L1 serves.
#include <algorithm>

#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/reduce.cuh"
#include "cuda/status.cuh"
#include "cuda/vector.cuh"
#include "rotary/qk.h"

namespace apex::rotary {
namespace {

using namespace cuda;

constexpr int kThreads = kColumnSumThreads;
constexpr int kSize = 8;
static_assert(kMaxChannels == kThreads * kSize && kMaxNormedChannels == kWarpSize * kSize);
using Values = float[kSize];

enum class Mode { kRotate, kNormForward, kNormBackward };

// kPacked: every run of kSize channels is aligned, in all operands, and so is the run of its partners.
template <class T, Mode kMode, bool kPacked>
struct Form {
  static constexpr int kHeads = sizeof(T) == 2 && kPacked ? 4 : 2;  // in flight
  // The most blocks on a multiprocessor that leave enough registers.
  static constexpr int kResident = kMode == Mode::kNormBackward ? 1 + kPacked
                                   : !kPacked                   ? 2
                                   : kMode == Mode::kRotate     ? 4
                                                                : 3;
};

// One thread's channels.
template <bool kPacked>
struct Lane {
  const QkProblem& problem;
  const bool whole_runs;  // its own channels can be moved at once, even if their partners cannot
  const int first = threadIdx.x * kSize, pairs = problem.width / 2;

  __device__ __forceinline__ bool exists(int i = 0) const { return first + (kPacked ? 0 : i) < problem.channels; }
  __device__ __forceinline__ bool rotates(int i = 0) const { return first + (kPacked ? 0 : i) < problem.width; }
  __device__ __forceinline__ bool leads(int i) const {
    return problem.adjacent ? i % 2 == 0 : first + (kPacked ? 0 : i) < pairs;
  }
  __device__ __forceinline__ int partner(int i) const {
    return first + (problem.adjacent ? i ^ 1 : leads(i) ? i + pairs : i - pairs);
  }

  template <class T>
  __device__ __forceinline__ Vector<T, kSize> load(const T* head) const {
    if (!kPacked && !whole_runs) {
      Values values = {};
      read(head, false, values);
      return Vector<T, kSize>::of(values);
    }
    return Vector<T, kSize>::load(head + first);
  }

  template <class T>
  __device__ __forceinline__ void store(T* head, const Values& values) const {
    if (kPacked || whole_runs) {
      Vector<T, kSize>::of(values).store(head + first);
    } else {
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (exists(i)) head[first + i] = narrow<T>(values[i]);
      }
    }
  }

  // The values at these channels, or at their partners, of a head, a weight or a table. Others are left as they are.
  template <class T>
  __device__ __forceinline__ void read(const T* row, bool of_partners, Values& values) const {
    if (!kPacked) {
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (of_partners ? rotates(i) : exists(i)) values[i] = widen(row[of_partners ? partner(i) : first + i]);
      }
    } else if (of_partners ? rotates() : exists()) {
      auto run = Vector<T, kSize>::load(row + (of_partners && !problem.adjacent ? partner(0) : first));
      if (of_partners && problem.adjacent) run.swap_neighbours();
      run.unpack(values);
    }
  }

  template <class T>
  __device__ __forceinline__ void read_table(const T* row, bool of_partners, Values& values) const {
    if (!kPacked) {
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) {
        if (!rotates(i)) continue;
        const int pair = problem.adjacent ? (first + i) / 2 : min(first + i, partner(i));
        values[i] = widen(row[problem.per_pair ? pair : of_partners ? partner(i) : first + i]);
      }
    } else if (!rotates()) {
      return;
    } else if (!problem.per_pair) {
      read(row, of_partners, values);
    } else if (!problem.adjacent) {
      Vector<T, kSize>::load(row + min(first, partner(0))).unpack(values);
    } else {
      float of_pairs[kSize / 2];
      Vector<T, kSize / 2>::load(row + first / 2).unpack(of_pairs);
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) values[i] = of_pairs[i / 2];
    }
  }

  __device__ __forceinline__ void read_gains(AnyArray weight, bool of_partners, Values& gains) const {
    APEX_UNROLL
    for (float& gain : gains) gain = 1.0f;
    if (!weight.data) return;
    visit(weight.dtype, [&](auto zero) { read(static_cast<const decltype(zero)*>(weight.data), of_partners, gains); });
    APEX_UNROLL
    for (float& gain : gains) gain += problem.offset;
  }
};

// A few heads of one token: `head`, and those at multiples of `head_step` after it.
struct Item {
  unsigned sample, position, head, head_step;

  template <class T>
  __device__ __forceinline__ T* in(const Heads& heads, int k) const {
    return static_cast<T*>(heads.data) + sample * heads.batch_stride + position * heads.position_stride +
           head * heads.head_stride + k * (head_step * heads.head_stride);
  }
};

// A channel becomes kept·itself + taken·its partner.
template <bool kPacked>
__device__ __forceinline__ void read_factors(const Lane<kPacked>& lane, const Item& item, Values& kept, Values& taken) {
  const QkProblem& problem = lane.problem;
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) kept[i] = 1.0f, taken[i] = 0.0f;
  visit(problem.table_dtype, [&](auto zero) {
    using Entry = const decltype(zero);
    const Item token = {item.sample, item.position, 0, 0};
    lane.read_table(token.in<Entry>(problem.cosines, 0), false, kept);
    lane.read_table(token.in<Entry>(problem.sines, 0), problem.backward, taken);
  });
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) taken[i] *= lane.leads(i) != (problem.backward != problem.negated) ? -1.0f : 1.0f;
}

__device__ __forceinline__ float dot(const Values& a, const Values& b) {
  float total = 0.0f;
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) total = fmaf(a[i], b[i], total);
  return total;
}

// Turns the gradient of the norm's output into that of its input x, and adds to the weight's.
__device__ __forceinline__ void undo_norm(float eps, float per_channel, const Values& x, const Values& gains,
                                          Values& grads, Values& weight_sums) {
  Values weighted;
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) weighted[i] = grads[i] * gains[i];
  const float2 sums = warp_reduce(float2{dot(x, x), dot(x, weighted)}, Sum{}, blockDim.x);
  const float rstd = rsqrtf(fmaf(sums.x, per_channel, eps)), along = sums.y * per_channel * rstd;
  APEX_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const float unit = x[i] * rstd;
    weight_sums[i] = fmaf(grads[i], unit, weight_sums[i]);
    grads[i] = rstd * fmaf(-unit, along, weighted[i]);
  }
}

// With a norm, every thread of a warp must come here, whether or not its item exists.
template <class T, Mode kMode, bool kPacked>
__device__ __forceinline__ void do_item(const Lane<kPacked>& lane, const Side& side, const Item& item, bool exists,
                                        float per_channel, Values& weight_sums) {
  constexpr int kHeads = Form<T, kMode, kPacked>::kHeads;
  const auto has = [&](int k) { return exists && lane.exists() && item.head + k * item.head_step < side.heads; };
  Vector<T, kSize> sources[kHeads] = {}, saved[kHeads] = {};
  APEX_UNROLL
  for (int k = 0; k < kHeads; ++k) {
    if (has(k)) sources[k] = lane.load(item.in<const T>(side.source, k));
    if (has(k) && kMode == Mode::kNormBackward) saved[k] = lane.load(item.in<const T>(side.saved, k));
  }
  Values kept, taken, gains;
  read_factors(lane, item, kept, taken);
  if (kMode == Mode::kNormForward) {
    lane.read_gains(side.weight, true, gains);
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) taken[i] *= gains[i];
    lane.read_gains(side.weight, false, gains);
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) kept[i] *= gains[i];
  } else if (kMode == Mode::kNormBackward) {
    lane.read_gains(side.weight, false, gains);
  }

  APEX_UNROLL
  for (int k = 0; k < kHeads; ++k) {
    Values own, values = {};
    sources[k].unpack(own);
    if (has(k)) lane.read(item.in<const T>(side.source, k), true, values);
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(own[i], kept[i], values[i] * taken[i]);
    if (kMode == Mode::kNormForward) {
      const float squares = warp_reduce(dot(own, own), Sum{}, blockDim.x);
      const float rstd = rsqrtf(fmaf(squares, per_channel, lane.problem.eps));
      APEX_UNROLL
      for (float& value : values) value *= rstd;
    } else if (kMode == Mode::kNormBackward) {
      saved[k].unpack(own);
      // An absent head is all zeros, which must not meet an eps of 0.
      undo_norm(has(k) ? lane.problem.eps : 1.0f, per_channel, own, gains, values, weight_sums);
    }
    if (has(k)) lane.store(item.in<T>(side.target, k), values);
  }
}

// Blocks stride over the items of the queries, and then over those of the keys.
template <class T, Mode kMode, bool kPacked>
__global__ void __launch_bounds__(kThreads, (Form<T, kMode, kPacked>::kResident))
    qk_kernel(const __grid_constant__ QkProblem problem, const bool whole_runs, const float per_channel) {
  constexpr int kHeads = Form<T, kMode, kPacked>::kHeads;
  const Lane<kPacked> lane = {problem, whole_runs};
  const auto positions = static_cast<unsigned>(problem.positions);
  if (kMode == Mode::kNormBackward && problem.partials) admit_next_kernel();
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    const Side& side = problem.sides[which];
    const unsigned groups = (side.heads + kHeads - 1) / kHeads;
    const unsigned items = static_cast<unsigned>(problem.batch) * positions * groups;
    Values weight_sums = {};
    for (unsigned start = blockIdx.x * blockDim.y; start < items; start += gridDim.x * blockDim.y) {
      const unsigned index = min(start + threadIdx.y, items - 1), token = index / groups;
      const Item item = {token / positions, token % positions, index % groups, groups};
      do_item<T, kMode>(lane, side, item, start + threadIdx.y < items, per_channel, weight_sums);
    }
    if (kMode == Mode::kNormBackward && side.grad_weight.data) {
      __syncthreads();
      write_column_sums(weight_sums, problem.channels, problem.partials + (2 * blockIdx.x + which) * problem.channels);
    }
  }
}

bool is_aligned(const Heads& heads, DType dtype) {
  const int64_t strides = heads.batch_stride | heads.position_stride | heads.head_stride;
  return is_pack_aligned(heads.data) && strides * size_of(dtype) % kPackBytes == 0;
}

bool has_whole_runs(const QkProblem& problem) {
  return problem.channels % kSize == 0 && std::all_of(problem.sides, problem.sides + 2, [&](const Side& side) {
           return is_aligned(side.source, problem.dtype) && is_aligned(side.target, problem.dtype) &&
                  is_aligned(side.saved, problem.dtype);
         });
}

bool is_packed(const QkProblem& problem) {
  return has_whole_runs(problem) && problem.width % (problem.adjacent ? kSize : 2 * kSize) == 0 &&
         is_aligned(problem.cosines, problem.table_dtype) && is_aligned(problem.sines, problem.table_dtype) &&
         is_pack_aligned(problem.sides[0].weight.data) && is_pack_aligned(problem.sides[1].weight.data);
}

template <class T, Mode kMode, bool kPacked>
Status launch(const QkProblem& problem, Stream stream) {
  using Chosen = Form<T, kMode, kPacked>;
  const auto& [queries, keys] = problem.sides;
  unsigned lanes = static_cast<unsigned>(ceil_div(problem.channels, kSize));
  while (problem.normed && lanes & (lanes - 1)) ++lanes;  // reductions take a power of two
  const dim3 threads(lanes, kThreads / lanes);

  const int64_t items =
      problem.batch * problem.positions * ceil_div(std::max(queries.heads, keys.heads), Chosen::kHeads);
  if (items > INT32_MAX / 2) return {"the rotary embedding has too many tokens for one launch; split the batch"};
  int64_t blocks = std::max<int64_t>(ceil_div(items, threads.y), 1);
  if (problem.partials) {
    const int64_t resident = device_attribute(cudaDevAttrMultiProcessorCount) * Chosen::kResident;
    blocks = std::min({blocks, resident, problem.slabs});
  }
  qk_kernel<T, kMode, kPacked><<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(
      problem, has_whole_runs(problem), 1.0f / static_cast<float>(problem.channels));
  if (problem.partials) {
    add_partials({problem.partials, static_cast<int>(blocks), 2, problem.channels}, queries.grad_weight,
                 keys.grad_weight, stream);
  }
  return last_launch();
}

template <class T, bool kPacked>
Status launch_in_mode(const QkProblem& problem, Stream stream) {
  if (!problem.normed) return launch<T, Mode::kRotate, kPacked>(problem, stream);
  return problem.backward ? launch<T, Mode::kNormBackward, kPacked>(problem, stream)
                          : launch<T, Mode::kNormForward, kPacked>(problem, stream);
}

}  // namespace

Status rotate_qk(const QkProblem& problem, Stream stream) {
  if (problem.channels == 0) return {};
  return dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    return is_packed(problem) ? launch_in_mode<T, true>(problem, stream) : launch_in_mode<T, false>(problem, stream);
  });
}

}  // namespace apex::rotary
