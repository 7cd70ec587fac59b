#include "amp/loss_scale.h"
#include "cuda/status.cuh"

namespace apex::amp {
namespace {

__global__ void update_loss_scale_kernel(const LossScaleUpdate update) {
  const bool overflowed = *update.overflow != 0;
  const int64_t clean = overflowed ? 0 : *update.clean_updates + 1;
  const bool grows = static_cast<double>(clean) >= update.window;
  float scale = *update.scale;
  if (overflowed) {
    scale = fmaxf(scale / update.factor, update.least);
  } else if (grows) {
    scale = fminf(scale * update.factor, update.greatest);
  }
  *update.scale = scale;
  *update.clean_updates = grows ? 0 : clean;
  *update.skip = overflowed ? scale : 0.0f;
}

}  // namespace

Status update_loss_scale(const LossScaleUpdate& update, Stream stream) {
  update_loss_scale_kernel<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(update);
  return cuda::last_launch();
}

}  // namespace apex::amp
