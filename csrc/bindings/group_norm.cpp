#if defined(USE_CUDA)

#include "group_norm/group_norm.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

// The stable ABI's is_contiguous knows no memory format.
bool is_channels_last(const Tensor& tensor) {
  int64_t expected = 1;
  const auto is_next = [&](int64_t dim) {
    const bool fits = tensor.size(dim) == 1 || tensor.stride(dim) == expected;
    expected *= tensor.size(dim);
    return fits;
  };
  bool dense = is_next(1);
  for (int64_t dim = tensor.dim() - 1; dim > 1; --dim) dense = dense && is_next(dim);
  return dense && is_next(0);
}

void* data_like(const Operands& operands, const Tensor& tensor, const char* name, const Tensor& input,
                bool channels_last) {
  operands.require(
      have_same_shape_and_dtype(tensor, input) && (channels_last ? is_channels_last(tensor) : tensor.is_contiguous()),
      "activations of one shape and dtype, all contiguous or all channels-last");
  return operands.data(tensor, name);
}

group_norm::Problem problem_of(const Operands& operands, const Tensor& input, const std::optional<Tensor>& weight,
                               const std::optional<Tensor>& bias, int64_t groups, bool silu, const Tensor& statistics,
                               const Tensor& partials) {
  operands.require(input.dim() >= 2 && input.numel() > 0 && input.size(1) <= INT32_MAX / 2,
                   "an input [samples, channels, ...] that is not empty, with fewer than 2^30 channels");
  operands.require(groups > 0 && input.size(1) % groups == 0, "groups that divide the channels");
  operands.require(partials.dim() == 4 && partials.size(1) > 0, "a 4-D workspace of at least one slab");
  group_norm::Problem problem = {};
  problem.channels_last = is_channels_last(input);
  problem.input = data_like(operands, input, "input", input, problem.channels_last);
  problem.dtype = dtype_of(input);
  problem.samples = input.size(0);
  problem.channels = static_cast<int>(input.size(1));
  problem.pixels = input.numel() / problem.samples / problem.channels;
  problem.groups = static_cast<int>(groups);
  problem.weight = operands.any_array(weight, "weight", problem.channels);
  problem.bias = operands.any_array(bias, "bias", problem.channels);
  problem.silu = silu;
  problem.statistics = operands.floats(statistics, "statistics", problem.samples * groups * 2);
  problem.max_slabs = partials.size(1);
  problem.partials = operands.floats(
      partials, "partials", problem.samples * problem.max_slabs * problem.channels * group_norm::kFloatsPerPartial);
  operands.require(statistics.storage_offset() % 2 == 0 && partials.storage_offset() % 2 == 0,
                   "statistics and workspace aligned to 8 bytes");
  return problem;
}

void group_norm_forward(Tensor input, std::optional<Tensor> weight, std::optional<Tensor> bias, int64_t groups,
                        bool silu, double eps, Tensor statistics, Tensor partials, Tensor output) {
  const Operands operands("group_norm_forward", input);
  const auto problem = problem_of(operands, input, weight, bias, groups, silu, statistics, partials);
  void* output_data = data_like(operands, output, "output", input, problem.channels_last);
  launch_on(operands.device(),
            [&](Stream stream) { return group_norm::forward(problem, static_cast<float>(eps), output_data, stream); });
}

void group_norm_backward(Tensor input, std::optional<Tensor> weight, std::optional<Tensor> bias, int64_t groups,
                         bool silu, Tensor grad_output, Tensor statistics, Tensor partials, Tensor group_means,
                         Tensor grad_input, std::optional<Tensor> grad_weight, std::optional<Tensor> grad_bias) {
  const Operands operands("group_norm_backward", input);
  const auto problem = problem_of(operands, input, weight, bias, groups, silu, statistics, partials);
  group_norm::Gradients gradients = {};
  gradients.output = data_like(operands, grad_output, "grad_output", input, problem.channels_last);
  gradients.input = data_like(operands, grad_input, "grad_input", input, problem.channels_last);
  gradients.weight = operands.any_array(grad_weight, "grad_weight", problem.channels);
  gradients.bias = operands.any_array(grad_bias, "grad_bias", problem.channels);
  gradients.group_means = operands.floats(group_means, "group_means", statistics.numel());
  operands.require(group_means.storage_offset() % 2 == 0, "group_means aligned to 8 bytes");
  launch_on(operands.device(), [&](Stream stream) { return group_norm::backward(problem, gradients, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("group_norm_forward", TORCH_BOX(&group_norm_forward));
  library.impl("group_norm_backward", TORCH_BOX(&group_norm_backward));
}

}  // namespace apex::bindings

#endif
