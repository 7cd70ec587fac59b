#if defined(USE_CUDA)

#include "amp/loss_scale.h"
#include "bindings/operands.h"

namespace apex::bindings {
namespace {

void update_loss_scale(Tensor overflow, Tensor scale, Tensor clean_updates, Tensor skip, double factor, double least,
                       double greatest, double window) {
  const Operands operands("update_loss_scale", scale);
  const amp::LossScaleUpdate update = {
      static_cast<const int32_t*>(operands.contiguous(overflow, "overflow", 1, ScalarType::Int)),
      operands.floats(scale, "scale", 1),
      static_cast<int64_t*>(operands.contiguous(clean_updates, "clean_updates", 1, ScalarType::Long)),
      operands.floats(skip, "skip", 1),
      static_cast<float>(factor),
      static_cast<float>(least),
      static_cast<float>(greatest),
      window};
  launch_on(operands.device(), [&](Stream stream) { return amp::update_loss_scale(update, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) { library.impl("update_loss_scale", TORCH_BOX(&update_loss_scale)); }

}  // namespace apex::bindings

#endif
