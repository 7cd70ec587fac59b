// A row of one tile is read once; a longer one is read again, last tile first. The causal forms write the hidden
// half without reading it.
//
// A ragged row, which starts inside an aligned access, is read as if it began `phase` keys early and those were hidden.
#include <float.h>

#include <numeric>

#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "softmax/softmax.h"

namespace apex::softmax {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 128;
constexpr int kTileThreads = 256;

enum class Layout { kWhole, kTiled, kRagged };

__device__ __forceinline__ int64_t visible_keys(const Scores& scores, int64_t row) {
  if (row >= scores.rows) return 0;
  return scores.causal ? min(row % scores.queries + 1, scores.keys) : scores.keys;
}

__device__ __forceinline__ const uint8_t* mask_row(const Mask& mask, int64_t queries, int64_t row) {
  const int64_t matrix = row / queries, batch = matrix / mask.heads;
  return mask.data + batch * mask.batch_stride + (matrix - batch * mask.heads) * mask.head_stride +
         (row - matrix * queries) * mask.query_stride;
}

// Where a thread's row lies. Columns count from `offset`, which is `phase` before its first key.
template <class T, int kWidth, Layout kLayout>
struct Row {
  static constexpr bool kRagged = kLayout == Layout::kRagged;
  int64_t index, offset, visible, stored;
  int phase;
  bool is_last;

  __device__ __forceinline__ explicit Row(const Scores& scores) : index(row_of_thread()) {
    phase = kRagged && index < scores.rows ? static_cast<unsigned>(index * scores.keys) % kWidth : 0;
    offset = index * scores.keys - phase;
    visible = visible_keys(scores, index) + phase;
    stored = scores.keys + phase;
    is_last = index == scores.rows - 1;
  }

  // How many elements of a piece lie before the first key.
  __device__ __forceinline__ int before(int piece) const {
    return kRagged && piece == 0 && threadIdx.x == 0 ? phase : 0;
  }

  __device__ __forceinline__ void load(const void* matrix, Tile tile, Piece<T, kWidth>* pieces) const {
    const void* start = tile_at(matrix, offset + tile.start, sizeof(T));
    if (kRagged && is_last) {  // whose last access would overhang the matrix
      APEX_UNROLL
      for (int p = 0; p < kPieces<kWidth>; ++p) pieces[p] = Piece<T, kWidth>::load_exactly(start, {p, tile.end});
    } else {
      APEX_UNROLL
      for (int p = 0; p < kPieces<kWidth>; ++p) pieces[p] = Piece<T, kWidth>::load(start, {p, tile.end});
    }
  }

