#if defined(USE_CUDA)

#include "experts/experts.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

experts::Routing routing_of(const Operands& operands, const Tensor& rows) {
  operands.require(rows.dim() == 2 && rows.numel() <= INT32_MAX, "rows as a matrix of less than 2^31 pairs");
  void* data = operands.contiguous(rows, "rows", rows.numel(), ScalarType::Int);
  return {rows.size(0), rows.size(1), static_cast<int32_t*>(data)};
}

int32_t* ends_of(const Operands& operands, const Tensor& ends, int64_t count) {
  operands.require(count > 0 && count <= INT32_MAX, "at least one expert, and less than 2^31");
  return static_cast<int32_t*>(operands.contiguous(ends, "ends", count, ScalarType::Int));
}

experts::Transfer transfer_of(const Operands& operands, const experts::Routing& routing, const Tensor& of_tokens,
                              const Tensor& of_rows) {
  operands.require(of_tokens.dim() == 2 && of_tokens.size(0) == routing.tokens, "a matrix with a row for each token");
  const int64_t width = of_tokens.size(1);
  operands.require(of_rows.dim() == 2 && of_rows.size(0) == routing.pairs() && of_rows.size(1) == width,
                   "a matrix as wide, with a row for each pair");
  return {dtype_of(of_tokens), width, operands.contiguous(of_tokens, "of_tokens", of_tokens.numel()),
          operands.contiguous(of_rows, "of_rows", of_rows.numel(), of_tokens.scalar_type())};
}

experts::Gate gate_of(const Operands& operands, const experts::Routing& routing, const Tensor& weights,
                      const Tensor& projected, int64_t activation, const Tensor& product) {
  operands.require(projected.dim() == 2 && projected.size(0) == routing.pairs() && projected.size(1) % 2 == 0,
                   "a row of two halves for each pair");
  experts::Gate gate = {};
  gate.dtype = dtype_of(projected);
  gate.activation = operands.activation(activation);
  gate.width = projected.size(1) / 2;
  gate.weights = operands.any_array(weights, "weights", routing.pairs());
  gate.projected = operands.contiguous(projected, "projected", projected.numel());
  gate.product = operands.contiguous(product, "product", projected.numel() / 2, projected.scalar_type());
  return gate;
}

void experts_sort(Tensor chosen, int64_t count, Tensor rows, Tensor ends) {
  const Operands operands("experts_sort", chosen);
  const auto routing = routing_of(operands, rows);
  const auto* keys = static_cast<int64_t*>(operands.contiguous(chosen, "chosen", routing.pairs(), ScalarType::Long));
  int32_t* bounds = ends_of(operands, ends, count);
  launch_on(operands.device(),
            [&](Stream stream) { return experts::sort(routing, keys, static_cast<int32_t>(count), bounds, stream); });
}

void experts_spread(Tensor rows, Tensor of_tokens, Tensor of_rows) {
  const Operands operands("experts_spread", rows);
  const auto routing = routing_of(operands, rows);
  const auto transfer = transfer_of(operands, routing, of_tokens, of_rows);
  launch_on(operands.device(), [&](Stream stream) { return experts::spread(routing, transfer, stream); });
}

void experts_collect(Tensor rows, Tensor of_rows, Tensor of_tokens) {
  const Operands operands("experts_collect", rows);
  const auto routing = routing_of(operands, rows);
  const auto transfer = transfer_of(operands, routing, of_tokens, of_rows);
  launch_on(operands.device(), [&](Stream stream) { return experts::collect(routing, transfer, stream); });
}

void experts_gate_forward(Tensor rows, Tensor weights, Tensor projected, int64_t activation, Tensor product) {
  const Operands operands("experts_gate_forward", rows);
  const auto routing = routing_of(operands, rows);
  const auto gate = gate_of(operands, routing, weights, projected, activation, product);
  launch_on(operands.device(), [&](Stream stream) { return experts::gate_forward(routing, gate, stream); });
}

// `product` holds its gradient on entry.
void experts_gate_backward(Tensor rows, Tensor weights, Tensor projected, int64_t activation, Tensor product,
                           Tensor grad_projected, std::optional<Tensor> grad_weights) {
  const Operands operands("experts_gate_backward", rows);
  const auto routing = routing_of(operands, rows);
  const auto gate = gate_of(operands, routing, weights, projected, activation, product);
  void* of_projected =
      operands.contiguous(grad_projected, "grad_projected", projected.numel(), projected.scalar_type());
  const AnyArray of_weights = operands.any_array(grad_weights, "grad_weights", routing.pairs());
  launch_on(operands.device(),
            [&](Stream stream) { return experts::gate_backward(routing, gate, of_projected, of_weights, stream); });
}

void experts_clear_idle(Tensor ends, Tensor grad) {
  const Operands operands("experts_clear_idle", ends);
  operands.require(grad.dim() == 3, "a matrix for each expert");
  const int64_t count = grad.size(0);
  const int32_t* bounds = ends_of(operands, ends, count);
  const DType dtype = dtype_of(grad);
  void* data = operands.contiguous(grad, "grad", grad.numel());
  launch_on(operands.device(), [&](Stream stream) {
    return experts::clear_idle(bounds, static_cast<int32_t>(count), dtype, grad.numel() / count, data, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("experts_sort", TORCH_BOX(&experts_sort));
  library.impl("experts_spread", TORCH_BOX(&experts_spread));
  library.impl("experts_collect", TORCH_BOX(&experts_collect));
  library.impl("experts_gate_forward", TORCH_BOX(&experts_gate_forward));
  library.impl("experts_gate_backward", TORCH_BOX(&experts_gate_backward));
  library.impl("experts_clear_idle", TORCH_BOX(&experts_clear_idle));
}

}  // namespace apex::bindings

#endif
