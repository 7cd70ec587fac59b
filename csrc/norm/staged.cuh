// The engine under the norms' staged kernels, from Ampere on. One block to a multiprocessor strides over the rows.
//
// - A thread copies its part of the next row to shared memory without waiting, so memory stays busy while a row is
//   worked on. It reads only the columns that it copied itself.
// - Every access is an aligned vector, at any width. A row that starts inside a vector is seen through a window that
//   starts `phase` columns early. All of a thread's rows have one phase, so its columns never change, and their
//   weights and sums stay in registers.
// - From Hopper on, a cluster of blocks shares a row that is too long for one, a tile to each.
// - A step takes about as long however few threads have work, so it must take many rows. Kernels for 16-bit rows come
//   in two sizes, and the launch picks by the shape.
//
// Grids are (tiles, groups), and row_reducer.cuh has the shapes of blocks.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/chain.cuh"
#include "norm/norm.h"
#include "norm/row_reducer.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define APEX_HAS_STAGES 1
#else
#define APEX_HAS_STAGES 0
#endif

namespace apex::norm {

// Each returns false, having done nothing, if its kernel does not serve the operands on this card.
bool launch_staged(const Forward& args, Stream stream);
bool launch_staged(const Backward& args, Stream stream);

namespace staged {

constexpr int kThreads = 384;                   // which leaves each 168 registers
constexpr int kStages = 2;                      // on an H100 or an H200, more gain little
constexpr int kUsualHeld = 24, kMostHeld = 32;  // columns of a thread
constexpr int kMaxTiles = kMaxPosts * kWarpSize / kThreads;
constexpr int kStaticSharedBytes = 5 << 10;  // at least what the reductions take

// What a warp holds of one operand.
template <class T, int kHeld>
constexpr int kWarpBytes = kWarpSize * kHeld * sizeof(T);

struct Walk {
  int threads;      // of a row, in one block
  int lines;        // rows of a block
  int steps;        // rows of a thread; the last may not exist
  int warp_bytes;   // of one stage
  int stage_bytes;  // for all warps
  float per_column;
  bool is_full;  // or else no thread has anything in its last kPieceSize columns
};

// A thread's columns: kVectors vectors, a row's threads apart.
template <class X, int kHeld>
struct Window {
  static constexpr int kWidth = kPackBytes / sizeof(X), kVectors = kHeld / kWidth;
  using Values = float[kVectors][kWidth];

  int threads;
  int first;  // negative if its vector starts in the row before
  int left;   // columns from there to the end of the row
  int cut;    // the vector that the row ends inside, or -1

  static __device__ __forceinline__ int phase_of(int64_t row, int64_t width) {
    return static_cast<unsigned>(row) * static_cast<unsigned>(width) % kWidth;
  }

  __device__ __forceinline__ Window(Seat seat, int64_t row, int64_t width) : threads(seat.threads) {
    const int column = blockIdx.x * threads * kHeld + seat.thread * kWidth;
    first = pinned(seat.is_idle() ? static_cast<int>(width) : column - phase_of(row, width));
    left = pinned(static_cast<int>(width) - first);
    int found = -1;
    APEX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (to(v) > 0 && to(v) < kWidth) found = v;
    }
    cut = pinned(found);
  }

  __device__ __forceinline__ unsigned offset(int v) const { return v * threads * kWidth; }

  // The row has the elements of a vector from `from` up to `to`.
  __device__ __forceinline__ int from(int v) const { return v == 0 ? max(-first, 0) : 0; }
  __device__ __forceinline__ int to(int v) const { return left - static_cast<int>(offset(v)); }
  __device__ __forceinline__ bool has(int v, int i) const { return i >= from(v) && i < to(v); }

  // Hides that it is constant, where there are too many vectors for the edges of each to be kept in registers.
  __device__ __forceinline__ Window afresh() const {
    Window copy = *this;
    if constexpr (kVectors > 4) asm volatile("" : "+r"(copy.first), "+r"(copy.left), "+r"(copy.cut));
    return copy;
  }

  // It takes in vectors past the end of the row, which is quicker than a branch for each.
  template <class Function>
  static __device__ __forceinline__ void for_all(Walk walk, Function function) {
    constexpr int kAlways = (kHeld - kPieceSize) / kWidth;
    APEX_UNROLL
    for (int v = 0; v < kAlways; ++v) function(v);
    if (!walk.is_full) return;
    APEX_UNROLL
    for (int v = kAlways; v < kVectors; ++v) function(v);
  }