  __device__ __forceinline__ void store(Piece<T, kWidth> piece, void* matrix, Tile tile, int p) const {
    void* start = tile_at(matrix, offset + tile.start, sizeof(T));
    if constexpr (kRagged) {
      piece.store(start, {p, tile.end}, before(p));
    } else {
      piece.store(start, {p, tile.end});
    }
  }
};

// Reads a piece of a mask's row at any alignment: by aligned words, but by bytes near the two ends of the mask.
template <int kWidth>
__device__ __forceinline__ Piece<uint8_t, kWidth> load_ragged(const Mask& mask, const uint8_t* start,
                                                              Columns<kWidth> columns) {
  constexpr int kWords = kWidth / 4;
  Piece<uint8_t, kWidth> piece{};
  APEX_UNROLL
  for (int i = 0; i < piece.kAccesses; ++i) {
    if (!columns.has(i)) break;
    const uint8_t* bytes = start + columns.first + i * columns.kStep;
    const unsigned skew = static_cast<unsigned>(reinterpret_cast<uintptr_t>(bytes)) % 4;
    uint32_t* words = piece.words + i * kWords;
    if (bytes - skew >= mask.data && bytes - skew + kWidth + 4 <= mask.end) {
      const uint32_t* aligned = reinterpret_cast<const uint32_t*>(bytes - skew);
      APEX_UNROLL
      for (int w = 0; w < kWords; ++w) words[w] = __funnelshift_r(aligned[w], aligned[w + 1], 8 * skew);
    } else {
      uint64_t bits = 0;
#pragma unroll 1
      for (int b = 0; b < kWidth; ++b) {
        if (bytes + b >= mask.data && bytes + b < mask.end) bits |= uint64_t{bytes[b]} << 8 * b;
      }
      memcpy(words, &bits, kWidth);
    }
  }
  return piece;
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
template <class T, int kWidth, Layout kLayout>
__device__ __forceinline__ void load_scores(const Row<T, kWidth, kLayout>& row, Tile tile, const void* x,
                                            const Mask& mask, const uint8_t* mask_tile, float scale,
                                            PieceValues (&values)[kPieces<kWidth>]) {
  Piece<T, kWidth> held[kPieces<kWidth>];
  Piece<uint8_t, kWidth> hidden[kPieces<kWidth>] = {};
  row.load(x, tile, held);
  if (mask.data) {
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      if constexpr (kLayout == Layout::kRagged) {
        hidden[p] = load_ragged<kWidth>(mask, mask_tile, {p, tile.end});
      } else {
        hidden[p] = Piece<uint8_t, kWidth>::load(mask_tile, {p, tile.end});
      }
    }
  }
  APEX_UNROLL
  for (int p = 0; p < kPieces<kWidth>; ++p) {
    const Columns<kWidth> columns(p, tile.end);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[p][i] = i < row.before(p) ? -INFINITY : __fmul_rn(held[p][i], scale);
    if (columns.any() && (mask.data || overhangs(columns))) {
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

template <class T, int kWidth, Layout kLayout>
__global__ void __launch_bounds__(kMaxRowThreads, kLayout == Layout::kTiled || kWidth == 4 ? 1 : 2)
    forward_kernel(const Scores scores, const void* x, const Mask mask, void* y, const RowPlan plan) {
  constexpr bool kTiled = kLayout == Layout::kTiled;
  const Row<T, kWidth, kLayout> row(scores);
  const uint8_t* hidden = mask.data ? mask_row(mask, scores.queries, row.index) - row.phase : nullptr;
  PieceValues values[kPieces<kWidth>];

  float peak = -FLT_MAX, total = 0.0f, factor = 0.0f;
  const int last = kTiled ? plan.tiles - 1 : 0;
  for (int step = 0; step <= 2 * last; ++step) {
    const auto [start, end] = tile_of_step<kTiled>(step, plan, row.visible);
    load_scores(row, {start, end}, x, mask, hidden + start, scores.scale, values);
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
      if (row.index >= scores.rows) return;
    }
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      Piece<T, kWidth> result{};
      if (Columns<kWidth>(p, end).any()) {
        APEX_UNROLL
        for (float& value : values[p]) value *= factor;
        result = Piece<T, kWidth>::of(values[p]);
      }
      row.store(result, y, tile_of_step<kTiled>(step, plan, row.stored), p);
    }
  }
}

// Zeroes what lies past the visible keys, and the elements `before` the first.
template <class T, int kWidth>
__device__ __forceinline__ Piece<T, kWidth> only_visible(Piece<T, kWidth> piece, Columns<kWidth> columns, int before) {
  if (!overhangs(columns) && before == 0) return piece;
  PieceValues values;
  APEX_UNROLL
  for (int i = 0; i < kPieceSize; ++i) values[i] = columns.has_element(i) && i >= before ? piece[i] : 0.0f;
  return Piece<T, kWidth>::of(values);
}

template <class T, int kWidth, Layout kLayout>
__global__ void __launch_bounds__(kMaxRowThreads, kLayout == Layout::kTiled || kWidth == 4 ? 1 : 2)
    backward_kernel(const Scores scores, const void* dy_matrix, const void* y_matrix, void* dx_matrix,
                    const RowPlan plan) {
  constexpr bool kTiled = kLayout == Layout::kTiled;
  const Row<T, kWidth, kLayout> row(scores);
  float total = 0.0f;
  const int last = kTiled ? plan.tiles - 1 : 0;
  for (int step = 0; step <= 2 * last; ++step) {
    const auto [start, end] = tile_of_step<kTiled>(step, plan, row.visible);
    Piece<T, kWidth> dy[kPieces<kWidth>], y[kPieces<kWidth>];
    row.load(dy_matrix, {start, end}, dy);
    row.load(y_matrix, {start, end}, y);
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, end);
      if (!columns.any()) break;
      dy[p] = only_visible(dy[p], columns, row.before(p));
      y[p] = only_visible(y[p], columns, row.before(p));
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
      if (row.index >= scores.rows) return;
    }
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      Piece<T, kWidth> result{};
      if (Columns<kWidth>(p, end).any()) {
        PieceValues dx;
        APEX_UNROLL
        for (int i = 0; i < kPieceSize; ++i) dx[i] = scores.scale * y[p][i] * (dy[p][i] - total);
        result = Piece<T, kWidth>::of(dx);
      }
      row.store(result, dx_matrix, tile_of_step<kTiled>(step, plan, row.stored), p);
    }
  }
}

