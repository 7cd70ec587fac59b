// Scaled, masked softmax; apex/_ops/softmax.py has the schemas.
#if defined(USE_CUDA)

#include "softmax/softmax.h"

#include "bindings/rows.h"

namespace apex::bindings {
namespace {

softmax::Scores scores_of(const Tensor& x, double scale, bool causal) {
  STD_TORCH_CHECK(x.dim() >= 2, "apex: softmax scores need at least 2 dimensions, not ", x.dim());
  const int64_t keys = x.size(x.dim() - 1);
  return {keys ? x.numel() / keys : 0, x.size(x.dim() - 2), keys, dtype_of(x), static_cast<float>(scale), causal};
}

softmax::Mask mask_of(const Tensor& mask, const Tensor& x) {
  STD_TORCH_CHECK(mask.is_cuda() && mask.get_device_index() == x.get_device_index(),
                  "apex: the mask must be on the scores' device");
  STD_TORCH_CHECK(mask.scalar_type() == ScalarType::Bool || mask.scalar_type() == ScalarType::Byte,
                  "apex: the mask must be bool or uint8, not ", torch::headeronly::toString(mask.scalar_type()));
  STD_TORCH_CHECK(mask.dim() == 4 && x.dim() == 4, "apex: masked scores and their mask must have 4 dimensions");
  STD_TORCH_CHECK(mask.size(3) == x.size(3) && (mask.stride(3) == 1 || x.size(3) == 1), "apex: the mask must have ",
                  x.size(3), " adjacent keys");
  const auto stride = [&](int64_t dim) {
    STD_TORCH_CHECK(mask.size(dim) == x.size(dim) || mask.size(dim) == 1, "apex: in dimension ", dim, " the mask has ",
                    mask.size(dim), " entries and the scores ", x.size(dim));
    return mask.size(dim) == 1 ? 0 : mask.stride(dim);
  };
  const auto* data = static_cast<const uint8_t*>(mask.data_ptr());
  int64_t extent = x.size(3);
  for (int64_t dim = 0; dim < 3; ++dim) extent += (x.size(dim) - 1) * stride(dim);
  return {data, data + extent, x.size(1), stride(0), stride(1), stride(2)};
}

void softmax_forward(Tensor x, OptionalTensor mask, Tensor y, double scale, bool causal) {
  const RowBuffers buffers(x);
  const softmax::Scores scores = scores_of(x, scale, causal);
  const void* x_data = buffers.of("x", x, x.numel());
  void* y_data = buffers.of("y", y, x.numel(), scores.dtype);
  if (scores.rows == 0) return;
  const softmax::Mask hidden = mask ? mask_of(*mask, x) : softmax::Mask{};
  launch_on(buffers.device(), [&](Stream stream) { return softmax::forward(scores, x_data, hidden, y_data, stream); });
}

void softmax_backward(Tensor dy, Tensor y, Tensor dx, double scale, bool causal) {
  const RowBuffers buffers(y);
  const softmax::Scores scores = scores_of(y, scale, causal);
  const void* y_data = buffers.of("y", y, y.numel());
  const void* dy_data = buffers.of("dy", dy, y.numel(), scores.dtype);
  void* dx_data = buffers.of("dx", dx, y.numel(), scores.dtype);
  if (scores.rows == 0) return;
  launch_on(buffers.device(),
            [&](Stream stream) { return softmax::backward(scores, dy_data, y_data, dx_data, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, m) {
  m.impl("softmax_forward", TORCH_BOX(&softmax_forward));
  m.impl("softmax_backward", TORCH_BOX(&softmax_backward));
}

}  // namespace apex::bindings

#endif
