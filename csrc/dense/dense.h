// What a dense layer does around its GEMMs, for the product p = xWᵀ [rows, columns] and a bias b [columns]:
//
//   y = act(p + b);   dp = dy·act′(p + b);   db = Σ dp, over rows
//
// Backward makes dp and db in one pass. Without an activation it can instead undo a dropout, dp = dy·mask·scale, and
// write dp in another dtype. All tensors are contiguous.
#pragma once

#include "core/activation.h"
#include "core/any_array.h"
#include "core/launch.h"

namespace apex::dense {

struct Problem {
  DType dtype;
  int64_t rows, columns;
  Activation activation;
  AnyArray bias;
};

struct Gradients {
  const void* of_output;
  const void* saved;    // y for ReLU and the sigmoid, else p; null without an activation
  const uint8_t* mask;  // or null
  float scale;
  AnyArray of_product;  // may be `of_output` itself; absent where it would be a copy
  AnyArray of_bias;     // absent if it is not wanted
  float* partials;      // [slabs, columns], if `of_bias` is wanted
  int64_t slabs;        // at least 1: the most blocks that may share a column
};

Status forward(const Problem& problem, const void* product, void* output, Stream stream);
Status backward(const Problem& problem, const Gradients& gradients, Stream stream);

}  // namespace apex::dense
