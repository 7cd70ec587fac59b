// A thread keeps to eight channels, in a few heads of one token at a time, so that they share its table entries and
// weights. The lanes of a head lie along the block's x. Partners are read a second time, which L1 serves; but under a
// norm a head lies within a warp, and whole runs of partners come by shuffles.
#include <algorithm>

#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/rows.cuh"
#include "cuda/status.cuh"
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

  // The partners of a packed run, from the lane that holds them. A lane that does not rotate gets its own run back.
  template <class T>
  __device__ __forceinline__ void exchange(Vector<T, kSize> run, Values& values) const {
    if (problem.adjacent) {
      run.swap_neighbours();
    } else {
      const int source = rotates() ? partner(0) / kSize : threadIdx.x;
      APEX_UNROLL
      for (uint32_t& word : run.words) word = __shfl_sync(kAllLanes, word, source, blockDim.x);
    }
    run.unpack(values);
  }
};

// Where an item's heads lie in one tensor.
template <class T>
struct HeadsAt {
  T* first;
  int64_t step;

  __device__ __forceinline__ T* operator[](int k) const { return first + k * step; }
};

// A few heads of one token: `head`, and those at multiples of `head_step` after it.
struct Item {
  unsigned sample, position, head, head_step;

  template <class T>
  __device__ __forceinline__ HeadsAt<T> in(const Heads& heads) const {
    const int64_t offset = sample * heads.batch_stride + position * heads.position_stride + head * heads.head_stride;
    int64_t step = head_step * heads.head_stride;
    asm("" : "+l"(step));  // or the compiler would repeat this product for every access
    return {static_cast<T*>(tile_at(heads.data, offset, sizeof(T))), step};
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
    lane.read_table(token.in<Entry>(problem.cosines).first, false, kept);
    lane.read_table(token.in<Entry>(problem.sines).first, problem.backward, taken);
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

// Sums each along a head. Done side by side, the shuffles hide each other's latency.
template <int kCount>
__device__ __forceinline__ void sum_over_lanes(float (&sums)[kCount]) {
#pragma unroll 1
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
    APEX_UNROLL
    for (float& sum : sums) sum += shuffle_xor(sum, distance);
  }
}

// With a norm, every thread of a warp must come here, whether or not its item exists.
template <class T, Mode kMode, bool kPacked>
__device__ __forceinline__ void do_item(const Lane<kPacked>& lane, const Side& side, const Item& item, bool exists,
                                        float per_channel, const Values& gains, Values& weight_sums) {
  constexpr int kHeads = Form<T, kMode, kPacked>::kHeads;
  constexpr bool kExchanges = kPacked && kMode != Mode::kRotate;
  const int heads_left = exists && lane.exists() ? side.heads - item.head : 0;
  const auto has = [&](int k) { return static_cast<int>(k * item.head_step) < heads_left; };
  const auto source = item.in<const T>(side.source);
  Vector<T, kSize> sources[kHeads] = {}, saved[kHeads] = {};
  APEX_UNROLL
  for (int k = 0; k < kHeads; ++k) {
    if (has(k)) sources[k] = lane.load(source[k]);
  }
  if constexpr (kMode == Mode::kNormBackward) {
    const auto x = item.in<const T>(side.saved);
    APEX_UNROLL
    for (int k = 0; k < kHeads; ++k) {
      if (has(k)) saved[k] = lane.load(x[k]);
    }
  }

  Values kept, taken;
  read_factors(lane, item, kept, taken);
  const auto turn = [&](int k, Values& values) {
    Values own, partners = {};
    sources[k].unpack(own);
    if constexpr (kExchanges) {
      lane.exchange(sources[k], partners);
    } else if (has(k)) {
      lane.read(source[k], true, partners);
    }
    APEX_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(own[i], kept[i], partners[i] * taken[i]);
  };
  const auto target = item.in<T>(side.target);

  if constexpr (kMode == Mode::kNormBackward) {
    Values grads[kHeads], x;
    float sums[2 * kHeads];
    APEX_UNROLL
    for (int k = 0; k < kHeads; ++k) {
      turn(k, grads[k]);
      saved[k].unpack(x);
      sums[2 * k] = dot(x, x);
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) x[i] *= gains[i];
      sums[2 * k + 1] = dot(x, grads[k]);
    }
    sum_over_lanes(sums);
    APEX_UNROLL
    for (int k = 0; k < kHeads; ++k) {
      if (!has(k)) break;
      const float rstd = rsqrtf(fmaf(sums[2 * k], per_channel, lane.problem.eps));
      const float along = sums[2 * k + 1] * per_channel * rstd * rstd;
      saved[k].keep_packed();
      saved[k].unpack(x);
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const float scaled = grads[k][i] * rstd;
        weight_sums[i] = fmaf(scaled, x[i], weight_sums[i]);
        grads[k][i] = fmaf(scaled, gains[i], -x[i] * (along * rstd));
      }
      lane.store(target[k], grads[k]);
    }
  } else {
    Values values;
    float squares[kHeads];
    if constexpr (kMode == Mode::kNormForward) {
      if constexpr (kExchanges) {
        lane.exchange(Vector<float, kSize>::of(gains), values);
      } else {
        lane.read_gains(side.weight, true, values);
      }
      APEX_UNROLL
      for (int i = 0; i < kSize; ++i) kept[i] *= gains[i], taken[i] *= values[i];
      APEX_UNROLL
      for (int k = 0; k < kHeads; ++k) {
        sources[k].unpack(values);
        squares[k] = dot(values, values);
        sources[k].keep_packed();
      }
      sum_over_lanes(squares);
    }
    APEX_UNROLL
    for (int k = 0; k < kHeads; ++k) {
      turn(k, values);
      if constexpr (kMode == Mode::kNormForward) {
        const float rstd = rsqrtf(fmaf(squares[k], per_channel, lane.problem.eps));
        APEX_UNROLL
        for (float& value : values) value *= rstd;
      }
      if (has(k)) lane.store(target[k], values);
    }
  }
}

