// output = (first + second)·factor, in fp32, for contiguous tensors of any dtypes. torch does not vectorise a mix.
#pragma once

#include "core/any_array.h"
#include "core/launch.h"

namespace apex::elementwise {

struct ScaledSum {
  int64_t count;
  AnyArray first;
  AnyArray second;      // may be absent
  const float* factor;  // on the device; null for 1
  AnyArray output;
};

Status scaled_sum(const ScaledSum& problem, Stream stream);

}  // namespace apex::elementwise
