// The engine under the norms and softmax: a thread's share of a row, held in registers as it was stored, and
// reductions along a row. Blocks are (threads_per_row, rows_per_block); core/row_plan.h has the layout.
#pragma once

#include <type_traits>

#include "core/row_plan.h"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace apex::cuda {

// Threads work on pieces of this many elements, which take one access or several.
constexpr int kPieceSize = 8;
using PieceValues = float[kPieceSize];

template <int kWidth>
constexpr int kPieces = elements_per_thread(kWidth) / kPieceSize;

__device__ __forceinline__ float sum_of(const PieceValues& v) {
  return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

__device__ __forceinline__ float sum_of(const float (&v)[4]) { return (v[0] + v[1]) + (v[2] + v[3]); }

// Where one of this thread's pieces lies in a tile whose columns from `end` on do not exist.
template <int kWidth>
struct Columns {
  static constexpr int kLanes = lanes_per_run(kWidth), kStep = kLanes * kWidth;
  int first, end;

  __device__ __forceinline__ Columns(int piece, int end) : end(end) {
    int threads = blockDim.x;
    // Hides that this is constant, or the compiler would keep every piece's addresses in registers throughout.
    asm volatile("" : "+r"(threads));
    const int lane = threadIdx.x % kLanes;
    first = (piece * threads + threadIdx.x - lane) * kPieceSize + lane * kWidth;
  }

  __device__ __forceinline__ bool has_element(int i) const { return i / kWidth * kStep + i % kWidth < end - first; }
  __device__ __forceinline__ bool has(int access) const { return access * kStep < end - first; }
  __device__ __forceinline__ bool any() const { return has(0); }
};

// How many of the columns before `limit` fall in the tile that starts at `start`.
__device__ __forceinline__ int columns_in_tile(int64_t limit, int64_t start, int tile_width) {
  return static_cast<int>(max(int64_t{0}, min(limit - start, int64_t{tile_width})));
}

struct Tile {
  int64_t start;
  int end;  // how many of its columns lie before the limit
};

// Steps 0 to 2 * (tiles - 1) run up through a row's tiles to reduce it, and back down to write it. The last tile is
// read once, and the others are read again in the order in which L2 is likeliest to have them.
template <bool kTiled>
__device__ __forceinline__ Tile tile_of_step(int step, RowPlan plan, int64_t limit) {
  const int64_t start = kTiled ? int64_t{plan.tiles - 1 - abs(plan.tiles - 1 - step)} * plan.tile_width : 0;
  return {start, kTiled ? columns_in_tile(limit, start, plan.tile_width) : static_cast<int>(limit)};
}

// The address of a tile. It is hidden from the compiler, which would repeat this 64-bit sum for every access.
template <class Void>
__device__ __forceinline__ Void* tile_at(Void* matrix, int64_t offset, int element_size) {
  size_t address = __cvta_generic_to_global(matrix) + offset * element_size;
  asm("" : "+l"(address));
  return __cvta_global_to_generic(address);
}

// `Piece{}` holds zeros, and so do the parts of a loaded piece that lie past the end of the row.
template <class T, int kWidth>
struct Piece {
  static constexpr int kAccesses = kPieceSize / kWidth;
  static constexpr int kAccessBytes = kWidth * sizeof(T);
  static constexpr int kAccessWords = (kAccessBytes + 3) / 4;
  uint32_t words[kAccesses * kAccessWords];

  static __device__ __forceinline__ Piece load(const void* tile, Columns<kWidth> columns) {
    Piece piece{};
    APEX_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      const T* address = static_cast<const T*>(tile) + columns.first + i * columns.kStep;
      if (columns.has(i)) load_words<kAccessBytes>(address, piece.words + i * kAccessWords);
    }
    return piece;
  }

  // Likewise, but it stops at the end even inside an access.
  static __device__ __forceinline__ Piece load_exactly(const void* tile, Columns<kWidth> columns) {
    Piece piece;
    APEX_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      const int column = columns.first + i * columns.kStep;
      const auto access =
          Vector<T, kWidth>::load_between(static_cast<const T*>(tile) + column, 0, columns.end - column);
      memcpy(piece.words + i * kAccessWords, access.words, kAccessBytes);
    }
    return piece;
  }

  __device__ __forceinline__ void store(void* tile, Columns<kWidth> columns) const {
    APEX_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      T* address = static_cast<T*>(tile) + columns.first + i * columns.kStep;
      if (columns.has(i)) store_words<kAccessBytes>(address, words + i * kAccessWords);
    }
  }

  // Leaves out `before` elements, and stops at the end even inside an access. The row must be an access long.
  __device__ __forceinline__ void store(void* tile, Columns<kWidth> columns, int before) const {
    APEX_UNROLL
    for (int i = 0; i < kAccesses; ++i) {
      const int column = columns.first + i * columns.kStep;
      if (!columns.has(i)) break;
      Vector<T, kWidth> access;
      memcpy(access.words, words + i * kAccessWords, kAccessBytes);
      access.store_between(static_cast<T*>(tile) + column, i == 0 ? before : 0, columns.end - column);
    }
  }

  static __device__ __forceinline__ Piece of(const PieceValues& values) {
    Piece piece;
    APEX_UNROLL
    for (int i = 0; i < kAccesses * kAccessWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        piece.words[i] = __float_as_uint(values[i]);
      } else if constexpr (kWidth == 1) {
        piece.words[i] = narrow_pair<T>(values[i], 0.0f);  // the paired conversion is the faster instruction
      } else {
        piece.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return piece;
  }

  __device__ __forceinline__ float operator[](int element) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[element]);
    } else if constexpr (kWidth == 1) {
      return widen_pair<T>(words[element]).x;
    } else {
      const float2 pair = widen_pair<T>(words[element / 2]);
      return element % 2 ? pair.y : pair.x;
    }
  }

  __device__ __forceinline__ void unpack(PieceValues& values) const {
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[i] = (*this)[i];
  }

  // For a piece of bytes.
  __device__ __forceinline__ bool is_set(int element) const {
    return kWidth == 1 ? words[element] : words[element / 4] & 0xffu << element % 4 * 8;
  }

  // Makes the compiler widen the piece afresh, where it would keep twice the registers from an earlier pass.
  __device__ __forceinline__ void keep_packed() {
    APEX_UNROLL
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }
};

