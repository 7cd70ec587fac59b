// Argument checks for the row kernels, whose ops anyone can call through torch.ops.
#pragma once

#include "bindings/common.h"

namespace apex::bindings {

using OptionalTensor = std::optional<Tensor>;

// Hands out the addresses of tensors that are contiguous, of the right size, and on one GPU.
class RowBuffers {
 public:
  explicit RowBuffers(const Tensor& first) : device_(first.get_device_index()) {}

  int32_t device() const { return device_; }

  void* of(const char* name, const Tensor& tensor, int64_t size) const {
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device_, "apex: ", name,
                    " must be on cuda:", device_);
    STD_TORCH_CHECK(tensor.is_contiguous() && tensor.numel() == size, "apex: ", name, " must be contiguous with ", size,
                    " elements; it has ", tensor.numel());
    void* data = tensor.data_ptr();
    STD_TORCH_CHECK(data || size == 0, "apex: ", name, " has no storage");
    return data;
  }

  void* of(const char* name, const Tensor& tensor, int64_t size, DType dtype) const {
    STD_TORCH_CHECK(dtype_of(tensor) == dtype, "apex: ", name, " cannot be ",
                    torch::headeronly::toString(tensor.scalar_type()), " in this call");
    return of(name, tensor, size);
  }

  void* of(const char* name, const OptionalTensor& tensor, int64_t size, DType dtype) const {
    return tensor ? of(name, *tensor, size, dtype) : nullptr;
  }

 private:
  int32_t device_;
};

}  // namespace apex::bindings
