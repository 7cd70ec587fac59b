// The norms' forward pass. A row that a block or a cluster can hold is read once; a longer one is read again, last tile
// first. Most rows that would be read in less than whole packs go to staged_forward.cu.
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "norm/formulas.cuh"
#include "norm/staged.cuh"

namespace apex::norm {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 128;
constexpr int kTileThreads = 256;
static_assert(kPortableCluster * kMaxRowThreads <= kMaxPosts * kWarpSize);
// How far ahead a block asks L2 for a later block's rows. On an H100, 2 to 6 MB gain 2% alike.
constexpr int kPrefetchBytes = 4 << 20;

template <int kWidth>
using Held = PieceValues[kPieces<kWidth>];

template <class X, int kWidth>
__device__ __forceinline__ void load_tile(const void* matrix, int64_t offset, int end, Piece<X, kWidth>* pieces) {
  const void* tile = tile_at(matrix, offset, sizeof(X));
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) pieces[p] = Piece<X, kWidth>::load(tile, {p, end});
}

template <class X, int kWidth>
__device__ __forceinline__ void add_to_tile(const Forward& args, int64_t offset, int end, Piece<X, kWidth>* pieces) {
  const int addend_size = size_of(args.addend.dtype);
  const void* addend = tile_at(args.addend.data, offset, addend_size);
  void* sum = tile_at(args.sum, offset, sizeof(X));
  prefetch(addend, end * addend_size);
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    const Columns<kWidth> columns(p, end);
    if (!columns.any()) break;
    PieceValues values;
    pieces[p].unpack(values);
    add_from(addend, args.addend.dtype, columns, values);
    pieces[p] = Piece<X, kWidth>::of(values);
    pieces[p].store(sum, columns);
  }
}

// Returns the sum of what is left. Columns past the end stay zero.
template <int kWidth>
__device__ __forceinline__ float subtract(float pivot, int end, Held<kWidth>& held) {
  float total = 0.0f;
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    const Columns<kWidth> columns(p, end);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) held[p][i] -= columns.has(i / kWidth) ? pivot : 0.0f;
    total += sum_of(held[p]);
  }
  return total;
}

template <int kWidth>
__device__ __forceinline__ float sum_of_squares(const Held<kWidth>& held) {
  PieceValues sums = {};
  APEX_UNROLL
  for (const PieceValues& piece : held) {
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) sums[i] = fmaf(piece[i], piece[i], sums[i]);
  }
  return sum_of(sums);
}

template <int kWidth>
__device__ __forceinline__ void apply(Affine affine, Columns<kWidth> columns, PieceValues& values) {
  visit(affine.dtype, [&](auto zero) {
    using Weights = Piece<decltype(zero), kWidth>;
    const auto weight = Weights::load(affine.weight, columns);
    if (affine.bias) {
      const auto bias = Weights::load(affine.bias, columns);
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) values[i] = fmaf(values[i], weight[i] + affine.offset, bias[i]);
    } else {
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) values[i] *= weight[i] + affine.offset;
    }
  });
}

// Kernels that fit 64 registers can hold a row twice as long.
APEX_HD constexpr int max_threads(int access_width) { return access_width == 8 ? 2 * kMaxRowThreads : kMaxRowThreads; }

// A row is one tile, or a block goes through its tiles, or each block of a cluster takes one.
enum class Layout { kWhole, kTiled, kShared };

// From Blackwell on, a cluster's block does not fit 64 registers; it never has more than kMaxRowThreads.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr bool kSharedIsTight = false;
#else
constexpr bool kSharedIsTight = true;
#endif

APEX_HD constexpr int thread_bound(int access_width, Layout layout) {
  const bool is_tight = layout == Layout::kWhole || (layout == Layout::kShared && kSharedIsTight);
  return is_tight ? max_threads(access_width) : kMaxRowThreads;
}

