// The contract between multi-tensor passes and the drivers that run them on a CPU or a GPU.
//
// A table has one row per tensor and one column per operand. A pass is a struct that a driver builds for a row, from
// an ArgumentReader, and then calls on each tile of that row. A tile offers:
//
//   kLanes                 how many elements the caller handles at once
//   row                    the row that it belongs to
//   fetch(column)          starts a load; `.values()` of the result gives Lanes. Fetch everything, then use it, so
//                          that the loads overlap. An absent column and lanes past the end read as zero
//   store(column, lanes)   rounds to the column's format. Does nothing for an absent column or past the end
//   index(lane)            the lane's position in the tensor, in memory order
//   reduce(result, lanes)  folds the lanes into one of the pass's per-tensor norms
//
// For columns of codes, whose blocks a tile never splits with another:
//
//   kRun                   how many neighbouring lanes lie in one block
//   holds(lane)            whether the lane is before the end
//   fetch_codes(column)    starts a load; the result has `code(lane)` and `scale(lane)`
//   least_in_block(word), most_in_block(word)   over the runs of a block, of a word that each gives
//   store_codes(column, first_lane, codes, scale)   stores the low bytes of one run's codes, and its block's scale
//
// A pass derives from PassDefaults, and sets kPacksPerThread: how many accesses a GPU thread makes to each column.
#pragma once

#include <math.h>
#include <stdint.h>

#include "core/dtype.h"

namespace apex {

// kBits16 is an int16 tensor, moved unchanged to and from the upper half of a lane.
// kCodes is an int8 tensor: a byte for each element, padded to whole blocks, and then a 32-bit scale for each block.
enum class Format : uint8_t { kFloat32, kFloat16, kBFloat16, kBits16, kCodes };

// Of an element in any format but kCodes.
APEX_HD int size_of(Format format) { return format == Format::kFloat32 ? 4 : 2; }

constexpr int kCodeBlock = 32;

APEX_HD int64_t code_blocks(int64_t elements) {
  return static_cast<int64_t>((static_cast<uint64_t>(elements) + kCodeBlock - 1) / kCodeBlock);
}

APEX_HD uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }
APEX_HD uint32_t greater(uint32_t a, uint32_t b) { return a > b ? a : b; }

constexpr int kMaxColumns = 5;

// apex/_ops/multi_tensor/table.py packs the same layout.
struct Row {
  void* data[kMaxColumns];  // null for an absent column
  int64_t size;
  Format format[8];

  APEX_HD uint32_t* scales(int column) const {
    return static_cast<uint32_t*>(data[column]) + code_blocks(size) * (kCodeBlock / 4);
  }
};
static_assert(sizeof(Row) == 56);

template <int kCount>
struct Lanes {
  float values[kCount];

  APEX_HD float& operator[](int lane) { return values[lane]; }
  APEX_HD const float& operator[](int lane) const { return values[lane]; }
};

// A number that the host knows, or that is read on the device: one for the whole table, or one per row.
struct Scalar {
  const void* data = nullptr;
  float value = 0;
  uint16_t is_integer = 0;
  uint16_t stride = 0;

  APEX_HD float at(int64_t row) const {
    if (!data) return value;
    const int64_t offset = row * stride;
    return is_integer ? static_cast<float>(static_cast<const int32_t*>(data)[offset])
                      : static_cast<const float*>(data)[offset];
  }
};

constexpr int kMaxScalars = 20;

struct Arguments {
  Scalar skip;                  // the pass changes nothing unless this is zero
  Scalar scalars[kMaxScalars];  // in the order of the pass's constructor
  int32_t* nonfinite;           // optional; becomes 1 when the pass meets an inf or NaN
  float* norms;                 // [Pass::kNorms][rows]
};

struct ArgumentReader {
  const Arguments& arguments;
  int64_t row;
  int position = 0;

  APEX_HD float number() { return arguments.scalars[position++].at(row); }
  APEX_HD bool flag() { return number() != 0; }
};

struct L2Norm {
  template <class T>
  APEX_HD static T of(T value) {
    return value * value;
  }
  template <class T>
  APEX_HD static T combine(T a, T b) {
    return a + b;
  }
  // Through fp32, so that an overflowing sum is inf however it was split.
  APEX_HD static float finish(double total) { return sqrtf(static_cast<float>(total)); }
};

struct MaxNorm {
  APEX_HD static float of(float value) { return fabsf(value); }
  template <class T>
  APEX_HD static T combine(T a, T b) {
    return (b > a) | (b != b) ? b : a;  // unlike fmax, keeps a NaN
  }
  APEX_HD static float finish(double total) { return static_cast<float>(total); }
};

// What a pass says of itself, unless it hides these with its own.
struct PassDefaults {
  static constexpr int kNorms = 0;
  using Norm = L2Norm;
  // A mask of the columns of its commonest rows, or none. The CPU has a quicker loop for those in fp32, a GPU in bf16.
  static constexpr int kUsualColumns = 0;
  // Tiles per GPU block where rows have only 16-bit columns, too few bytes to hide a long constructor behind.
  static constexpr int kNarrowTiles = 1;
  // And where they have fp32 ones.
  static constexpr int kWideTiles = 1;
  // A mask of the columns that it takes as codes.
  static constexpr int kCodedColumns = 0;
};

constexpr int kMaxNorms = 2;

template <int kCount>
APEX_HD void report_nonfinite(const Lanes<kCount>& lanes, int32_t* flag) {
  uint32_t found = 0;
  APEX_UNROLL
  for (int lane = 0; lane < kCount; ++lane) found |= is_finite(lanes[lane]) ? 0u : 1u;
  // Racing writers all store the same value.
  if (found && flag) *static_cast<volatile int32_t*>(flag) = 1;
}

}  // namespace apex
