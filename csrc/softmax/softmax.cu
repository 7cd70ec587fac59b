// A row of one tile is read once; a longer one is read again, last tile first. The causal forms write the hidden
// half without reading it.
#include <float.h>

#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "softmax/softmax.h"

namespace apex::softmax {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 128;
constexpr int kTileThreads = 256;

__device__ __forceinline__ int64_t visible_keys(const Scores& scores, int64_t row) {
  if (row >= scores.rows) return 0;
  return scores.causal ? min(row % scores.queries + 1, scores.keys) : scores.keys;
}

__device__ __forceinline__ const uint8_t* mask_row(const Mask& mask, int64_t queries, int64_t row) {
  const int64_t matrix = row / queries, batch = matrix / mask.heads;
  return mask.data + batch * mask.batch_stride + (matrix - batch * mask.heads) * mask.head_stride +
         (row - matrix * queries) * mask.query_stride;
}

// The fast form's error is far below a 16-bit result's rounding.
template <class T>
__device__ __forceinline__ float exp_for(float value) {
  if constexpr (sizeof(T) == 4) return expf(value);
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value * 1.44269504f));
  return result;
}

// Whether the piece reaches past the visible keys, where it holds zeros or whatever followed the diagonal.
template <int kWidth>
__device__ __forceinline__ bool overhangs(Columns<kWidth> columns) {
  return !columns.has_element(kPieceSize - 1);
}

// scale * x, or -inf where hidden.
template <class T, int kWidth>
__device__ __forceinline__ void load_scores(const void* x, const uint8_t* mask, int end, float scale,
                                            PieceValues (&values)[kPieces<kWidth>]) {
  Piece<T, kWidth> held[kPieces<kWidth>];
  Piece<uint8_t, kWidth> hidden[kPieces<kWidth>];
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    held[p] = Piece<T, kWidth>::load(x, {p, end});
    hidden[p] = Piece<uint8_t, kWidth>::load(mask, {p, mask ? end : 0});
  }
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    const Columns<kWidth> columns(p, end);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[p][i] = __fmul_rn(held[p][i], scale);
    if (columns.any() && (mask || overhangs(columns))) {
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) {
        if (hidden[p].is_set(i) || !columns.has_element(i)) values[p][i] = -INFINITY;
      }
    }
  }
}

// Replaces each score by exp(score - peak), and returns their sum.
template <class T, int kWidth>
__device__ __forceinline__ float exponentiate(float peak, int end, PieceValues (&values)[kPieces<kWidth>]) {
  float total = 0.0f;
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    if (!Columns<kWidth>(p, end).any()) break;
    PieceValues& piece = values[p];
    APEX_UNROLL
    for (float& value : piece) value = exp_for<T>(value - peak);
    total += sum_of(piece);
  }
  return total;
}

template <class T, int kWidth, bool kTiled>
__global__ void __launch_bounds__(kMaxRowThreads, kTiled || kWidth == 4 ? 1 : 2)
    forward_kernel(const Scores scores, const void* x_matrix, const Mask mask, void* y_matrix, const RowPlan plan) {
  const int64_t row = row_of_thread(), visible = visible_keys(scores, row);
  const uint8_t* hidden = mask.data ? mask_row(mask, scores.queries, row) : nullptr;
  PieceValues values[kPieces<kWidth>];

  float peak = -FLT_MAX, total = 0.0f, factor = 0.0f;
  const int last = kTiled ? plan.tiles - 1 : 0;
  for (int step = 0; step <= 2 * last; ++step) {
    const auto [start, end] = tile_of_step<kTiled>(step, plan, visible);
    const int64_t offset = row * scores.keys + start;
    load_scores<T, kWidth>(tile_at(x_matrix, offset, sizeof(T)), hidden ? hidden + start : nullptr, end, scores.scale,
                           values);
    if (step <= last) {
      float highest = peak;
      APEX_UNROLL
      for (int p = 0; p < kPieces<kWidth>; ++p) {
        if (!Columns<kWidth>(p, end).any()) break;
        APEX_UNROLL
        for (float value : values[p]) highest = fmaxf(highest, value);
      }
      highest = row_reduce(highest, Max{}, -FLT_MAX, step % 2);
      total *= exp_for<T>(peak - highest);
      peak = highest;
    }
    total += exponentiate<T, kWidth>(peak, end, values);
    if (step < last) continue;
    if (step == last) {
      total = row_reduce(total, Sum{}, 0.0f, (last + 1) % 2);
      factor = total == 0.0f ? 0.0f : 1.0f / total;
      if (row >= scores.rows) return;
    }
    const int stored = tile_of_step<kTiled>(step, plan, scores.keys).end;
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      Piece<T, kWidth> result{};
      if (Columns<kWidth>(p, end).any()) {
        APEX_UNROLL
        for (float& value : values[p]) value *= factor;
        result = Piece<T, kWidth>::of(values[p]);
      }
      result.store(tile_at(y_matrix, offset, sizeof(T)), {p, stored});
    }
  }
}