// Launches the kernel that `choose(T{}, width, layout)` gives. The scores' buffers are `aligned` or not, and `access`
// is the widest that suits every row of every operand.
template <class Choose, class... Arguments>
Status launch(const Scores& scores, bool aligned, int access, Stream stream, Choose choose, Arguments... arguments) {
  const RowPolicy policy = {kBlockThreads, kMaxRowThreads, kTileThreads};
  const int widest = kPackBytes / size_of(scores.dtype);
  const int latest_phase = widest - std::gcd(static_cast<int>(scores.keys % widest), widest);
  const RowPlan ragged_plan = plan_rows(scores.keys + latest_phase, widest, policy);
  const bool ragged = access < widest && aligned && scores.keys >= widest && ragged_plan.tiles == 1;
  const RowPlan plan = ragged ? ragged_plan : plan_rows(scores.keys, access, policy);
  const auto kernel = dispatch(scores.dtype, [&](auto zero) {
    using Widest = std::integral_constant<int, kPackBytes / sizeof(decltype(zero))>;
    if (ragged) return choose(zero, Widest{}, std::integral_constant<Layout, Layout::kRagged>{});
    return dispatch_layout<decltype(zero)>(access, plan, [&](auto width, auto tiled) {
      constexpr Layout kLayout = decltype(tiled)::value ? Layout::kTiled : Layout::kWhole;
      return choose(zero, width, std::integral_constant<Layout, kLayout>{});
    });
  });
  kernel<<<row_grid(scores.rows, plan), row_block(plan), 0, static_cast<cudaStream_t>(stream)>>>(scores, arguments...,
                                                                                                 plan);
  return last_launch();
}

}  // namespace

Status forward(const Scores& scores, const void* x, const Mask& mask, void* y, Stream stream) {
  int access = access_width(scores.keys, size_of(scores.dtype), {x, y, mask.data});
  if ((mask.batch_stride | mask.head_stride | mask.query_stride) % access != 0) access = 1;
  const auto choose = [](auto zero, auto width, auto layout) {
    return &forward_kernel<decltype(zero), decltype(width)::value, decltype(layout)::value>;
  };
  return launch(scores, are_aligned({x, y}), access, stream, choose, x, mask, y);
}

Status backward(const Scores& scores, const void* dy, const void* y, void* dx, Stream stream) {
  const int access = access_width(scores.keys, size_of(scores.dtype), {dy, y, dx});
  const auto choose = [](auto zero, auto width, auto layout) {
    return &backward_kernel<decltype(zero), decltype(width)::value, decltype(layout)::value>;
  };
  return launch(scores, are_aligned({dy, y, dx}), access, stream, choose, dy, y, dx);
}

}  // namespace apex::softmax
