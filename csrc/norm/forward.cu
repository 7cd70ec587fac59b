// The norms' forward pass. A row of one tile is read once; a longer one is read again, last tile first.
#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "norm/norm.h"

namespace apex::norm {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 128;
constexpr int kPrefetchBytes = 0;

template <class X, int kWidth>
using Held = Piece<X, kWidth>[kPieces<kWidth>];

template <class X, int kWidth>
__device__ __forceinline__ void load_tile(const void* matrix, int64_t offset, int end, Held<X, kWidth>& held) {
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    held[p] = Piece<X, kWidth>::load(static_cast<const X*>(matrix) + offset, {p, end});
  }
}

template <class X, int kWidth>
__device__ __forceinline__ void add_to_tile(const Forward& args, int64_t offset, int end, Held<X, kWidth>& held) {
  prefetch(args.addend.data, size_of(args.addend.dtype), offset, end);
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    const Columns<kWidth> columns(p, end);
    if (!columns.any()) break;
    PieceValues values;
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[i] = held[p][i];
    add_from(args.addend.data, args.addend.dtype, offset, columns, values);
    held[p] = Piece<X, kWidth>::of(values);
    held[p].store(static_cast<X*>(args.sum) + offset, columns);
  }
}

template <class X, int kWidth>
__device__ __forceinline__ float sum_of(Held<X, kWidth>& held) {
  float total = 0.0f;
  APEX_UNROLL
  for (auto& piece : held) {
    total += ((piece[0] + piece[1]) + (piece[2] + piece[3])) + ((piece[4] + piece[5]) + (piece[6] + piece[7]));
    piece.keep_packed();
  }
  return total;
}

// The sums of x - pivot and of its square.
template <class X, int kWidth>
__device__ __forceinline__ float2 moments_about(float pivot, int end, Held<X, kWidth>& held) {
  float2 total = {0.0f, 0.0f};
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    const Columns<kWidth> columns(p, end);
    if (!columns.any()) break;
    float2 sums = {0.0f, 0.0f};
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) {
      const float deviation = columns.has(i / kWidth) ? held[p][i] - pivot : 0.0f;
      sums = {sums.x + deviation, fmaf(deviation, deviation, sums.y)};
    }
    total = Sum{}(total, sums);
    held[p].keep_packed();
  }
  return total;
}

template <int kWidth>
__device__ __forceinline__ void apply(Affine affine, int64_t start, Columns<kWidth> columns, PieceValues& values) {
  visit(affine.dtype, [&](auto zero) {
    using W = decltype(zero);
    using Weights = Piece<W, kWidth>;
    const auto weight = Weights::template load<Reuse::kOften>(static_cast<const W*>(affine.weight) + start, columns);
    Weights bias{};
    if (affine.bias) bias = Weights::template load<Reuse::kOften>(static_cast<const W*>(affine.bias) + start, columns);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[i] = fmaf(values[i], weight[i], bias[i]);
  });
}

template <class X, int kWidth, bool kTiled>
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(X) == 4 && kWidth == 4 ? 1 : 2)
    forward_kernel(const Forward args, const RowPlan plan, const int ahead) {
  const int tiles = kTiled ? plan.tiles : 1;
  const int64_t row = row_of_thread(), row_start = row * args.width;
  const int64_t width = row < args.rows ? args.width : 0;
  const float per_column = 1.0f / static_cast<float>(args.width);
  Held<X, kWidth> held;

  // Moments are taken about a first estimate of the mean, so nothing cancels where the mean dwarfs the spread.
  float pivot = 0.0f;
  float2 moments = {0.0f, 0.0f};
  for (int tile = 0; tile < tiles; ++tile) {
    const int64_t start = int64_t{tile} * plan.tile_width;
    const int end = columns_in_tile(width, start, plan.tile_width);
    load_tile<X, kWidth>(args.x.data, row_start + start, end, held);
    if (tile + 1 < tiles) {
      const int64_t next = start + plan.tile_width;
      prefetch(args.x.data, sizeof(X), row_start + next, columns_in_tile(width, next, plan.tile_width));
    } else if (ahead && row + ahead < args.rows) {
      prefetch(args.x.data, sizeof(X), row_start + ahead * args.width, columns_in_tile(width, 0, plan.tile_width));
    }
    if (args.addend.data) add_to_tile<X, kWidth>(args, row_start + start, end, held);
    if (args.mean && tile == 0) pivot = __fdividef(row_reduce(sum_of<X, kWidth>(held), Sum{}, 0.0f, 0), end);
    moments = Sum{}(moments, moments_about<X, kWidth>(pivot, end, held));
  }
  moments = row_reduce(moments, Sum{}, float2{0.0f, 0.0f}, 0);
  if (width == 0) return;

  const float correction = args.mean ? moments.x * per_column : 0.0f;
  const float variance = fmaf(-correction, correction, moments.y * per_column);
  const float rstd = __frsqrt_rn((variance < 0.0f ? 0.0f : variance) + args.eps), shift = -correction * rstd;
  if (threadIdx.x == 0) {
    if (args.mean) args.mean[row] = pivot + correction;
    args.rstd[row] = rstd;
  }

  for (int tile = tiles - 1; tile >= 0; --tile) {
    const int64_t start = int64_t{tile} * plan.tile_width;
    const int end = columns_in_tile(args.width, start, plan.tile_width);
    if (tile != tiles - 1) load_tile<X, kWidth>(args.sum ? args.sum : args.x.data, row_start + start, end, held);
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, end);
      if (!columns.any()) break;
      PieceValues values;
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) values[i] = fmaf(held[p][i] - pivot, rstd, shift);
      if (args.affine.weight) apply(args.affine, start, columns, values);
      store_to(args.y.data, args.y.dtype, row_start + start, columns, values);
    }
  }
}

}  // namespace

Status forward(const Forward& args, Stream stream) {
  const int access =
      access_width(args.width, size_of(args.x.dtype),
                   {args.x.data, args.addend.data, args.sum, args.affine.weight, args.affine.bias, args.y.data});
  const RowPlan plan = plan_rows(args.width, access, kBlockThreads);
  const int ahead = static_cast<int>(ceil_div(kPrefetchBytes, args.width * size_of(args.x.dtype)));
  const auto kernel = dispatch(args.x.dtype, [&](auto zero) {
    using X = decltype(zero);
    return dispatch_layout<X>(access, plan, [](auto width, auto tiled) {
      return &forward_kernel<X, decltype(width)::value, decltype(tiled)::value>;
    });
  });
  kernel<<<row_grid(args.rows, plan), row_block(plan), 0, static_cast<cudaStream_t>(stream)>>>(args, plan, ahead);
  return last_launch();
}

}  // namespace apex::norm
