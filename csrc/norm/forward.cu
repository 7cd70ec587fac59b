// The norms' forward pass. A row of one tile is read once; a longer one is read again, last tile first.
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "norm/norm.h"

namespace apex::norm {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 128;
constexpr int kTileThreads = 256;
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

// The larger magnitude. Compared as integers, NaN is above infinity.
struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const {
    return __int_as_float(max(__float_as_int(a) & INT32_MAX, __float_as_int(b) & INT32_MAX));
  }
};

// Rounding keeps order, so only the largest value need be rounded.
__device__ __forceinline__ void write_row_max(const Forward& args, int64_t row, float largest) {
  largest = row_reduce(largest, Larger{}, 0.0f, 1);
  if (threadIdx.x != 0 || row >= args.rows) return;
  visit(args.y.dtype, [&](auto zero) { args.row_max[row] = widen(narrow<decltype(zero)>(largest)); });
}

// The hardware's estimate, refined by a Newton step unless it is 0 or infinite.
__device__ __forceinline__ float inverse_root(float value) {
  const float estimate = rsqrtf(value), miss = fmaf(-value * estimate, estimate, 1.0f);
  return fabsf(miss) < 1.0f ? fmaf(0.5f * estimate, miss, estimate) : estimate;
}

// Blocks per multiprocessor when elements are read singly. Two leave 64 registers a thread, one too few on Turing.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kSingleBlocks = 1;
#else
constexpr int kSingleBlocks = 2;
#endif

// Kernels that fit 64 registers can hold a row twice as long.
APEX_HD constexpr int max_threads(int access_width) { return access_width == 8 ? 2 * kMaxRowThreads : kMaxRowThreads; }

template <class X, int kWidth, bool kTiled, bool kRowMax>
__global__ void __launch_bounds__(kTiled ? kMaxRowThreads : max_threads(kWidth),
                                  !kTiled && kWidth == 1 ? kSingleBlocks : 1)
    forward_kernel(const Forward args, const RowPlan plan, const float per_column, const int rows_ahead) {
  const int64_t row = row_of_thread(), row_start = row * args.width;
  const bool exists = row < args.rows;
  const int last = kTiled ? plan.tiles - 1 : 0;

  // Moments are taken about a first estimate of the mean, so nothing cancels where the mean dwarfs the spread.
  float pivot = 0.0f, rstd = 0.0f, shift = 0.0f, largest = 0.0f;
  float2 moments = {0.0f, 0.0f};
  for (int step = 0; step <= 2 * last; ++step) {
    const Tile tile = tile_of_step<kTiled>(step, plan, exists ? args.width : 0);
    const int64_t offset = row_start + tile.start;
    Piece<X, kWidth> pieces[kPieces<kWidth>];
    load_tile(step > last && args.sum ? args.sum : args.x.data, offset, tile.end, pieces);
    if (step < last) {
      const Tile next = tile_of_step<kTiled>(step + 1, plan, exists ? args.width : 0);
      prefetch(tile_at(args.x.data, row_start + next.start, sizeof(X)), next.end * sizeof(X));
    } else if (!kTiled && row + rows_ahead < args.rows) {
      prefetch(tile_at(args.x.data, row_start + rows_ahead * args.width, sizeof(X)), tile.end * sizeof(X));
    }
    if (args.addend.data && step <= last) add_to_tile(args, offset, tile.end, pieces);
    Held<kWidth> held;
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) pieces[p].unpack(held[p]);

    if (args.mean) {
      if (step == 0) {
        float total = sum_of(held[0]);
        APEX_UNROLL
        for (int p = 1; p < kPieces<kWidth>; ++p) total += sum_of(held[p]);
        pivot = row_reduce(total, Sum{}, 0.0f, 0) * (kTiled ? 1.0f / tile.end : per_column);
      }
      moments.x += subtract<kWidth>(pivot, tile.end, held);
    }
    if (step <= last) moments.y += sum_of_squares<kWidth>(held);
    if (step < last) continue;

    if (step == last) {
      moments = row_reduce(moments, Sum{}, float2{0.0f, 0.0f}, 0);
      if (!kRowMax && !exists) return;
      const float correction = moments.x * per_column;
      const float variance = fmaf(-correction, correction, moments.y * per_column);
      rstd = inverse_root((variance < 0.0f ? 0.0f : variance) + args.eps);
      shift = args.mean ? -correction * rstd : 0.0f;
      if (threadIdx.x == 0 && (!kRowMax || exists)) {
        if (args.mean) args.mean[row] = pivot + correction;
        args.rstd[row] = rstd;
      }
    }

    const Affine affine = from_column(args.affine, tile.start);
    void* y = tile_at(args.y.data, offset, size_of(args.y.dtype));
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, tile.end);
      if (!columns.any()) break;
      APEX_UNROLL
      for (float& value : held[p]) value = fmaf(value, rstd, shift);
      if (affine.weight) apply(affine, columns, held[p]);
      store_to(y, args.y.dtype, columns, held[p]);
      if constexpr (kRowMax) {
        APEX_UNROLL
        for (int i = 0; i < kPieceSize; ++i) largest = Larger{}(largest, columns.has(i / kWidth) ? held[p][i] : 0.0f);
      }
    }
  }
  if constexpr (kRowMax) write_row_max(args, row, largest);
}

}  // namespace

Status forward(const Forward& args, Stream stream) {
  const int access =
      access_width(args.width, size_of(args.x.dtype),
                   {args.x.data, args.addend.data, args.sum, args.affine.weight, args.affine.bias, args.y.data});
  const RowPlan plan = plan_rows(args.width, access, {kBlockThreads, max_threads(access), kTileThreads});
  const int prefetch_bytes = std::min(kPrefetchBytes, device_attribute(cudaDevAttrL2CacheSize) / 8);
  const int rows_ahead = plan.tiles > 1 ? 0 : prefetch_bytes / (static_cast<int>(args.width) * size_of(args.x.dtype));
  const auto kernel = dispatch(args.x.dtype, [&](auto zero) {
    using X = decltype(zero);
    return dispatch_layout<X>(access, plan, [&](auto width, auto tiled) {
      constexpr int kWidth = decltype(width)::value;
      constexpr bool kTiled = decltype(tiled)::value;
      return args.row_max ? &forward_kernel<X, kWidth, kTiled, true> : &forward_kernel<X, kWidth, kTiled, false>;
    });
  });
  kernel<<<row_grid(args.rows, plan), row_block(plan), 0, static_cast<cudaStream_t>(stream)>>>(
      args, plan, 1.0f / static_cast<float>(args.width), rows_ahead);
  return last_launch();
}

}  // namespace apex::norm