template <int kWidth>
__device__ __forceinline__ void add_from(const void* tile, DType dtype, Columns<kWidth> columns, PieceValues& values) {
  visit(dtype, [&](auto zero) {
    const auto piece = Piece<decltype(zero), kWidth>::load(tile, columns);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[i] += piece[i];
  });
}

template <int kWidth>
__device__ __forceinline__ void store_to(void* tile, DType dtype, Columns<kWidth> columns, const PieceValues& values) {
  visit(dtype, [&](auto zero) { Piece<decltype(zero), kWidth>::of(values).store(tile, columns); });
}

// Has a row's threads ask L2 for some bytes, which keeps memory busy at no cost in registers.
__device__ __forceinline__ void prefetch(const void* start, int bytes) {
  constexpr int kStride = 128;
#pragma unroll 1
  for (int byte = threadIdx.x * kStride; byte < bytes; byte += blockDim.x * kStride) {
    prefetch_line(static_cast<const char*>(start) + byte);
  }
}

// Reduces along each row of the block; all its threads must call. Two calls in a row must differ in `turn` (0 or 1)
// or in the value's type, which saves a second barrier. With kApart each row has a barrier of its own, so that one may
// load while another computes. That takes all 16 of a block's barriers, which suits only kernels with few blocks.
template <bool kApart = false, class Value, class Combine>
__device__ __forceinline__ Value row_reduce(Value value, Combine combine, Value identity, int turn) {
  if (blockDim.x < kWarpSize) {
#pragma unroll 1
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
      value = combine(value, shuffle_xor(value, distance));
    return value;
  }
  value = warp_reduce(value, combine);
  if (blockDim.x == kWarpSize) return value;

  __shared__ Value of_warp[2][kMaxWarps];
  const unsigned warps = blockDim.x / kWarpSize, source = threadIdx.x % kWarpSize;
  Value* of_row = of_warp[turn] + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) of_row[threadIdx.x / kWarpSize] = value;
  if constexpr (kApart) {
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
  } else {
    __syncthreads();
  }
  return warp_reduce(source < warps ? of_row[source] : identity, combine);
}

// The row of this thread in a grid made by `row_grid`; it may lie past the last.
__device__ __forceinline__ int64_t row_of_thread(unsigned line = threadIdx.y) {
  return (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * blockDim.y + line;
}

inline dim3 row_grid(int64_t rows, RowPlan plan) {
  const int64_t blocks = ceil_div(rows, plan.rows_per_block), layers = ceil_div(blocks, INT32_MAX);
  return {static_cast<unsigned>(ceil_div(blocks, layers)), static_cast<unsigned>(layers)};
}

inline dim3 row_block(RowPlan plan) {
  return {static_cast<unsigned>(plan.threads_per_row), static_cast<unsigned>(plan.rows_per_block)};
}

// Calls `function` with the access width as a type, for a kernel that holds T.
template <class T, class Function>
auto dispatch_width(int width, Function&& function) {
  if constexpr (sizeof(T) == 2) {
    if (width == 8) return function(std::integral_constant<int, 8>{});
  }
  if (width == 4) return function(std::integral_constant<int, 4>{});
  return function(std::integral_constant<int, 1>{});
}

// Likewise, with whether rows have several tiles: without the loops over them a kernel needs far fewer registers.
template <class T, class Function>
auto dispatch_layout(int width, RowPlan plan, Function&& function) {
  return dispatch_width<T>(width, [&](auto constant) {
    return plan.tiles > 1 ? function(constant, std::true_type{}) : function(constant, std::false_type{});
  });
}

}  // namespace apex::cuda
