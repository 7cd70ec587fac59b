#if defined(USE_CUDA)

#include "swiglu/swiglu.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

void swiglu_forward(Tensor gate, Tensor up, Tensor output) {
  const Operands operands("swiglu_forward", gate);
  const int64_t count = gate.numel();
  const ScalarType type = gate.scalar_type();
  const swiglu::Problem problem = {dtype_of(gate), count, operands.contiguous(gate, "gate", count),
                                   operands.contiguous(up, "up", count, type),
                                   operands.contiguous(output, "output", count, type)};
  launch_on(operands.device(), [&](Stream stream) { return swiglu::forward(problem, stream); });
}

void swiglu_backward(Tensor gate, Tensor up, Tensor grad_output, Tensor grad_gate, Tensor grad_up,
                     std::optional<Tensor> output) {
  const Operands operands("swiglu_backward", gate);
  const int64_t count = gate.numel();
  const ScalarType type = gate.scalar_type();
  const swiglu::Problem problem = {dtype_of(gate), count, operands.contiguous(gate, "gate", count),
                                   operands.contiguous(up, "up", count, type),
                                   output ? operands.contiguous(*output, "output", count, type) : nullptr};
  const swiglu::Gradients gradients = {operands.contiguous(grad_output, "grad_output", count, type),
                                       operands.contiguous(grad_gate, "grad_gate", count, type),
                                       operands.contiguous(grad_up, "grad_up", count, type)};
  launch_on(operands.device(), [&](Stream stream) { return swiglu::backward(problem, gradients, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("swiglu_forward", TORCH_BOX(&swiglu_forward));
  library.impl("swiglu_backward", TORCH_BOX(&swiglu_backward));
}

}  // namespace apex::bindings

#endif
