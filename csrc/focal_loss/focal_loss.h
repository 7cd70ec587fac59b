// The sigmoid focal loss of logits x [rows, classes] and targets k [rows], with label smoothing s:
//
//   term(z) = σ(z)^γ·(softplus z − z·s/2)
//   loss = Σ (j = k ? α·term(−x[j]) : (1 − α)·term(x[j])) / positives,   over rows and j < real_classes
//
// Forward keeps nothing: backward reads the logits again, which moves less than storing a gradient and scaling it.
#pragma once

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::focal_loss {

constexpr int64_t kDroppedRow = -2;                // as a target; any other negative one matches no class
constexpr int64_t kMaxClasses = int64_t{1} << 30;  // columns are counted in 32 bits

struct Problem {
  const void* logits;  // contiguous
  DType dtype;
  int64_t rows;
  int classes, real_classes;
  const int64_t* targets;  // one of `classes` or more fails a device assert
  const float* positives;
  float alpha, gamma, smoothing;
};

constexpr int kPartials = 4096;  // the floats of forward's workspace

Status forward(const Problem& problem, float* partials, float* loss, Stream stream);
Status backward(const Problem& problem, const float* grad_loss, void* grad_logits, Stream stream);

}  // namespace apex::focal_loss
