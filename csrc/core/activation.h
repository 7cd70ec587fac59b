// The activations of dense layers and of gates. apex/_ops/activation.py numbers them alike.
#pragma once

#include <stdint.h>

namespace apex {

enum class Activation : uint8_t { kNone, kRelu, kSigmoid, kGeluTanh, kGeluErf, kSilu, kCount };

}  // namespace apex
