#if defined(USE_CUDA)

#include "gated/gated.h"

#include <tuple>
#include <utility>

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

// Where the gate and the value, or their gradients, begin. Without `up`, they are the halves of the rows of `first`.
std::pair<void*, void*> halves_of(const Operands& operands, const gated::Problem& problem, ScalarType type,
                                  const Tensor& first, const std::optional<Tensor>& up, bool gate_last) {
  if (up) {
    return {operands.contiguous(first, "the gate", problem.count, type),
            operands.contiguous(*up, "the value", problem.count, type)};
  }
  char* lower = static_cast<char*>(operands.contiguous(first, "both halves", 2 * problem.count, type));
  char* upper = lower + problem.half_width * size_of(problem.dtype);
  return {gate_last ? upper : lower, gate_last ? lower : upper};
}

gated::Problem problem_of(const Operands& operands, const Tensor& first, const std::optional<Tensor>& up,
                          int64_t activation, bool gate_last, const std::optional<Tensor>& output) {
  operands.require(up || (first.dim() > 0 && first.size(-1) % 2 == 0), "rows of two halves");
  gated::Problem problem = {};
  problem.dtype = dtype_of(first);
  problem.activation = operands.activation(activation);
  problem.count = up ? first.numel() : first.numel() / 2;
  problem.half_width = up ? 0 : first.size(-1) / 2;
  std::tie(problem.gate, problem.up) = halves_of(operands, problem, first.scalar_type(), first, up, gate_last);
  problem.output = output ? operands.contiguous(*output, "output", problem.count, first.scalar_type()) : nullptr;
  return problem;
}

void gated_forward(Tensor first, std::optional<Tensor> up, int64_t activation, bool gate_last, Tensor output) {
  const Operands operands("gated_forward", first);
  const auto problem = problem_of(operands, first, up, activation, gate_last, output);
  launch_on(operands.device(), [&](Stream stream) { return gated::forward(problem, stream); });
}

// Without `grad_output`, `output` holds it on entry.
void gated_backward(Tensor first, std::optional<Tensor> up, int64_t activation, bool gate_last,
                    std::optional<Tensor> grad_output, Tensor grad_first, std::optional<Tensor> grad_up,
                    std::optional<Tensor> output) {
  const Operands operands("gated_backward", first);
  operands.require(up.has_value() == grad_up.has_value(), "grad_up exactly if there is up");
  operands.require(grad_output || output, "a gradient");
  const auto problem = problem_of(operands, first, up, activation, gate_last, output);
  const ScalarType type = first.scalar_type();
  gated::Gradients gradients = {};
  gradients.of_output = operands.contiguous(grad_output ? *grad_output : *output, "grad_output", problem.count, type);
  std::tie(gradients.of_gate, gradients.of_up) = halves_of(operands, problem, type, grad_first, grad_up, gate_last);
  launch_on(operands.device(), [&](Stream stream) { return gated::backward(problem, gradients, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("gated_forward", TORCH_BOX(&gated_forward));
  library.impl("gated_backward", TORCH_BOX(&gated_backward));
}

}  // namespace apex::bindings

#endif
