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

xentropy::Problem head_problem_of(const Operands& operands, const Tensor& products, const Tensor& labels,
                                  double smoothing, int64_t ignore_index) {
  const auto problem = problem_of(operands, products, labels, smoothing, ignore_index);
  operands.require(problem.rows <= 1 || problem.row_stride >= problem.classes, "rows that do not overlap");
  operands.require(problem.classes > 0 && problem.classes <= INT32_MAX, "from 1 to 2^31 - 1 classes");
  return problem;
}

xentropy::Logits logits_of(double logit_scale, std::optional<double> softcap) {
  return {static_cast<float>(logit_scale), static_cast<float>(softcap.value_or(0.0))};
}

xentropy::Statistics* statistics_of(const Operands& operands, const Tensor& statistics, int64_t rows) {
  constexpr int64_t kPerRow = sizeof(xentropy::Statistics) / sizeof(float);
  return reinterpret_cast<xentropy::Statistics*>(operands.floats(statistics, "statistics", rows * kPerRow));
}

void head_cross_entropy(Tensor products, Tensor labels, double smoothing, int64_t ignore_index, double logit_scale,
                        std::optional<double> softcap, double z_loss, std::optional<Tensor> grad_losses,
                        Tensor losses) {
  const Operands operands("head_cross_entropy", products);
  const auto problem = head_problem_of(operands, products, labels, smoothing, ignore_index);
  xentropy::Head head = {};
  head.logits = logits_of(logit_scale, softcap);
  head.z_loss = static_cast<float>(z_loss);
  if (grad_losses) {
    head.grad_stride = grad_losses->dim() == 0 ? 0 : 1;
    head.grad_losses = operands.floats(*grad_losses, "grad_losses", head.grad_stride ? problem.rows : 1);
  }
  float* output = operands.floats(losses, "losses", problem.rows);
  launch_on(operands.device(), [&](Stream stream) { return xentropy::head(problem, head, output, stream); });
}

void head_statistics(Tensor products, Tensor labels, int64_t ignore_index, double logit_scale,
                     std::optional<double> softcap, Tensor statistics, Tensor argmax) {
  const Operands operands("head_statistics", products);
  const auto problem = head_problem_of(operands, products, labels, 0.0, ignore_index);
  auto* output = statistics_of(operands, statistics, problem.rows);
  auto* classes = static_cast<int64_t*>(operands.contiguous(argmax, "argmax", problem.rows, ScalarType::Long));
  launch_on(operands.device(), [&](Stream stream) {
    return xentropy::head_statistics(problem, logits_of(logit_scale, softcap), output, classes, stream);
  });
}

void head_statistics_backward(Tensor products, Tensor labels, int64_t ignore_index, double logit_scale,
                              std::optional<double> softcap, int64_t first_class, Tensor statistics,
                              std::optional<Tensor> grad_log_probs, std::optional<Tensor> grad_entropy) {
  const Operands operands("head_statistics_backward", products);
  const auto problem = head_problem_of(operands, products, labels, 0.0, ignore_index);
  operands.require(first_class >= 0, "a first class that is not negative");
  xentropy::StatisticsGradients given = {};
  given.statistics = statistics_of(operands, statistics, problem.rows);
  if (grad_log_probs) given.log_probs = operands.floats(*grad_log_probs, "grad_log_probs", problem.rows);
  if (grad_entropy) given.entropy = operands.floats(*grad_entropy, "grad_entropy", problem.rows);
  given.first_class = first_class;
  launch_on(operands.device(), [&](Stream stream) {
    return xentropy::head_statistics_backward(problem, logits_of(logit_scale, softcap), given, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("cross_entropy_forward", TORCH_BOX(&cross_entropy_forward));
  library.impl("cross_entropy_backward", TORCH_BOX(&cross_entropy_backward));
  library.impl("head_cross_entropy", TORCH_BOX(&head_cross_entropy));
  library.impl("head_statistics", TORCH_BOX(&head_statistics));
  library.impl("head_statistics_backward", TORCH_BOX(&head_statistics_backward));
}

}  // namespace apex::bindings

#endif
