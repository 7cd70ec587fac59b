// What launchers take and return, so that their headers need neither CUDA nor torch.
#pragma once

#include <stdint.h>

#include "core/portability.h"

namespace apex {

// A cudaStream_t on the current device.
using Stream = void*;

struct [[nodiscard]] Status {
  const char* error = nullptr;  // static text, or null for success
};

APEX_HD constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }

}  // namespace apex
