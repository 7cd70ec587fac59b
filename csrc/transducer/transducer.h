// The RNN transducer's joint and loss. Sample b has a lattice of cells (t, u), for t < frames[b] and u < positions[b],
// and each cell is a row of a contiguous 2-D tensor.
//
//   joint:  row(t, u) = dropout(relu(f[b, t] + g[b, u]))
//   loss:   with ℓ = log_softmax(row), blank = ℓ[blank], emit = ℓ[label[b, u]], and terms outside the lattice dropped,
//           α(0, 0) = 0;          α(t, u) = logaddexp(α(t−1, u) + blank(t−1, u), α(t, u−1) + emit(t, u−1))
//           β(last) = blank(last);  β(t, u) = logaddexp(β(t+1, u) + blank(t, u), β(t, u+1) + emit(t, u))
//           loss = −β(0, 0)
//
// Lengths, offsets and labels that do not fit fail a device assert before anything is indexed by them.
#pragma once

#include "core/any_array.h"
#include "core/launch.h"

namespace apex::transducer {

// Padded, the rows are [batch, max_frames, max_positions]. Packed, they are each sample's own cells in turn, t-major,
// and then any number of spare rows.
struct Layout {
  int64_t batch, max_frames, max_positions, rows;
  const int64_t* frames;
  const int64_t* positions;
  const int64_t* ends;  // the row after each sample's last if packed, else null
};

struct Joint {
  Layout layout;
  DType dtype;
  int64_t width;
  const void* f;  // [batch, max_frames, width]
  const void* g;  // [batch, max_positions, width]
  bool relu;
  const uint8_t* keep;  // dropout's mask [rows, width], or null
  float scale;          // of what dropout keeps
};

// Rows that are no cell get −1.
Status joint_forward(const Joint& joint, void* output, Stream stream);
Status joint_backward(const Joint& joint, const void* grad_output, void* grad_f, void* grad_g, Stream stream);

// A cell's log-sum-exp, as its maximum and the rest, and the log-probabilities of its two ways out.
struct CellScores {
  float maximum, log_sum, blank, emit;
};

struct Loss {
  Layout layout;
  DType dtype;
  int64_t classes, blank;
  const void* logits;     // [rows, classes]
  const int64_t* labels;  // [batch, max_positions − 1]
  // Forward writes these at the cells of [batch, max_frames, max_positions], and backward reads them.
  CellScores* scores;
  float* alpha;
  float* beta;
};

Status loss_forward(const Loss& loss, AnyArray losses, Stream stream);

// Rows that are no cell get zeros.
Status loss_backward(const Loss& loss, AnyArray grad_losses, void* grad_logits, Stream stream);

}  // namespace apex::transducer
