// What a mixture of experts does around its grouped matrix products.
//
// Each of T tokens makes k choices of an expert. A *pair* is a token and one choice, numbered token·k + choice. The
// products work on T·k *rows*, which are the pairs in the order of their experts. A pair that names no expert, as for
// another rank's, has no row. That leaves the last rows unused, and nothing here reads or writes those.
//
// All tensors are contiguous.
#pragma once

#include "core/activation.h"
#include "core/any_array.h"
#include "core/dtype.h"
#include "core/launch.h"

namespace apex::experts {

constexpr int32_t kNoRow = -1;

struct Routing {
  int64_t tokens, choices;  // their product fits an int32_t
  int32_t* rows;            // each pair's

  APEX_HD int64_t pairs() const { return tokens * choices; }

  // Whatever the table holds, no kernel leaves its tensors.
  APEX_HD bool has(int64_t row) const { return row >= 0 && row < pairs(); }
};

// Fills `routing.rows` from each pair's expert, stably, and `ends` with the row at which each expert's rows end.
Status sort(const Routing& routing, const int64_t* chosen, int32_t experts, int32_t* ends, Stream stream);

struct Transfer {
  DType dtype;
  int64_t width;
  void* of_tokens;  // [T, width]
  void* of_rows;    // [T·k, width]
};

// Copies each token to its rows.
Status spread(const Routing& routing, const Transfer& transfer, Stream stream);
// Gives each token the sum of its rows, in the order of its choices.
Status collect(const Routing& routing, const Transfer& transfer, Stream stream);

// With a row's gate g, value u and routing weight w:
//
//   y = w·act(g)·u;   dg = w·dy·u·act′(g);   du = w·dy·act(g);   dw = Σ dy·act(g)·u
//
// The weight comes before the down projection, so its gradient needs no output of the expert.
struct Gate {
  DType dtype;
  Activation activation;
  int64_t width;
  AnyArray weights;       // each pair's
  const void* projected;  // [T·k, 2·width], the gate first
  void* product;          // y, [T·k, width]. Backward finds dy here, and writes y again.
};

Status gate_forward(const Routing& routing, const Gate& gate, Stream stream);
// A pair without a row gets dw = 0.
Status gate_backward(const Routing& routing, const Gate& gate, void* grad_projected, AnyArray grad_weights,
                     Stream stream);

// Zeroes the `count` elements that `grad` has for each expert without rows: a product over nothing may write anything.
Status clear_idle(const int32_t* ends, int32_t experts, DType dtype, int64_t count, void* grad, Stream stream);

}  // namespace apex::experts