APEX_HD unsigned groups_of(const Side& side, int heads_per_item) {
  return (side.heads + heads_per_item - 1) / heads_per_item;
}

// Blocks take turns at tiles of items: those of the queries, and then those of the keys.
template <class T, Mode kMode, bool kPacked>
__global__ void __launch_bounds__(kThreads, (kResidentBound<Form<T, kMode, kPacked>::kResident>))
    qk_kernel(const __grid_constant__ QkProblem problem, const bool whole_runs, const float per_channel,
              const uint2 tiles_of_sides) {
  const Lane<kPacked> lane = {problem, whole_runs};
  const auto positions = static_cast<unsigned>(problem.positions);
  if (kMode == Mode::kNormBackward && problem.partials) admit_next_kernel();
  unsigned tile = blockIdx.x;
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    const Side& side = problem.sides[which];
    const unsigned tiles = which == 0 ? tiles_of_sides.x : tiles_of_sides.y;
    Values weight_sums = {};
    if (tile < tiles) {
      const unsigned groups = groups_of(side, Form<T, kMode, kPacked>::kHeads);
      const unsigned items = static_cast<unsigned>(problem.batch) * positions * groups;
      Values gains;
      if (kMode != Mode::kRotate) lane.read_gains(side.weight, false, gains);
      do {
        const unsigned place = tile * blockDim.y + threadIdx.y, index = min(place, items - 1), token = index / groups;
        const Item item = {token / positions, token % positions, index % groups, groups};
        do_item<T, kMode>(lane, side, item, place < items, per_channel, gains, weight_sums);
        tile += gridDim.x;
      } while (kMode != Mode::kRotate && tile < tiles);
    }
    tile -= tiles;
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

  const int64_t tokens = problem.batch * problem.positions;
  if (tokens * groups_of(queries, Chosen::kHeads) + tokens * groups_of(keys, Chosen::kHeads) > INT32_MAX / 2) {
    return {"the rotary embedding has too many tokens for one launch; split the batch"};
  }
  const auto tiles_of = [&](const Side& side) {
    return static_cast<unsigned>(ceil_div(tokens * groups_of(side, Chosen::kHeads), threads.y));
  };
  const uint2 tiles = {tiles_of(queries), tiles_of(keys)};
  int64_t blocks = std::max(tiles.x + tiles.y, 1u);
  // With a norm, blocks stay to share their weights and their sums among many tiles.
  if (problem.normed) {
    blocks = std::min<int64_t>(blocks, device_attribute(cudaDevAttrMultiProcessorCount) * Chosen::kResident);
  }
  if (problem.partials) blocks = std::min(blocks, problem.slabs);
  qk_kernel<T, kMode, kPacked><<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(
      problem, has_whole_runs(problem), 1.0f / static_cast<float>(problem.channels), tiles);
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
