// Rotary position embedding of x [tokens, batch, heads, channels]. A head begins with one or two sections of 2q
// channels, and the rest of it is copied. With C and S the section's tables at the token's position, for j < q:
//
//   y[j] = x[j]·C[j] − x[j+q]·S[j];    y[j+q] = x[j+q]·C[j+q] + x[j]·S[j+q]
//
// Backward applies the transpose of this map.
#pragma once

#include "core/any_array.h"
#include "core/launch.h"

namespace apex::rotary {

// Contiguous, [positions, 2q]. A position outside a table gives NaN.
struct Table {
  AnyArray cosines;  // or angles, if there are no sines
  AnyArray sines;
  int64_t positions;
};

// In elements.
struct Strides {
  int64_t token, batch, head, channel;
};

struct Problem {
  const void* input;
  void* output;  // whose channels are adjacent
  DType dtype;
  int64_t tokens, batch, heads;
  int channels, pairs;  // pairs is q
  Strides input_strides, output_strides;
  bool backward;
  Table tables[2];

  // A token's position is its index, unless one of these two is given.
  int64_t image_width;  // if positive: section 0 turns by the token's row, and section 1 by its column
  const void* starts;   // [sequences + 1] bounds of packed sequences; tokens outside them are copied
  bool starts_are_64_bit;
  int64_t sequences;
};

Status rotate(const Problem& problem, Stream stream);

}  // namespace apex::rotary
