#if defined(USE_CUDA)

#include "focal_loss/focal_loss.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

focal_loss::Problem problem_of(const Operands& operands, const Tensor& logits, const Tensor& targets,
                               const Tensor& positives, int64_t real_classes, double alpha, double gamma,
                               double smoothing) {
  operands.require(logits.dim() > 0, "logits with a dimension of classes");
  const int64_t classes = logits.size(logits.dim() - 1);
  operands.require(classes <= focal_loss::kMaxClasses, "at most 2^30 classes");
  operands.require(real_classes >= 0 && real_classes <= classes, "real_classes from 0 to the number of classes");
  focal_loss::Problem problem = {};
  problem.rows = targets.numel();
  problem.logits = operands.contiguous(logits, "logits", problem.rows * classes);
  problem.dtype = dtype_of(logits);
  problem.classes = static_cast<int>(classes);
  problem.real_classes = static_cast<int>(real_classes);
  problem.targets =
      static_cast<const int64_t*>(operands.contiguous(targets, "targets", problem.rows, ScalarType::Long));
  problem.positives = operands.floats(positives, "positives", 1);
  problem.alpha = static_cast<float>(alpha);
  problem.gamma = static_cast<float>(gamma);
  problem.smoothing = static_cast<float>(smoothing);
  return problem;
}

void focal_loss_forward(Tensor logits, Tensor targets, Tensor positives, int64_t real_classes, double alpha,
                        double gamma, double smoothing, Tensor partials, Tensor loss) {
  const Operands operands("focal_loss_forward", logits);
  const auto problem = problem_of(operands, logits, targets, positives, real_classes, alpha, gamma, smoothing);
  float* workspace = operands.floats(partials, "partials", focal_loss::kPartials);
  float* output = operands.floats(loss, "loss", 1);
  launch_on(operands.device(), [&](Stream stream) { return focal_loss::forward(problem, workspace, output, stream); });
}

void focal_loss_backward(Tensor logits, Tensor targets, Tensor positives, int64_t real_classes, double alpha,
                         double gamma, double smoothing, Tensor grad_loss, Tensor grad_logits) {
  const Operands operands("focal_loss_backward", logits);
  const auto problem = problem_of(operands, logits, targets, positives, real_classes, alpha, gamma, smoothing);
  const float* grad = operands.floats(grad_loss, "grad_loss", 1);
  void* output = operands.contiguous(grad_logits, "grad_logits", logits.numel(), logits.scalar_type());
  launch_on(operands.device(), [&](Stream stream) { return focal_loss::backward(problem, grad, output, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("focal_loss_forward", TORCH_BOX(&focal_loss_forward));
  library.impl("focal_loss_backward", TORCH_BOX(&focal_loss_backward));
}

}  // namespace apex::bindings

#endif