// Without kRowMax it takes no `row_max`, and so no register for it.
template <class X, int kWidth, Layout kLayout, bool kRowMax = true>
__global__ void __launch_bounds__(thread_bound(kWidth, kLayout), 1)
    forward_kernel(const Forward args, const RowPlan plan, const float per_column, const int rows_ahead) {
  constexpr bool kTiled = kLayout == Layout::kTiled, kShared = kLayout == Layout::kShared;
  if constexpr (kShared && !APEX_HAS_CLUSTERS) __trap();
  const int64_t row = kShared ? int64_t{blockIdx.z} * gridDim.y + blockIdx.y : row_of_thread();
  const int64_t row_start = row * args.width;
  const bool exists = row < args.rows, writes = threadIdx.x == 0 && (!kShared || blockIdx.x == 0);
  const int last = kTiled ? plan.tiles - 1 : 0;
  if (kShared && !exists) return;
  [[maybe_unused]] std::conditional_t<kShared, RowReducer, int> reducer;
  const auto reduce = [&](auto value, auto combine, [[maybe_unused]] int turn) {
    if constexpr (kShared) {
      return reducer.in_cluster(value, combine);
    } else {
      return row_reduce(value, combine, decltype(value){}, turn);
    }
  };

  float pivot = 0.0f, largest = 0.0f;
  Scaling scaling = {};
  float2 moments = {0.0f, 0.0f};
  for (int step = 0; step <= 2 * last; ++step) {
    Tile tile = tile_of_step<kTiled>(step, plan, exists ? args.width : 0);
    if constexpr (kShared) {
      const int start = blockIdx.x * plan.tile_width;
      tile = {start, min(tile.end - start, plan.tile_width)};
    }
    const int64_t offset = row_start + tile.start;
    Piece<X, kWidth> pieces[kPieces<kWidth>];
    load_tile(step > last && args.sum ? args.sum : args.x.data, offset, tile.end, pieces);
    if (step < last) {
      const Tile next = tile_of_step<kTiled>(step + 1, plan, exists ? args.width : 0);
      prefetch(tile_at(args.x.data, row_start + next.start, sizeof(X)), next.end * sizeof(X));
    } else if (!kTiled && rows_ahead && row + rows_ahead < args.rows) {
      prefetch(tile_at(args.x.data, offset + rows_ahead * args.width, sizeof(X)), tile.end * sizeof(X));
    }
    if constexpr (kShared) reducer.await();
    if (args.addend.data && step <= last) add_to_tile(args, offset, tile.end, pieces);
    Held<kWidth> held;
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) pieces[p].unpack(held[p]);

    if (args.mean) {
      if (step == 0) {
        float total = sum_of(held[0]);
        APEX_UNROLL
        for (int p = 1; p < kPieces<kWidth>; ++p) total += sum_of(held[p]);
        pivot = reduce(total, Sum{}, 0) * (kTiled ? 1.0f / tile.end : per_column);
      }
      moments.x += subtract<kWidth>(pivot, tile.end, held);
    }
    if (step <= last) moments.y += sum_of_squares<kWidth>(held);
    if (step < last) continue;

    if (step == last) {
      moments = reduce(moments, Sum{}, 0);
      if (!kRowMax && !exists) return;
      scaling = scaling_of(args, row, pivot, moments, per_column, writes && (!kRowMax || exists));
    }

    const Affine affine = from_column(args.affine, tile.start);
    void* y = tile_at(args.y.data, offset, size_of(args.y.dtype));
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, tile.end);
      if (!columns.any()) break;
      APEX_UNROLL
      for (float& value : held[p]) value = fmaf(value, scaling.rstd, scaling.shift);
      if (affine.weight) apply(affine, columns, held[p]);
      if (kRowMax && args.row_max) {
        APEX_UNROLL
        for (int i = 0; i < kPieceSize; ++i) largest = Larger{}(largest, columns.has(i / kWidth) ? held[p][i] : 0.0f);
      }
      store_to(y, args.y.dtype, columns, held[p]);
    }
  }
  if (kRowMax && args.row_max) {
    largest = reduce(largest, Larger{}, 1);
    unsigned line = threadIdx.y;
    asm volatile("" : "+r"(line));  // the row is worked out afresh, or it would hold registers till now
    const int64_t again = kShared ? row : row_of_thread(line);
    if (writes && again < args.rows) write_row_max(args, again, largest);
  }
}

