#if defined(USE_CUDA)

#include "xentropy/xentropy.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

xentropy::Problem problem_of(const Operands& operands, const Tensor& logits, const Tensor& labels, double smoothing,
                             std::optional<int64_t> padding_label) {
  operands.require(logits.dim() == 2 && (logits.size(1) <= 1 || logits.stride(1) == 1 || logits.numel() == 0),
                   "2-D logits whose classes are adjacent");
  xentropy::Problem problem = {};
  problem.logits = operands.data(logits, "logits");
  problem.dtype = dtype_of(logits);
  problem.rows = logits.size(0);
  problem.classes = logits.size(1);
  problem.row_stride = logits.stride(0);
  problem.labels = static_cast<const int64_t*>(operands.contiguous(labels, "labels", problem.rows, ScalarType::Long));
  problem.smoothing = static_cast<float>(smoothing);
  problem.has_padding = padding_label.has_value();
  problem.padding_label = padding_label.value_or(0);
  return problem;
}

xentropy::Problem with_statistics(xentropy::Problem problem, const Operands& operands, const Tensor& maxima,
                                  const Tensor& log_sums) {
  problem.maxima = operands.floats(maxima, "maxima", problem.rows);
  problem.log_sums = operands.floats(log_sums, "log_sums", problem.rows);
  return problem;
}

void cross_entropy_forward(Tensor logits, Tensor labels, double smoothing, std::optional<int64_t> padding_label,
                           Tensor maxima, Tensor log_sums, Tensor losses) {
  const Operands operands("cross_entropy_forward", logits);
  const auto problem =
      with_statistics(problem_of(operands, logits, labels, smoothing, padding_label), operands, maxima, log_sums);
  float* output = operands.floats(losses, "losses", problem.rows);
  launch_on(operands.device(), [&](Stream stream) { return xentropy::forward(problem, output, stream); });
}

void cross_entropy_backward(Tensor logits, Tensor labels, double smoothing, std::optional<int64_t> padding_label,
                            Tensor maxima, Tensor log_sums, Tensor grad_losses, Tensor grad_logits) {
  const Operands operands("cross_entropy_backward", logits);
  const auto problem =
      with_statistics(problem_of(operands, logits, labels, smoothing, padding_label), operands, maxima, log_sums);
  const float* grads = operands.floats(grad_losses, "grad_losses", problem.rows);
  void* output = operands.contiguous(grad_logits, "grad_logits", logits.numel(), logits.scalar_type());
  launch_on(operands.device(), [&](Stream stream) { return xentropy::backward(problem, grads, output, stream); });
}

void head_cross_entropy(Tensor products, Tensor labels, double smoothing, int64_t ignore_index, double logit_scale,
                        std::optional<double> softcap, double z_loss, std::optional<Tensor> grad_losses,
                        Tensor losses) {
  const Operands operands("head_cross_entropy", products);
  const auto problem = problem_of(operands, products, labels, smoothing, ignore_index);
  operands.require(problem.rows <= 1 || problem.row_stride >= problem.classes, "rows that do not overlap");
  operands.require(problem.classes <= INT32_MAX, "fewer than 2^31 classes");
  xentropy::Head head = {};
  head.scale = static_cast<float>(logit_scale);
  head.cap = static_cast<float>(softcap.value_or(0.0));
  head.z_loss = static_cast<float>(z_loss);
  if (grad_losses) {
    head.grad_stride = grad_losses->dim() == 0 ? 0 : 1;
    head.grad_losses = operands.floats(*grad_losses, "grad_losses", head.grad_stride ? problem.rows : 1);
  }
  float* output = operands.floats(losses, "losses", problem.rows);
  launch_on(operands.device(), [&](Stream stream) { return xentropy::head(problem, head, output, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("cross_entropy_forward", TORCH_BOX(&cross_entropy_forward));
  library.impl("cross_entropy_backward", TORCH_BOX(&cross_entropy_backward));
  library.impl("head_cross_entropy", TORCH_BOX(&head_cross_entropy));
}

}  // namespace apex::bindings

#endif
