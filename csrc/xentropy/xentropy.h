// Softmax cross-entropy of logits x [rows, classes] and labels k [rows], with label smoothing s:
//
//   m = max x;   l = log Σ exp(x − m);   loss = l + (1 − s)(m − x[k]) + s·mean(m − x)
//   dx[j] = dloss·(exp(x[j] − m − l) − (1 − s)[j = k] − s/classes)
//
// m and l stay apart because their sum would round l away when the logits are large.
#pragma once

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::xentropy {

struct Problem {
  const void* logits;
  DType dtype;
  int64_t rows, classes, row_stride;
  const int64_t* labels;  // one outside [0, classes) matches no class, and its loss is NaN
  float smoothing;
  bool has_padding;
  int64_t padding_label;  // such rows are not read, and all their results are zero
  float* maxima;          // m and l, [rows]: forward writes them and backward reads them
  float* log_sums;
};

Status forward(const Problem& problem, float* losses, Stream stream);

// Rows of `grad_logits` begin `grad_stride` elements apart. It is either the logits themselves, or apart from them.
Status backward(const Problem& problem, const float* grad_losses, void* grad_logits, int64_t grad_stride,
                Stream stream);

}  // namespace apex::xentropy