using Kernel = void (*)(Forward, RowPlan, float, int);

Kernel kernel_for(const Forward& args, int access, RowPlan plan, bool shared) {
  return dispatch(args.x.dtype, [&](auto zero) {
    using X = decltype(zero);
    return dispatch_width<X>(access, [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      if constexpr (kWidth * sizeof(X) == kPackBytes) {
        if (shared) return &forward_kernel<X, kWidth, Layout::kShared>;
        if (plan.tiles == 1 && !args.row_max) return &forward_kernel<X, kWidth, Layout::kWhole, false>;
      }
      return plan.tiles > 1 ? &forward_kernel<X, kWidth, Layout::kTiled> : &forward_kernel<X, kWidth, Layout::kWhole>;
    });
  });
}

// Whether this kernel is as quick as the staged one, which takes longer to start.
bool keeps_up(const Forward& args, int access, RowPlan plan) {
  const int element_size = size_of(args.x.dtype);
  if (access * element_size == kPackBytes) return true;
  if (plan.tiles > 1) return false;
  // Single elements do if they have four bytes, and the row gives a warp several each.
  if (access == 1) return element_size == 4 && args.width >= 5 * kWarpSize;
  // Half packs do if the row fills most of its tile, or the staged kernel would take few steps.
  constexpr int64_t kFewSteps = 6 * staged::kThreads * staged::kUsualHeld;
  return 3 * args.width >= 2 * plan.tile_width ||
         args.rows * args.width < kFewSteps * device_attribute(cudaDevAttrMultiProcessorCount);
}

}  // namespace

Status forward(const Forward& args, Stream stream) {
  const int element_size = size_of(args.x.dtype);
  const int access =
      access_width(args.width, element_size,
                   {args.x.data, args.addend.data, args.sum, args.affine.weight, args.affine.bias, args.y.data});
  RowPlan plan = plan_rows(args.width, access, {kBlockThreads, max_threads(access), kTileThreads});
  if (!keeps_up(args, access, plan) && launch_staged(args, stream)) return last_launch();

  const int held = elements_per_thread(access);
  const bool shared = plan.tiles > 1 && access * element_size == kPackBytes &&
                      args.width <= kPortableCluster * kMaxRowThreads * held &&
                      device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  if (shared) {
    const int threads = threads_for(ceil_div(args.width, std::min(plan.tiles, kPortableCluster) * held), kWarpSize);
    plan = {threads, 1, threads * held, static_cast<int>(ceil_div(args.width, threads * held))};
  }

  // An addend doubles the bytes in flight as it is, and asking for more costs time.
  const int prefetch_bytes =
      args.addend.data ? 0 : std::min(kPrefetchBytes, device_attribute(cudaDevAttrL2CacheSize) / 8);
  const int rows_ahead = static_cast<int>(prefetch_bytes / (args.width * element_size));
  cudaLaunchAttribute cluster = cluster_of(plan.tiles);
  cudaLaunchConfig_t config = {row_grid(args.rows, plan),         row_block(plan), 0,
                               static_cast<cudaStream_t>(stream), &cluster,        shared ? 1u : 0u};
  if (shared) {
    const int64_t layers = ceil_div(args.rows, UINT16_MAX);
    config.gridDim =
        dim3(plan.tiles, static_cast<unsigned>(ceil_div(args.rows, layers)), static_cast<unsigned>(layers));
  }
  cudaLaunchKernelEx(&config, kernel_for(args, access, plan, shared), args, plan, 1.0f / static_cast<float>(args.width),
                     rows_ahead);
  return last_launch();
}

}  // namespace apex::norm
