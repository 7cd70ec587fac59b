// SwiGLU of a gate g and a value u, element by element, with s = σ(g):
//
//   y = g·s·u;   dg = dy·u·s·(1 + g(1 − s));   du = dy·g·s
//
// Backward can write y again, so that the layer after it need not keep y. All tensors are contiguous and of one dtype.
#pragma once

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::swiglu {

struct Problem {
  DType dtype;
  int64_t count;
  const void* gate;
  const void* up;
  void* output;  // backward may leave it null
};

struct Gradients {
  const void* of_output;
  void* of_gate;
  void* of_up;
};

Status forward(const Problem& problem, Stream stream);
Status backward(const Problem& problem, const Gradients& gradients, Stream stream);

}  // namespace apex::swiglu
