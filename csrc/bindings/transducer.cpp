#if defined(USE_CUDA)

#include "transducer/transducer.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

using OptionalTensor = std::optional<Tensor>;

const int64_t* integers(const Operands& operands, const Tensor& tensor, const char* name, int64_t count) {
  return static_cast<const int64_t*>(operands.contiguous(tensor, name, count, ScalarType::Long));
}

// `cells` is the tensor with a row for each cell: [batch, max_frames, max_positions, width], or [rows, width] if
// packed.
transducer::Layout layout_of(const Operands& operands, const Tensor& cells, const Tensor& frames,
                             const Tensor& positions, const OptionalTensor& ends, int64_t max_frames,
                             int64_t max_positions) {
  const int64_t batch = frames.numel();
  operands.require(batch <= INT32_MAX, "fewer than 2^31 samples");
  operands.require(ends ? cells.dim() == 2
                        : cells.dim() == 4 && cells.size(0) == batch && cells.size(1) == max_frames &&
                              cells.size(2) == max_positions,
                   "cells [batch, frames, positions, width], or [rows, width] with ends");
  // An empty `ends` has no address, which would read as the padded layout.
  operands.require(!ends || batch > 0 || cells.size(0) == 0, "a sample, if there are packed rows");
  return {batch,
          max_frames,
          max_positions,
          ends ? cells.size(0) : batch * max_frames * max_positions,
          integers(operands, frames, "frames", batch),
          integers(operands, positions, "positions", batch),
          ends ? integers(operands, *ends, "ends", batch) : nullptr};
}

transducer::Joint joint_of(const Operands& operands, const Tensor& f, const Tensor& g, const Tensor& frames,
                           const Tensor& positions, const OptionalTensor& ends, bool relu, const OptionalTensor& keep,
                           double scale, const Tensor& cells) {
  operands.require(f.dim() == 3 && g.dim() == 3, "3-D f and g");
  transducer::Joint joint = {};
  joint.layout = layout_of(operands, cells, frames, positions, ends, f.size(1), g.size(1));
  joint.dtype = dtype_of(f);
  joint.width = f.size(2);
  joint.f = operands.contiguous(f, "f", joint.layout.batch * f.size(1) * joint.width);
  joint.g = operands.contiguous(g, "g", joint.layout.batch * g.size(1) * joint.width, f.scalar_type());
  joint.relu = relu;
  const int64_t count = joint.layout.rows * joint.width;
  if (keep) joint.keep = static_cast<const uint8_t*>(operands.contiguous(*keep, "keep", count, ScalarType::Bool));
  joint.scale = static_cast<float>(scale);
  return joint;
}

void transducer_joint_forward(Tensor f, Tensor g, Tensor frames, Tensor positions, OptionalTensor ends, bool relu,
                              OptionalTensor keep, double scale, Tensor output) {
  const Operands operands("transducer_joint_forward", f);
  const auto joint = joint_of(operands, f, g, frames, positions, ends, relu, keep, scale, output);
  void* target = operands.contiguous(output, "output", joint.layout.rows * joint.width, f.scalar_type());
  launch_on(operands.device(), [&](Stream stream) { return transducer::joint_forward(joint, target, stream); });
}

void transducer_joint_backward(Tensor f, Tensor g, Tensor frames, Tensor positions, OptionalTensor ends, bool relu,
                               OptionalTensor keep, double scale, Tensor grad_output, Tensor grad_f, Tensor grad_g) {
  const Operands operands("transducer_joint_backward", f);
  const auto joint = joint_of(operands, f, g, frames, positions, ends, relu, keep, scale, grad_output);
  const void* grads = operands.contiguous(grad_output, "grad_output", joint.layout.rows * joint.width, f.scalar_type());
  void* of_f = operands.contiguous(grad_f, "grad_f", f.numel(), f.scalar_type());
  void* of_g = operands.contiguous(grad_g, "grad_g", g.numel(), f.scalar_type());
  launch_on(operands.device(),
            [&](Stream stream) { return transducer::joint_backward(joint, grads, of_f, of_g, stream); });
}

transducer::Loss loss_of(const Operands& operands, const Tensor& logits, const Tensor& labels, const Tensor& frames,
                         const Tensor& positions, const OptionalTensor& ends, int64_t blank, const Tensor& scores,
                         const Tensor& paths) {
  operands.require(paths.dim() == 4 && paths.size(3) > 0, "paths [2, batch, frames, positions], with a position");
  transducer::Loss loss = {};
  loss.layout = layout_of(operands, logits, frames, positions, ends, paths.size(2), paths.size(3));
  loss.dtype = dtype_of(logits);
  loss.classes = logits.size(logits.dim() - 1);
  operands.require(blank >= 0 && blank < loss.classes, "a blank that is a class");
  loss.blank = blank;
  loss.logits = operands.contiguous(logits, "logits", loss.layout.rows * loss.classes);
  loss.labels = integers(operands, labels, "labels", loss.layout.batch * (paths.size(3) - 1));
  const int64_t cells = loss.layout.batch * paths.size(2) * paths.size(3);
  constexpr int64_t kScores = sizeof(transducer::CellScores) / sizeof(float);
  loss.scores = reinterpret_cast<transducer::CellScores*>(operands.floats(scores, "scores", kScores * cells));
  loss.alpha = operands.floats(paths, "paths", 2 * cells);
  loss.beta = loss.alpha + cells;
  return loss;
}

void transducer_loss_forward(Tensor logits, Tensor labels, Tensor frames, Tensor positions, OptionalTensor ends,
                             int64_t blank, Tensor scores, Tensor paths, Tensor losses) {
  const Operands operands("transducer_loss_forward", logits);
  const auto loss = loss_of(operands, logits, labels, frames, positions, ends, blank, scores, paths);
  const AnyArray output = operands.any_array(losses, "losses", loss.layout.batch);
  launch_on(operands.device(), [&](Stream stream) { return transducer::loss_forward(loss, output, stream); });
}

void transducer_loss_backward(Tensor logits, Tensor labels, Tensor frames, Tensor positions, OptionalTensor ends,
                              int64_t blank, Tensor scores, Tensor paths, Tensor grad_losses, Tensor grad_logits) {
  const Operands operands("transducer_loss_backward", logits);
  const auto loss = loss_of(operands, logits, labels, frames, positions, ends, blank, scores, paths);
  const AnyArray grads = operands.any_array(grad_losses, "grad_losses", loss.layout.batch);
  void* output = operands.contiguous(grad_logits, "grad_logits", logits.numel(), logits.scalar_type());
  launch_on(operands.device(), [&](Stream stream) { return transducer::loss_backward(loss, grads, output, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("transducer_joint_forward", TORCH_BOX(&transducer_joint_forward));
  library.impl("transducer_joint_backward", TORCH_BOX(&transducer_joint_backward));
  library.impl("transducer_loss_forward", TORCH_BOX(&transducer_loss_forward));
  library.impl("transducer_loss_backward", TORCH_BOX(&transducer_loss_backward));
}

}  // namespace apex::bindings

#endif
