// Two products of rows, for an index k [rows] into a table [table_rows, width]. Each one's gradients are made of the
// two, so they serve derivatives of every order.
//
//   gather:   output[i] = table[k[i]]·values[i]
//   scatter:  table[m] = Σ first[i]·second[i],   over the i with k[i] = m, in rising order
//
// All tensors are contiguous. An index that is out of range fails a device assert.
#pragma once

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::index_mul {

struct Problem {
  DType dtype;
  int64_t rows, table_rows, width;
  const int64_t* index;
};

// The rows sorted by index. Those that go to row m of the table are order[starts[m] .. starts[m + 1]).
struct Groups {
  const int64_t* order;
  const int64_t* starts;
  float* chunk_sums;  // workspace [rows / kChunk, width]
};

// Each aligned chunk of `order` that lies within one group is summed first, so that no thread walks a large group.
constexpr int kChunk = 128;

Status gather(const Problem& problem, const void* table, const void* values, void* output, Stream stream);
Status scatter(const Problem& problem, const Groups& groups, const void* first, const void* second, void* table,
               Stream stream);

}  // namespace apex::index_mul
