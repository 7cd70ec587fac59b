// The multi-tensor driver for GPUs. The table travels as a kernel argument, so a launch needs no copy and a CUDA graph
// captures it whole. Each block finds its row by binary search, and takes a few thousand elements of it.
// Norms take a second kernel, which adds the blocks' shares in a fixed order.
#pragma once

#include <algorithm>

#include "cuda/reduce.cuh"
#include "cuda/status.cuh"
#include "cuda/tile.cuh"

namespace apex::cuda::multi_tensor {

// What fits in the 32 KB that a kernel's arguments may take.
constexpr int kRowsPerLaunch = 512;
// Blocks of a pass with norms take more tiles beyond this many, so the workspace has a fixed size.
constexpr int kNormBlocks = 16384;
constexpr int kSharesPerNorm = kNormBlocks + kRowsPerLaunch;
constexpr int kWorkspaceSize = kMaxNorms * kSharesPerNorm;
// Narrow rows take several tiles a block only while this many blocks remain, which is ten waves on an H100.
constexpr int kFewestBlocks = 4096;
// Caps a thread at 80 registers, which no pass exceeds.
constexpr int kBlocksPerMultiprocessor = 3;

struct Blocks {
  int32_t first[kRowsPerLaunch + 1];  // row r has blocks [first[r], first[r + 1])
  int32_t rows;
  int64_t first_row;  // in the caller's table
  int64_t elements_per_block;
};

struct Rows {
  Row rows[kRowsPerLaunch];
};

// The slot after the last format says whether every column can be accessed in packs.
constexpr int kAlignedSlot = kMaxColumns;

inline Row with_alignment(Row row) {
  uintptr_t misaligned = 0;
  for (int column = 0; column < kMaxColumns; ++column) {
    if (row.format[column] == Format::kCodes) continue;  // always aligned, for their scales' sake
    misaligned |= reinterpret_cast<uintptr_t>(row.data[column]) % (kPackLanes * size_of(row.format[column]));
  }
  row.format[kAlignedSlot] = static_cast<Format>(misaligned == 0);
  return row;
}

inline bool is_narrow(const Row& row) {
  for (int column = 0; column < kMaxColumns; ++column) {
    if (row.data[column] && row.format[column] == Format::kFloat32) return false;
  }
  return true;
}

// The next slot says whether the row has just a pass's usual columns, all in bf16 or codes.
constexpr int kUsualSlot = kAlignedSlot + 1;

// A thread with eight neighbours has half as many scales to find: on an H100 that gains 3% of the floor.
template <class Pass>
constexpr bool kPairsPacks = Pass::kCodedColumns != 0;

template <class Pass>
Row with_usual_mark(Row row) {
  bool is_usual = static_cast<bool>(row.format[kAlignedSlot]);
  for (int column = 0; column < kMaxColumns; ++column) {
    const bool has_usual_format = row.format[column] == Format::kBFloat16 || row.format[column] == Format::kCodes;
    is_usual &= Pass::kUsualColumns >> column & 1 ? row.data[column] && has_usual_format : !row.data[column];
    is_usual &= !kPairsPacks<Pass> || reinterpret_cast<uintptr_t>(row.data[column]) % 16 == 0;
  }
  row.format[kUsualSlot] = static_cast<Format>(is_usual);
  return row;
}

// Such a row, in a form from which the compiler drops the branches on formats: with so few bytes to move, a pass is
// bound by its instructions.
template <int kColumns>
__device__ __forceinline__ Row as_usual(const Row& row) {
  Row usual{};
  usual.size = row.size;
  APEX_UNROLL
  for (int column = 0; column < kMaxColumns; ++column) {
    if (kColumns >> column & 1) {
      usual.data[column] = row.data[column];
      usual.format[column] = Format::kBFloat16;
      __builtin_assume(usual.data[column] != nullptr);
    }
  }
  return usual;
}

template <class Norm, class T>
__device__ __forceinline__ T block_total(T value) {
  return block_reduce(value, [](T a, T b) { return Norm::combine(a, b); }, T{0});
}

template <class Pass>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    run_pass(const __grid_constant__ Arguments arguments, float* shares, const __grid_constant__ Blocks blocks,
             const __grid_constant__ Rows table) {
  using Norm = typename Pass::Norm;
  constexpr int kTileSize = kThreads * kPackLanes * Pass::kPacksPerThread;
  const int block = static_cast<int>(blockIdx.x);

  // The last row that starts at or before this block, which passes over empty ones.
  int low = 0;
  for (int high = blocks.rows; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (blocks.first[middle] <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const Row& row = table.rows[low];

  float totals[kMaxNorms] = {};
  ArgumentReader reader{arguments, blocks.first_row + low};
  const Pass pass(reader);
  if (arguments.skip.at(0) == 0) {
    int64_t begin = (block - blocks.first[low]) * blocks.elements_per_block;
    const int64_t end = min(begin + blocks.elements_per_block, row.size);
    if constexpr (Pass::kUsualColumns != 0) {
      if (static_cast<bool>(row.format[kUsualSlot])) {
        const Row usual = as_usual<Pass::kUsualColumns>(row);
#pragma unroll 1
        for (; begin + kTileSize <= end; begin += kTileSize) {
          Tile<Norm, Pass::kPacksPerThread, true, kPairsPacks<Pass>> tile{usual, begin, kTileSize, totals};
          pass(tile);
        }
      }
    }
    if (static_cast<bool>(row.format[kAlignedSlot])) {
#pragma unroll 1
      for (; begin + kTileSize <= end; begin += kTileSize) {
        Tile<Norm, Pass::kPacksPerThread, true> tile{row, begin, kTileSize, totals};
        pass(tile);
      }
    }
    constexpr int kLooseSize = kThreads * kPackLanes;
#pragma unroll 1
    for (; begin < end; begin += kLooseSize) {
      Tile<Norm, 1, false> tile{row, begin, static_cast<int>(min(end - begin, int64_t{kLooseSize})), totals};
      pass(tile);
    }
  }

  if constexpr (Pass::kNorms > 0) {
    APEX_UNROLL
    for (int norm = 0; norm < Pass::kNorms; ++norm) {
      const float share = block_total<Norm>(totals[norm]);
      if (threadIdx.x == 0) shares[norm * kSharesPerNorm + block] = share;
    }
  }
}

// The grid is rows by norms.
template <class Norm>
__global__ void __launch_bounds__(kThreads) finish_norms(const float* shares, const __grid_constant__ Blocks blocks,
                                                         float* norms, int64_t all_rows, int32_t* nonfinite) {
  const int row = static_cast<int>(blockIdx.x), norm = static_cast<int>(blockIdx.y);
  double total = 0;
  for (int block = blocks.first[row] + static_cast<int>(threadIdx.x); block < blocks.first[row + 1];
       block += kThreads) {
    total = Norm::combine(total, double{shares[norm * kSharesPerNorm + block]});
  }
  total = block_total<Norm>(total);
  if (threadIdx.x == 0) {
    const float result = Norm::finish(total);
    norms[norm * all_rows + blocks.first_row + row] = result;
    report_nonfinite(Lanes<1>{{result}}, nonfinite);
  }
}

template <class Pass>
Status launch(const Row* rows, int64_t count, const Arguments& arguments, float* workspace, cudaStream_t stream) {
  constexpr int64_t kTileSize = kThreads * kPackLanes * Pass::kPacksPerThread;
  constexpr int64_t kMostBlocks = Pass::kNorms > 0 ? kNormBlocks : 1 << 30;
  Blocks blocks{};
  Rows table{};
  for (blocks.first_row = 0; blocks.first_row < count; blocks.first_row += kRowsPerLaunch) {
    blocks.rows = static_cast<int32_t>(std::min<int64_t>(kRowsPerLaunch, count - blocks.first_row));
    int64_t elements = 0, narrow_elements = 0;
    for (int row = 0; row < blocks.rows; ++row) {
      table.rows[row] = with_usual_mark<Pass>(with_alignment(rows[blocks.first_row + row]));
      elements += table.rows[row].size;
      if (is_narrow(table.rows[row])) narrow_elements += table.rows[row].size;
    }
    // One tile per block where it can be: with four, Adam falls from 100% of the floor to 98% on an H100.
    const int64_t most_tiles = 2 * narrow_elements > elements ? Pass::kNarrowTiles : Pass::kWideTiles;
    const int64_t tiles = std::clamp<int64_t>(elements / (kTileSize * kFewestBlocks), 1, most_tiles);
    blocks.elements_per_block = kTileSize * std::max<int64_t>(tiles, ceil_div(elements, kTileSize * kMostBlocks));
    for (int row = 0; row < blocks.rows; ++row) {
      const int64_t needed = ceil_div(table.rows[row].size, blocks.elements_per_block);
      blocks.first[row + 1] = blocks.first[row] + static_cast<int32_t>(needed);
    }
    if (elements > 0) {
      run_pass<Pass><<<blocks.first[blocks.rows], kThreads, 0, stream>>>(arguments, workspace, blocks, table);
    }
    if constexpr (Pass::kNorms > 0) {
      finish_norms<typename Pass::Norm><<<dim3(blocks.rows, Pass::kNorms), kThreads, 0, stream>>>(
          workspace, blocks, arguments.norms, count, arguments.nonfinite);
    }
    if (const Status status = last_launch(); status.error) return status;
  }
  return {};
}

}  // namespace apex::cuda::multi_tensor
