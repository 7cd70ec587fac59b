// The engine under the norms' staged kernels, from Ampere on. One block to a multiprocessor strides over the rows.
//
// - A thread copies its part of the next row to shared memory without waiting, so memory stays busy while a row is
//   worked on. It reads only what it copied itself.
// - Every access is an aligned vector, at any width. A row that starts inside a vector is seen through a window that
//   starts `phase` columns early. All of a thread's rows have one phase, so its columns never change, and their
//   weights and sums stay in registers.
// - From Hopper on, a cluster of blocks shares a row that is too long for one, a tile to each.
//
// Grids are (tiles, groups), and blocks are (threads per row, rows).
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

constexpr int kThreads = 384;  // which leaves each 168 registers
constexpr int kHeld = 24;      // columns of a thread
constexpr int kStages = 2;     // on an H100, more gain nothing
constexpr int kMaxTiles = kMaxPosts * kWarpSize / kThreads;
constexpr int kStaticSharedBytes = 5 << 10;  // at least what the reductions take

// What a warp holds of one operand.
template <class T>
constexpr int kWarpBytes = kWarpSize * kHeld * sizeof(T);

struct Walk {
  int steps;        // rows of a thread; the last may not exist
  int warp_bytes;   // of one stage
  int stage_bytes;  // for all warps
  float per_column;
  bool is_full;  // or else no thread has anything in its last third
};

// Makes the assembler keep a value in a register, where it would work it out again at each use.
__device__ __forceinline__ int pinned(int value) { return __shfl_xor_sync(kAllLanes, value, 0); }

// A thread's columns: kVectors vectors, a row's threads apart.
template <class X>
struct Window {
  static constexpr int kWidth = kPackBytes / sizeof(X), kVectors = kHeld / kWidth;
  using Values = float[kVectors][kWidth];

  int first;  // negative if its vector starts in the row before
  int left;   // columns from there to the end of the row
  int cut;    // the vector that the row ends inside, or -1

  static __device__ __forceinline__ int phase_of(int64_t row, int64_t width) {
    return static_cast<unsigned>(row) * static_cast<unsigned>(width) % kWidth;
  }

  __device__ __forceinline__ Window(int64_t row, int64_t width)
      : first(pinned(static_cast<int>(blockIdx.x * blockDim.x * kHeld + threadIdx.x * kWidth) - phase_of(row, width))),
        left(pinned(static_cast<int>(width) - first)) {
    int found = -1;
    APEX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (to(v) > 0 && to(v) < kWidth) found = v;
    }
    cut = pinned(found);
  }

  __device__ __forceinline__ unsigned offset(int v) const { return v * blockDim.x * kWidth; }

  // The row has the elements of a vector from `from` up to `to`.
  __device__ __forceinline__ int from(int v) const { return v == 0 ? max(-first, 0) : 0; }
  __device__ __forceinline__ int to(int v) const { return left - static_cast<int>(offset(v)); }
  __device__ __forceinline__ bool has(int v, int i) const { return i >= from(v) && i < to(v); }

  // Hides that it is constant, where there are too many vectors for the edges of each to be kept in registers.
  __device__ __forceinline__ Window afresh() const {
    Window copy = *this;
    if constexpr (kVectors > 3) asm volatile("" : "+r"(copy.first), "+r"(copy.left), "+r"(copy.cut));
    return copy;
  }

  // It takes in vectors past the end of the row, which is quicker than a branch for each.
  template <class Function>
  static __device__ __forceinline__ void for_all(Walk walk, Function function) {
    APEX_UNROLL
    for (int v = 0; v < 2 * kVectors / 3; ++v) function(v);
    if (!walk.is_full) return;
    APEX_UNROLL
    for (int v = 2 * kVectors / 3; v < kVectors; ++v) function(v);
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
    APEX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (now.to(v) > 0) Vector<T, kWidth>::of(values[v]).store_between(start + offset(v), now.from(v), now.to(v));
    }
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

__device__ __forceinline__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// A thread's part of a stage. Each operand of its warp has kWarpBytes there, `at` some offset.
template <class X>
struct Stage {
  static constexpr int kWidth = Window<X>::kWidth;
  char* bytes;  // the warp's, plus a pack for each lane before this one

  // A vector of less than a pack leaves a gap, which the next one fills.
  template <class T>
  __device__ __forceinline__ T* slot(int at, unsigned v) const {
    constexpr int kBytes = kWidth * sizeof(T), kShares = kPackBytes / kBytes;
    return reinterpret_cast<T*>(bytes + at + v / kShares * kWarpSize * kPackBytes + v % kShares * kBytes);
  }

  // Of kHeld floats.
  __device__ __forceinline__ float& column(int at, int i) const {
    return reinterpret_cast<float*>(reinterpret_cast<float4*>(bytes + at) + i / 4 * kWarpSize)[i % 4];
  }