  // Of a weight or a bias, which is `absent` throughout if null. Columns that the row lacks get zeros.
  __device__ __forceinline__ void read(const void* data, DType dtype, float absent, float added, Values& values) const {
    visit(dtype, [&](auto zero) {
      const auto* mine = static_cast<const decltype(zero)*>(data) + first;
      APEX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        APEX_UNROLL
        for (int i = 0; i < kWidth; ++i) values[v][i] = data && has(v, i) ? widen(mine[offset(v) + i]) : absent;
      }
    });
    APEX_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      float& value = values[i / kWidth][i % kWidth];
      value = has(i / kWidth, i % kWidth) ? value + added : 0.0f;
    }
  }

  __device__ __forceinline__ void read_weight(Affine affine, Values& values) const {
    read(affine.weight, affine.dtype, 1.0f, affine.offset, values);
  }

  // Adding -0 changes nothing, not even the sign of a zero.
  __device__ __forceinline__ void read_bias(Affine affine, Values& values) const {
    read(affine.bias, affine.dtype, -0.0f, -0.0f, values);
  }

  // Rounds to T. `index` is that of the thread's first column in a row of the matrix.
  template <class T>
  __device__ __forceinline__ void store(const Values& values, T, void* matrix, int64_t index) const {
    T* const start = static_cast<T*>(tile_at(matrix, index, sizeof(T)));
    const Window now = afresh();
    Vector<T, kWidth> vectors[kVectors];
    APEX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      vectors[v] = Vector<T, kWidth>::of(values[v]);
      if (now.from(v) == 0 && now.to(v) >= kWidth) vectors[v].store(start + offset(v));
    }
    Vector<T, kWidth> edge = vectors[0];
    if (now.first < 0) edge.store_between(start, -now.first, kWidth);
    if (now.cut < 0) return;
    APEX_UNROLL
    for (int v = 1; v < kVectors; ++v) {
      // A test for equality would become an index, and move the vectors to local memory.
      APEX_UNROLL
      for (int i = 0; i < edge.kWords; ++i) edge.words[i] = v <= now.cut ? vectors[v].words[i] : edge.words[i];
    }
    edge.store_between(start + offset(now.cut), 0, min(now.to(now.cut), kWidth - 1));
  }

  // Beside a 16-bit X there are only operands of its type.
  template <class Function>
  static __device__ __forceinline__ void visit_beside(DType dtype, Function function) {
    if constexpr (sizeof(X) == 2) {
      function(X{});
    } else {
      visit(dtype, function);
    }
  }
};

// Reads only `bytes`, and fills up with zeros.
template <int kBytes, bool kThroughL1 = true>
__device__ __forceinline__ void copy_async(void* target, const void* source, int bytes = kBytes) {
  if constexpr (kBytes == 16 && !kThroughL1) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source),
                 "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

// A thread's part of a stage. Each operand of its warp has kWarpBytes there, `at` some offset.
template <class X>
struct Stage {
  static constexpr int kWidth = kPackBytes / sizeof(X);
  char* bytes;  // the warp's, plus a pack for each lane before this one

  // A vector of less than a pack leaves a gap, which the next one fills.
  template <class T>
  __device__ __forceinline__ T* slot(int at, unsigned v) const {
    constexpr int kBytes = kWidth * sizeof(T), kShares = kPackBytes / kBytes;
    return reinterpret_cast<T*>(bytes + at + v / kShares * kWarpSize * kPackBytes + v % kShares * kBytes);
  }

  // Four adjacent columns from the i-th on, where each has a float.
  __device__ __forceinline__ float* floats(int at, int i) const {
    return reinterpret_cast<float*>(bytes + at + i / 4 * kWarpSize * kPackBytes);
  }

  // Starts to fetch the thread's columns. A vector that the row ends in is filled up with zeros. Copies through
  // L1 are quicker, but the stages take their room from it, and leave enough for only two operands of 16 bits.
  template <class T, bool kThroughL1 = sizeof(T) == 2, int kHeld>
  __device__ __forceinline__ void fetch(int at, Window<X, kHeld> window, const void* matrix, int64_t index) const {
    const T* first = static_cast<const T*>(tile_at(matrix, index, sizeof(T)));
    window = window.afresh();
    APEX_UNROLL
    for (int v = 0; v < kHeld / kWidth; ++v) {
      if (window.to(v) >= kWidth) copy_async<kWidth * sizeof(T), kThroughL1>(slot<T>(at, v), first + window.offset(v));
    }
    if (const int v = window.cut; v >= 0) {
      copy_async<kWidth * sizeof(T), kThroughL1>(slot<T>(at, v), first + window.offset(v), window.to(v) * sizeof(T));
    }
  }

