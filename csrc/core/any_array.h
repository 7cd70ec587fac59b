// A small operand, such as a weight or a table, whose dtype is a run-time value: a template parameter for each would
// multiply the kernels to save a few uniform branches.
#pragma once

#include "core/dtype.h"

namespace apex {

struct AnyArray {
  void* data = nullptr;  // null if the operand is absent
  DType dtype = DType::kFloat32;

  APEX_HD float get(int64_t index) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
    const uint16_t bits = static_cast<const uint16_t*>(data)[index];
    return dtype == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
  }

  APEX_HD float get_or(int64_t index, float absent) const { return data ? get(index) : absent; }

  // Does nothing if the operand is absent.
  APEX_HD void set(int64_t index, float value) const {
    if (!data) return;
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<uint16_t*>(data)[index] =
          dtype == DType::kFloat16 ? narrow<Float16>(value).bits : narrow<BFloat16>(value).bits;
    }
  }
};

}  // namespace apex