  // Starts to fetch the thread's columns. A vector that the row ends in is filled up with zeros. Copies through
  // L1 are quicker, but the stages take their room from it, and leave enough for only two operands of 16 bits.
  template <class T, bool kThroughL1 = sizeof(T) == 2>
  __device__ __forceinline__ void fetch(int at, Window<X> window, const void* matrix, int64_t index) const {
    const T* first = static_cast<const T*>(tile_at(matrix, index, sizeof(T)));
    window = window.afresh();
    APEX_UNROLL
    for (int v = 0; v < Window<X>::kVectors; ++v) {
      if (window.to(v) >= kWidth) copy_async<kWidth * sizeof(T), kThroughL1>(slot<T>(at, v), first + window.offset(v));
    }
    if (const int v = window.cut; v >= 0) {
      copy_async<kWidth * sizeof(T), kThroughL1>(slot<T>(at, v), first + window.offset(v), window.to(v) * sizeof(T));
    }
  }

  // The elements before `from` read as zeros.
  template <class T>
  __device__ __forceinline__ void read(int at, int v, float* values, int from = 0, bool present = true) const {
    auto vector = present ? Vector<T, kWidth>::load(slot<T>(at, v)) : Vector<T, kWidth>{};
    vector.clear_before(from);
    vector.unpack(values);
  }
};

// The stage at some offset in shared memory, in which each warp has `warp_bytes`.
template <class X>
__device__ __forceinline__ Stage<X> stage_at(int offset, int warp_bytes) {
  const int warp = thread_in_block() / kWarpSize, lane = thread_in_block() % kWarpSize;
  return {shared_memory() + pinned(offset + warp * warp_bytes + lane * kPackBytes)};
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
  start(0, row);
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
  int element_size;     // of X
  int warp_bytes;       // for each stage
  int kept_warp_bytes;  // once, after the stages
  int64_t max_groups;
  bool chained;
};

// Returns the number of groups, or 0 if it launched nothing. A failure shows in the next `last_launch`.
template <class Args>
int launch(void (*kernel)(Args, Walk), const Args& args, Needs needs, Stream stream) {
  const int vector = kPackBytes / needs.element_size, major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8 || needs.width < vector) return 0;  // in a shorter row, one vector could overhang both ends

  const int shared_limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes;
  const int max_threads =
      std::min(kThreads, shared_limit / (kStages * needs.warp_bytes + needs.kept_warp_bytes) * kWarpSize);
  const int phase_step = std::gcd(static_cast<int>(needs.width % vector), vector);
  const int64_t span = needs.width + vector - phase_step, tiles = ceil_div(span, max_threads * kHeld);
  if (tiles > (major >= 9 ? kMaxTiles : 1)) return 0;
  const int needed = static_cast<int>(ceil_div(span, tiles * kHeld));
  int threads = threads_for(needed, 2);
  // Rows may straddle warps, where that lets a block take more of them.
  const int in_quads = static_cast<int>(ceil_div(needed, kQuad)) * kQuad;
  const bool may_straddle = tiles == 1 && needed > kWarpSize && in_quads <= 4 * kWarpSize;
  if (may_straddle && 4 * (max_threads / in_quads) >= 5 * (max_threads / threads)) threads = in_quads;
  const int rows = tiles > 1 ? 1 : max_threads / threads, warps = static_cast<int>(ceil_div(threads * rows, kWarpSize));

  Walk walk{};
  walk.warp_bytes = needs.warp_bytes;
  walk.stage_bytes = warps * needs.warp_bytes;
  walk.is_full = 3 * span > 2 * threads * kHeld;
  walk.per_column = 1.0f / static_cast<float>(needs.width);

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(tiles)), dim3(threads, rows)};
  config.dynamicSmemBytes = kStages * walk.stage_bytes + warps * needs.kept_warp_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  // Always the device's limit, so that host threads launching different widths cannot undercut each other.
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  int resident = device_attribute(cudaDevAttrMultiProcessorCount);
  if (tiles > 1) {
    attributes[config.numAttrs++] = cluster_of(config.gridDim.x);
    const bool allowed = tiles <= kPortableCluster ||
                         cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) == cudaSuccess;
    if (!allowed || cudaOccupancyMaxActiveClusters(&resident, kernel, &config) != cudaSuccess) {
      cudaGetLastError();  // the card has no clusters of this size
      return 0;
    }
  }

  // Unless one step takes every row, a step must be a whole number of periods of the phase.
  int64_t groups = std::min<int64_t>(resident, needs.max_groups);
  const int period = vector / phase_step, multiple = period / std::gcd(period, rows);
  groups = groups * rows >= needs.rows ? ceil_div(needs.rows, rows) : groups / multiple * multiple;
  if (groups == 0 || needs.rows / (groups * rows) >= INT32_MAX) return 0;
  config.gridDim.y = static_cast<unsigned>(groups);
  walk.steps = static_cast<int>(ceil_div(needs.rows, groups * rows));

  if (needs.chained && can_chain()) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchKernelEx(&config, kernel, args, walk);
  return static_cast<int>(groups);
}

}  // namespace staged
}  // namespace apex::norm