  // The elements before `from` read as zeros.
  template <class T>
  __device__ __forceinline__ void read(int at, int v, float* values, int from = 0) const {
    auto vector = Vector<T, kWidth>::load(slot<T>(at, v));
    vector.clear_before(from);
    vector.unpack(values);
  }
};

// The stage at some offset in shared memory, in which each warp has `warp_bytes`.
template <class X>
__device__ __forceinline__ Stage<X> stage_at(int offset, int warp_bytes) {
  const int warp = thread_in_block() / kWarpSize, lane = thread_in_block() % kWarpSize;
  const uint32_t address = pinned(shared_address(shared_memory()) + offset + warp * warp_bytes + lane * kPackBytes);
  return {static_cast<char*>(__cvta_shared_to_generic(address))};
}

// Calls `fetch(stage, row)` for each of the thread's rows that exists, `prepare()` once the first are under way, and
// `work(stage, row, exists)` for each row that has arrived. All threads of the grid work equally often.
template <class X, class Fetch, class Prepare, class Work>
__device__ __forceinline__ void walk_rows(Walk walk, int64_t rows, int64_t row, int row_step, Fetch fetch,
                                          Prepare prepare, Work work) {
  const auto exists = [&](int64_t index) { return static_cast<uint64_t>(index) < static_cast<uint64_t>(rows); };
  char* const mine = stage_at<X>(0, walk.warp_bytes).bytes;
  const auto start = [&](int stage, int64_t index) {
    if (exists(index)) fetch(Stage<X>{mine + stage * walk.stage_bytes}, index);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  // What is never fetched, such as a vector past the end of the row, reads as zeros.
  const auto clear = [&](int stage) {
#pragma unroll 1
    for (int at = 0; at < walk.warp_bytes; at += kWarpSize * kPackBytes) {
      *reinterpret_cast<uint4*>(mine + stage * walk.stage_bytes + at) = {};
    }
  };
  clear(0);
  start(0, row);
  clear(1);
  prepare();
#pragma unroll 1
  for (int step = 0; step < walk.steps; ++step, row += row_step) {
    start((step + 1) & 1, row + row_step);
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    work(Stage<X>{mine + (step & 1) * walk.stage_bytes}, row, exists(row));
  }
}

struct Needs {
  int64_t rows, width;
  int element_size;       // of X
  int column_bytes;       // in each stage
  int thread_bytes;       // likewise, beside its columns
  int kept_column_bytes;  // once, after the stages
  int64_t max_groups;
  bool has_residual;
  bool chained;
};

struct Plan {
  Walk walk;
  dim3 grid, block;
  int shared_bytes;
  bool keeps_up;  // with memory
};

// Whether a multiprocessor that takes so many columns at a step keeps memory busy. It needs fewer if a column has more
// bytes, or a step has neither a barrier nor ragged edges.
inline bool keeps_up(int64_t columns, int threads, int held, Needs needs) {
  const bool is_brief = threads <= kWarpSize && needs.width % kPieceSize == 0;
  return needs.element_size == 4 || 100 * columns >= (is_brief || needs.has_residual ? 62 : 85) * kThreads * held;
}

// The threads of a row that has one tile, and needs `needed`. They are whole warps or a power of two, unless the block
// then takes too few rows.
inline int threads_of_row(int needed, int max_threads, int held, Needs needs) {
  const int rounded = threads_for(needed, 2);
  if (needed <= kWarpSize) {
    // Three threads would make accesses that are too short.
    const bool packs = needed > 4 && !keeps_up(kThreads / rounded * needs.width, rounded, held, needs);
    return packs ? kWarpSize / (kWarpSize / needed) : rounded;
  }
  const int in_quads = static_cast<int>(ceil_div(needed, kQuad)) * kQuad;
  const bool straddles = in_quads <= 4 * kWarpSize && 4 * (max_threads / in_quads) >= 5 * (max_threads / rounded);
  return straddles ? in_quads : rounded;
}

// For a kernel whose threads hold so many columns. The plan is all zeros if that cannot serve.
inline Plan plan_for(const void* kernel, int held, Needs needs) {
  const int vector = kPackBytes / needs.element_size, major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8 || needs.width < vector) return {};  // in a shorter row, one vector could overhang both ends

  const int warp_bytes = kWarpSize * (held * needs.column_bytes + needs.thread_bytes);
  const int all_warp_bytes = kStages * warp_bytes + kWarpSize * held * needs.kept_column_bytes;
  const int shared_limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes;
  const int max_threads = std::min(kThreads, shared_limit / all_warp_bytes * kWarpSize);
  const int phase_step = std::gcd(static_cast<int>(needs.width % vector), vector);
  const int64_t span = needs.width + vector - phase_step, tiles = ceil_div(span, max_threads * held);
  if (tiles > (major >= 9 ? kMaxTiles : 1)) return {};
  const int needed = static_cast<int>(ceil_div(span, tiles * held));
  const int threads = tiles > 1 ? threads_for(needed, kWarpSize) : threads_of_row(needed, max_threads, held, needs);
  const int across = std::max(threads, kWarpSize), down = tiles > 1 ? 1 : max_threads / across;
  const int lines = across / threads * down, warps = static_cast<int>(ceil_div(across * down, kWarpSize));

  Plan plan = {{threads, lines}, dim3(static_cast<unsigned>(tiles)), dim3(across, down), warps * all_warp_bytes};
  plan.walk.warp_bytes = warp_bytes;
  plan.walk.stage_bytes = warps * warp_bytes;
  plan.walk.is_full = span > threads * (held - kPieceSize);
  plan.walk.per_column = 1.0f / static_cast<float>(needs.width);

  // Always the device's limit, so that host threads launching different widths cannot undercut each other.
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  int resident = multiprocessors;
  if (tiles > 1) {
    cudaLaunchAttribute cluster = cluster_of(plan.grid.x);
    const cudaLaunchConfig_t config = {plan.grid, plan.block, static_cast<size_t>(plan.shared_bytes),
                                       nullptr,   &cluster,   1};
    const bool allowed = tiles <= kPortableCluster ||
                         cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) == cudaSuccess;
    if (!allowed || cudaOccupancyMaxActiveClusters(&resident, kernel, &config) != cudaSuccess) {
      cudaGetLastError();  // the card has no clusters of this size
      return {};
    }
  }

  // Unless one step takes every row, a step must be a whole number of periods of the phase.
  int64_t groups = std::min<int64_t>(resident, needs.max_groups);
  const int period = vector / phase_step, multiple = period / std::gcd(period, lines);
  groups = groups * lines >= needs.rows ? ceil_div(needs.rows, lines) : groups / multiple * multiple;
  if (groups == 0 || needs.rows / (groups * lines) >= INT32_MAX) return {};
  plan.grid.y = static_cast<unsigned>(groups);
  plan.walk.steps = static_cast<int>(ceil_div(needs.rows, groups * lines));
  plan.keeps_up = keeps_up(groups * lines * needs.width / multiprocessors, threads, held, needs);
  return plan;
}

