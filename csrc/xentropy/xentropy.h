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

// `grad_logits` is contiguous.
Status backward(const Problem& problem, const float* grad_losses, void* grad_logits, Stream stream);

// A head's products u stand for the logits x = scale·u, or x = cap·tanh(scale·u/cap).
struct Logits {
  float scale;
  float cap;  // 0 for none
};

// It adds z_loss·(m + l)² to the loss.
struct Head {
  Logits logits;
  float z_loss;
  const float* grad_losses;  // if given, u is overwritten with its gradient
  int64_t grad_stride;       // 0 if all rows share one
};

// Forward and backward in one launch. It has no use for `maxima` and `log_sums`.
Status head(const Problem& problem, const Head& options, float* losses, Stream stream);

// Of a row of a head's logits, with p = exp(x − m − l):
//
//   log_prob = log p[k];   entropy = −Σ p·log p
//   dx[j] = dlog_prob·([j = k] − p[j]) − dentropy·p[j]·(log p[j] + entropy)
struct Statistics {
  float log_prob, entropy, maximum, log_sum;
};

// For at least one class. `argmax` is the first of the largest, or −1 for a padding row.
Status head_statistics(const Problem& problem, const Logits& logits, Statistics* statistics, int64_t* argmax,
                       Stream stream);

struct StatisticsGradients {
  const Statistics* statistics;
  const float* log_probs;  // [rows], or null for zeros
  const float* entropy;
  int64_t first_class;  // the problem holds only some of each row's classes, from this one on; not negative
};

// Overwrites the products with their gradient.
Status head_statistics_backward(const Problem& problem, const Logits& logits, const StatisticsGradients& given,
                                Stream stream);

}  // namespace apex::xentropy
