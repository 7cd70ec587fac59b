// Runs a multi-tensor pass on a packed table. The schemas are in apex/_ops/multi_tensor/table.py.
#include <torch/csrc/stable/ops.h>

#include <vector>

#include "bindings/common.h"
#include "optim/passes.h"

namespace apex::bindings {
namespace {

constexpr int64_t kCpu = -1;

int64_t device_of(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), "apex: expected a CPU or CUDA tensor");
  return tensor.is_cpu() ? kCpu : tensor.get_device_index();
}

void* checked_data(const Tensor& tensor, ScalarType type, int64_t least_size, int64_t device) {
  STD_TORCH_CHECK(tensor.scalar_type() == type && tensor.numel() >= least_size && tensor.is_contiguous() &&
                      device_of(tensor) == device && tensor.data_ptr(),
                  "apex: expected a contiguous ", torch::headeronly::toString(type), " tensor of ", least_size,
                  " elements on the device of the tensor lists");
  return tensor.data_ptr();
}

Scalar scalar_of(const Tensor& tensor, int64_t rows, int64_t device) {
  const bool is_integer = tensor.scalar_type() == ScalarType::Int, per_row = tensor.numel() != 1;
  const ScalarType type = is_integer ? ScalarType::Int : ScalarType::Float;
  return {checked_data(tensor, type, per_row ? rows : 1, device), 0, is_integer, per_row};
}

void on_torch_threads(void (*work)(void*), void* context) {
  torch::stable::parallel_for(0, torch::stable::get_num_threads(), 1, [&](int64_t, int64_t) { work(context); });
}

// `numbers` holds the skip flag and then the pass's scalars. Where bit i of `tensor_mask` is set, the next of
// `tensors` stands in for number i.
void multi_tensor(int64_t pass, int64_t table_address, int64_t count, int64_t device, std::vector<double> numbers,
                  std::vector<Tensor> tensors, int64_t tensor_mask, std::optional<Tensor> nonfinite,
                  std::optional<Tensor> norms, [[maybe_unused]] std::optional<Tensor> workspace, bool avx2) {
  const cpu::Kernel kernel = avx2 ? optim::avx2_kernel(pass) : optim::baseline_kernel(pass);
  STD_TORCH_CHECK(kernel.run, "apex: there is no multi-tensor pass ", pass);
  STD_TORCH_CHECK(numbers.size() <= 1 + kMaxScalars, "apex: too many scalars: ", numbers.size());

  Arguments arguments{};
  size_t used = 0;
  for (size_t at = 0; at < numbers.size(); ++at) {
    Scalar& scalar = at == 0 ? arguments.skip : arguments.scalars[at - 1];
    scalar.value = static_cast<float>(numbers[at]);
    if (tensor_mask >> at & 1) scalar = scalar_of(tensors.at(used++), count, device);
  }
  if (nonfinite) arguments.nonfinite = static_cast<int32_t*>(checked_data(*nonfinite, ScalarType::Int, 1, device));
  if (kernel.norms > 0) {
    arguments.norms = static_cast<float*>(checked_data(norms.value(), ScalarType::Float, kernel.norms * count, device));
  }

  const auto* rows = reinterpret_cast<const Row*>(table_address);
  if (device == kCpu) return cpu::run(kernel, rows, count, arguments, on_torch_threads);
#if defined(USE_CUDA)
  void* shares = nullptr;
  if (kernel.norms > 0)
    shares = checked_data(workspace.value(), ScalarType::Float, optim::cuda_workspace_size(), device);
  launch_on(static_cast<int32_t>(device), [&](Stream stream) {
    return optim::launch_cuda(pass, rows, count, arguments, static_cast<float*>(shares), stream);
  });
#else
  STD_TORCH_CHECK(false, "apex: this build has no CUDA kernels");
#endif
}

int64_t multi_tensor_workspace_size() {
#if defined(USE_CUDA)
  return optim::cuda_workspace_size();
#else
  return 0;
#endif
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CompositeExplicitAutograd, m) {
  m.impl("_multi_tensor", TORCH_BOX(&multi_tensor));
  m.impl("_multi_tensor_workspace_size", TORCH_BOX(&multi_tensor_workspace_size));
}

}  // namespace apex::bindings
