// A gated activation of a gate g and a value u, element by element:
//
//   y = act(g)·u;   dg = dy·u·act′(g);   du = dy·act(g)
//
// Backward can write y again, so that the layer after it need not keep y. All tensors are of one dtype. y and dy are
// contiguous. g and u are contiguous too, or the two halves of each row of one tensor; dg and du are laid out like
// them.
#pragma once

#include "core/activation.h"
#include "core/dtype.h"
#include "core/launch.h"

namespace apex::gated {

struct Problem {
  DType dtype;
  Activation activation;
  int64_t count;       // of y
  int64_t half_width;  // if positive, each row of this many elements of g or u is followed by as many of the other
  const void* gate;
  const void* up;
  void* output;  // in backward it may be null, or dy itself
};

struct Gradients {
  const void* of_output;
  void* of_gate;
  void* of_up;
};

Status forward(const Problem& problem, Stream stream);
Status backward(const Problem& problem, const Gradients& gradients, Stream stream);

}  // namespace apex::gated
