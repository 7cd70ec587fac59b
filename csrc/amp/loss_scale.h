// One update of a dynamic loss scale. apex/_ops/loss_scale.py has the same in torch's operators.
#pragma once

#include <cstdint>

#include "core/launch.h"

namespace apex::amp {

struct LossScaleUpdate {
  const int32_t* overflow;
  float* scale;
  int64_t* clean_updates;
  float* skip;  // the reduced scale after an overflow, else zero
  float factor, least, greatest;
  double window;
};

Status update_loss_scale(const LossScaleUpdate& update, Stream stream);

}  // namespace apex::amp