// The kernels for kUsualHeld and kMostHeld columns. The second may be null.
template <class Args>
struct Kernels {
  void (*usual)(Args, Walk);
  void (*larger)(Args, Walk);
};

// Returns the number of groups, or 0 if it launched nothing. A failure shows in the next `last_launch`.
template <class Args>
int launch(Kernels<Args> kernels, const Args& args, Needs needs, Stream stream) {
  auto kernel = kernels.usual;
  Plan plan = plan_for(reinterpret_cast<const void*>(kernel), kUsualHeld, needs);
  if (plan.walk.steps == 0) return 0;
  if (kernels.larger && !plan.keeps_up && plan.walk.steps > 2) {
    // Its steps and its start take longer, and it needs eight threads to a row for its accesses to fill a cache line.
    const Plan other = plan_for(reinterpret_cast<const void*>(kernels.larger), kMostHeld, needs);
    if (other.walk.threads >= 8 && 7 * (int64_t{other.walk.steps} + 1) <= 6 * int64_t{plan.walk.steps}) {
      kernel = kernels.larger;
      plan = other;
    }
  }

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {plan.grid, plan.block, static_cast<size_t>(plan.shared_bytes),
                               static_cast<cudaStream_t>(stream), attributes};
  if (plan.grid.x > 1) attributes[config.numAttrs++] = cluster_of(plan.grid.x);
  if (needs.chained && can_chain()) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchKernelEx(&config, kernel, args, plan.walk);
  return static_cast<int>(plan.grid.y);
}

}  // namespace staged
}  // namespace apex::norm
