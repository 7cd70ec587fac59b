#if defined(USE_CUDA)

#include "dense/dense.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

dense::Problem problem_of(const Operands& operands, const Tensor& rows, const std::optional<Tensor>& bias,
                          int64_t activation) {
  operands.require(rows.dim() > 0, "a first operand with columns");
  const int64_t columns = rows.size(-1);
  return {dtype_of(rows), columns ? rows.numel() / columns : 0, columns, operands.activation(activation),
          operands.any_array(bias, "bias", columns)};
}

void bias_activation_forward(Tensor product, std::optional<Tensor> bias, int64_t activation, Tensor output) {
  const Operands operands("bias_activation_forward", product);
  const auto problem = problem_of(operands, product, bias, activation);
  const void* source = operands.contiguous(product, "product", product.numel());
  void* target = operands.contiguous(output, "output", product.numel(), product.scalar_type());
  launch_on(operands.device(), [&](Stream stream) { return dense::forward(problem, source, target, stream); });
}

// Without `grad_output`, `grad_product` holds it on entry.
void bias_activation_backward(std::optional<Tensor> grad_output, std::optional<Tensor> bias, int64_t activation,
                              std::optional<Tensor> saved, std::optional<Tensor> mask, double scale,
                              std::optional<Tensor> grad_product, std::optional<Tensor> partials,
                              std::optional<Tensor> grad_bias) {
  STD_TORCH_CHECK(grad_output || grad_product, "apex::bias_activation_backward needs a gradient");
  const Tensor& grad = grad_output ? *grad_output : *grad_product;
  const Operands operands("bias_activation_backward", grad);
  const auto problem = problem_of(operands, grad, bias, activation);
  const int64_t count = grad.numel();
  dense::Gradients gradients = {};
  gradients.of_output = operands.contiguous(grad, "grad_output", count);
  gradients.of_product = operands.any_array(grad_product, "grad_product", count);
  if (problem.activation != Activation::kNone) {
    operands.require(saved && !mask && grad_product && gradients.of_product.dtype == problem.dtype,
                     "saved, grad_product of the gradient's dtype, and no mask, for an activation");
    gradients.saved = operands.contiguous(*saved, "saved", count, grad.scalar_type());
  }
  if (mask) {
    operands.require(grad_product.has_value(), "grad_product for a mask");
    gradients.mask = static_cast<const uint8_t*>(operands.contiguous(*mask, "mask", count, ScalarType::Bool));
    gradients.scale = static_cast<float>(scale);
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
