// The two 8-bit formats, and the scales that fit values into them.
#pragma once

#include "core/dtype.h"

namespace apex::fp8 {

// The largest value is 1.75·2^kTop.
struct E4M3 {
  static constexpr uint32_t kMantissa = 3, kBias = 7, kTop = 8;
};

struct E5M2 {
  static constexpr uint32_t kMantissa = 2, kBias = 15, kTop = 15;
};

constexpr uint32_t kNanBits = 0x7fffffffu;

// The least power of two, a normal float, in whose units `maximum` fits the format. NaN if `maximum` is not finite.
APEX_HD float scale_for(float maximum, bool is_e5m2) {
  const uint32_t exponent = (bits_of(maximum) + 0x1fffffu) >> 23, top = is_e5m2 ? E5M2::kTop : E4M3::kTop;
  return from_bits(is_finite(maximum) ? (exponent > top ? exponent - top : 1) << 23 : kNanBits);
}

APEX_HD float reciprocal_of(float scale) {
  return from_bits(is_finite(scale) ? (254u << 23) - bits_of(scale) : kNanBits);
}

// Rounds to nearest even and saturates, as the instruction does. Cards of compute capability 8.9 run the code for 8.0,
// which lacks it.
template <class Format>
APEX_HD uint32_t encode(float value) {
  constexpr uint32_t kDropped = 23 - Format::kMantissa, kRebias = (127 - Format::kBias) << 23;
  constexpr uint32_t kLargest = (127 + Format::kTop) << 23 | 0x600000u, kLeastNormal = kRebias + (1u << 23);
  constexpr uint32_t kRounder = kLeastNormal + (kDropped << 23);  // its last place is the least subnormal
  const uint32_t magnitude = bits_of(value) & 0x7fffffffu, bits = magnitude < kLargest ? magnitude : kLargest;
  const uint32_t normal = (bits - kRebias + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const uint32_t subnormal = bits_of(from_bits(bits) + from_bits(kRounder)) - kRounder;
  return magnitude > 0x7f800000u ? 0x7fu : (bits_of(value) >> 24 & 0x80u) | (bits < kLeastNormal ? subnormal : normal);
}

}  // namespace apex::fp8