template <class T, int kWidth>
__device__ __forceinline__ Piece<T, kWidth> without_overhang(Piece<T, kWidth> piece, Columns<kWidth> columns) {
  if (!overhangs(columns)) return piece;
  PieceValues values;
  APEX_UNROLL
  for (int i = 0; i < kPieceSize; ++i) values[i] = columns.has_element(i) ? piece[i] : 0.0f;
  return Piece<T, kWidth>::of(values);
}

template <class T, int kWidth, bool kTiled>
__global__ void __launch_bounds__(kMaxRowThreads, kTiled || kWidth == 4 ? 1 : 2)
    backward_kernel(const Scores scores, const void* dy_matrix, const void* y_matrix, void* dx_matrix,
                    const RowPlan plan) {
  const int64_t row = row_of_thread(), visible = visible_keys(scores, row);
  float total = 0.0f;
  const int last = kTiled ? plan.tiles - 1 : 0;
  for (int step = 0; step <= 2 * last; ++step) {
    const auto [start, end] = tile_of_step<kTiled>(step, plan, visible);
    const int64_t offset = row * scores.keys + start;
    const void* dy_tile = tile_at(dy_matrix, offset, sizeof(T));
    const void* y_tile = tile_at(y_matrix, offset, sizeof(T));
    Piece<T, kWidth> dy[kPieces<kWidth>], y[kPieces<kWidth>];
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      dy[p] = Piece<T, kWidth>::load(dy_tile, {p, end});
      y[p] = Piece<T, kWidth>::load(y_tile, {p, end});
    }
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, end);
      if (!columns.any()) break;
      dy[p] = without_overhang(dy[p], columns);
      y[p] = without_overhang(y[p], columns);
      float of_piece = 0.0f;
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) of_piece = fmaf(dy[p][i], y[p][i], of_piece);
      if (step <= last) total += of_piece;
      dy[p].keep_packed();
      y[p].keep_packed();
    }
    if (step < last) continue;
    if (step == last) {
      total = row_reduce(total, Sum{}, 0.0f, 0);
      if (row >= scores.rows) return;
    }
    const int stored = tile_of_step<kTiled>(step, plan, scores.keys).end;
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      Piece<T, kWidth> result{};
      if (Columns<kWidth>(p, end).any()) {
        PieceValues dx;
        APEX_UNROLL
        for (int i = 0; i < kPieceSize; ++i) dx[i] = scores.scale * y[p][i] * (dy[p][i] - total);
        result = Piece<T, kWidth>::of(dx);
      }
      result.store(tile_at(dx_matrix, offset, sizeof(T)), {p, stored});
    }
  }
}

}  // namespace

Status forward(const Scores& scores, const void* x, const Mask& mask, void* y, Stream stream) {
  int access = access_width(scores.keys, size_of(scores.dtype), {x, y, mask.data});
  if ((mask.batch_stride | mask.head_stride | mask.query_stride) % access != 0) access = 1;
  const RowPlan plan = plan_rows(scores.keys, access, {kBlockThreads, kMaxRowThreads, kTileThreads});
  const auto kernel = dispatch(scores.dtype, [&](auto zero) {
    using T = decltype(zero);
    return dispatch_layout<T>(access, plan, [](auto width, auto tiled) {
      return &forward_kernel<T, decltype(width)::value, decltype(tiled)::value>;
    });
  });
  kernel<<<row_grid(scores.rows, plan), row_block(plan), 0, static_cast<cudaStream_t>(stream)>>>(scores, x, mask, y,
                                                                                                 plan);
  return last_launch();
}

Status backward(const Scores& scores, const void* dy, const void* y, void* dx, Stream stream) {
  const int access = access_width(scores.keys, size_of(scores.dtype), {dy, y, dx});
  const RowPlan plan = plan_rows(scores.keys, access, {kBlockThreads, kMaxRowThreads, kTileThreads});
  const auto kernel = dispatch(scores.dtype, [&](auto zero) {
    using T = decltype(zero);
    return dispatch_layout<T>(access, plan, [](auto width, auto tiled) {
      return &backward_kernel<T, decltype(width)::value, decltype(tiled)::value>;
    });
  });
  kernel<<<row_grid(scores.rows, plan), row_block(plan), 0, static_cast<cudaStream_t>(stream)>>>(scores, dy, y, dx,
                                                                                                 plan);
  return last_launch();
}

}  // namespace apex::softmax
