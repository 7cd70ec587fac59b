// What a dense layer does around its GEMMs, for the product p = xWᵀ [rows, columns] and a bias b [columns]:
//
//   y = act(p + b);   dp = dy·act′(p + b);   db = Σ dp, over rows
//
// Backward makes dp and db in one pass. All tensors are contiguous and of one dtype, but for db.
#pragma once

#include "core/any_array.h"
#include "core/dtype.h"
#include "core/launch.h"

namespace apex::dense {

enum class Activation : uint8_t { kNone, kRelu, kSigmoid, kGelu };  // GELU in its tanh form

struct Problem {
  DType dtype;
  int64_t rows, columns;
  Activation activation;
  const void* bias;  // or null
};

struct Gradients {
  const void* of_output;
  const void* saved;  // p for GELU, y for ReLU and the sigmoid; null without an activation
  void* of_product;   // null without an activation, where it would equal `of_output`
  AnyArray of_bias;   // absent if it is not wanted
  float* partials;    // [slabs, columns], if `of_bias` is wanted
  int64_t slabs;      // at least 1: the most blocks that may share a column
};

Status forward(const Problem& problem, const void* product, void* output, Stream stream);
Status backward(const Problem& problem, const Gradients& gradients, Stream stream);

}  // namespace apex::dense
