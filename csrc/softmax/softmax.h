// Softmax over the visible keys of contiguous [batch, heads, queries, keys] scores.
//
//   y = softmax(scale * x) over the visible keys, 0 at hidden ones      dx = scale * y * (dy - sum(dy * y))
//
// A row with nothing visible above -inf gives zeros.
#pragma once

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::softmax {

struct Scores {
  int64_t rows, queries, keys;
  DType dtype;
  float scale;
  bool causal;  // hides the keys after a query's own index
};

// A nonzero byte hides its key. Keys are adjacent; any other stride may be 0.
struct Mask {
  const uint8_t* data;  // null hides nothing
  const uint8_t* end;   // after its last byte
  int64_t heads, batch_stride, head_stride, query_stride;
};

// Both need rows > 0 and keys > 0.
Status forward(const Scores& scores, const void* x, const Mask& mask, void* y, Stream stream);
Status backward(const Scores& scores, const void* dy, const void* y, void* dx, Stream stream);

}  // namespace apex::softmax
