// Rotary embedding of queries and keys [batch, positions, heads, channels] in one launch, after an optional RMSNorm of
// each head. A head's leading `width` channels form pairs (a, b), either (j, j + width/2) or (2j, 2j + 1):
//
//   n = x·(offset + weight)/√(mean x² + eps), or x
//   y[a] = n[a]·C[a] − n[b]·S[a];    y[b] = n[b]·C[b] + n[a]·S[b];    y = n past the pairs
//
// Backward applies the rotation's transpose, and then the norm's backward (norm/norm.h), for which it reads x again.
#pragma once

#include "core/any_array.h"
#include "core/launch.h"

namespace apex::rotary {

constexpr int kMaxChannels = 2048, kMaxNormedChannels = 256;

// Channels are adjacent. Strides are in elements.
struct Heads {
  void* data;
  int64_t batch_stride, position_stride, head_stride;
};

// The queries or the keys.
struct Side {
  int heads;     // 0 if it is absent
  Heads source;  // x, or dy in backward
  Heads target;  // y, or dx
  Heads saved;   // x, in the backward of a norm
  AnyArray weight, grad_weight;
};

struct QkProblem {
  DType dtype;
  int64_t batch, positions;
  int channels, width;
  Side sides[2];
  Heads cosines, sines;
  DType table_dtype;
  bool adjacent;
  bool per_pair;  // the tables have one entry for both channels of a pair
  bool negated;   // S is minus the table
  bool normed, backward;
  float eps, offset;
  float* partials;  // [slabs, 2, channels], if a weight's gradient is wanted
  int64_t slabs;
};

Status rotate_qk(const QkProblem& problem, Stream stream);

}  // namespace apex::rotary
