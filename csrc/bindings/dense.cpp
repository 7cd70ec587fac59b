#if defined(USE_CUDA)

#include "dense/dense.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

dense::Problem problem_of(const Operands& operands, const Tensor& matrix, const std::optional<Tensor>& bias,
                          int64_t activation) {
  operands.require(matrix.dim() == 2, "a 2-D first operand");
  operands.require(activation >= 0 && activation <= static_cast<int64_t>(dense::Activation::kGelu),
                   "an activation from 0 to 3");
  const int64_t columns = matrix.size(1);
  return {dtype_of(matrix), matrix.size(0), columns, static_cast<dense::Activation>(activation),
          bias ? operands.contiguous(*bias, "bias", columns, matrix.scalar_type()) : nullptr};
}

void bias_activation_forward(Tensor product, std::optional<Tensor> bias, int64_t activation, Tensor output) {
  const Operands operands("bias_activation_forward", product);
  const auto problem = problem_of(operands, product, bias, activation);
  const void* source = operands.contiguous(product, "product", product.numel());
  void* target = operands.contiguous(output, "output", product.numel(), product.scalar_type());
  launch_on(operands.device(), [&](Stream stream) { return dense::forward(problem, source, target, stream); });
}

void bias_activation_backward(Tensor grad_output, std::optional<Tensor> bias, int64_t activation,
                              std::optional<Tensor> saved, std::optional<Tensor> grad_product,
                              std::optional<Tensor> partials, std::optional<Tensor> grad_bias) {
  const Operands operands("bias_activation_backward", grad_output);
  const auto problem = problem_of(operands, grad_output, bias, activation);
  const int64_t count = grad_output.numel();
  const ScalarType type = grad_output.scalar_type();
  dense::Gradients gradients = {};
  gradients.of_output = operands.contiguous(grad_output, "grad_output", count);
  if (problem.activation != dense::Activation::kNone) {
    operands.require(saved && grad_product, "saved and grad_product for an activation");
    gradients.saved = operands.contiguous(*saved, "saved", count, type);
    gradients.of_product = operands.contiguous(*grad_product, "grad_product", count, type);
  }
  if (grad_bias) {
    operands.require(partials && partials->dim() == 2 && partials->size(0) > 0, "partials [slabs, columns]");
    gradients.slabs = partials->size(0);
    gradients.partials = operands.floats(*partials, "partials", gradients.slabs * problem.columns);
    gradients.of_bias = operands.any_array(grad_bias, "grad_bias", problem.columns);
  }
  launch_on(operands.device(), [&](Stream stream) { return dense::backward(problem, gradients, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("bias_activation_forward", TORCH_BOX(&bias_activation_forward));
  library.impl("bias_activation_backward", TORCH_BOX(&bias_activation_backward));
}

}  // namespace apex::bindings

#endif
