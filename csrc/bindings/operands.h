// Checks on a native op's operands. Python has explained any mistake of a user's by now; these keep a direct call of
// torch.ops.apex from taking a kernel out of bounds.
#pragma once

#include "bindings/common.h"
#include "core/activation.h"
#include "core/any_array.h"

namespace apex::bindings {

class Operands {
 public:
  // Every operand must be on the device of `first`.
  Operands(const char* op, const Tensor& first) : op_(op), device_(first.get_device_index()) {}

  int32_t device() const { return device_; }

  void require(bool holds, const char* condition) const { STD_TORCH_CHECK(holds, "apex::", op_, " needs ", condition); }

  void* data(const Tensor& tensor, const char* name) const {
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device_, "apex::", op_, " needs ", name,
                    " on cuda:", device_);
    void* address = tensor.data_ptr();
    STD_TORCH_CHECK(address || tensor.numel() == 0, "apex::", op_, " needs ", name, " to have storage");
    return address;
  }

  void* contiguous(const Tensor& tensor, const char* name, int64_t count) const {
    STD_TORCH_CHECK(tensor.is_contiguous() && tensor.numel() == count, "apex::", op_, " needs ", name,
                    " contiguous, with ", count, " elements; it has ", tensor.numel());
    return data(tensor, name);
  }

  void* contiguous(const Tensor& tensor, const char* name, int64_t count, ScalarType type) const {
    STD_TORCH_CHECK(tensor.scalar_type() == type, "apex::", op_, " needs ", name, " of type ",
                    torch::headeronly::toString(type));
    return contiguous(tensor, name, count);
  }

  float* floats(const Tensor& tensor, const char* name, int64_t count) const {
    return static_cast<float*>(contiguous(tensor, name, count, ScalarType::Float));
  }

  AnyArray any_array(const std::optional<Tensor>& tensor, const char* name, int64_t count) const {
    return tensor ? AnyArray{contiguous(*tensor, name, count), dtype_of(*tensor)} : AnyArray{};
  }

  Activation activation(int64_t number) const {
    require(number >= 0 && number < static_cast<int64_t>(Activation::kCount), "the number of an activation");
    return static_cast<Activation>(number);
  }

 private:
  const char* op_;
  int32_t device_;
};

inline bool have_same_shape_and_dtype(const Tensor& a, const Tensor& b) {
  return a.sizes().equals(b.sizes()) && a.scalar_type() == b.scalar_type();
}

}  // namespace apex::bindings
