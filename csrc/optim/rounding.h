// Two ways to keep small updates in a bf16 parameter. apex/_ops/multi_tensor/rounding.py mirrors them.
// Every float here but `value` is exact in bf16, so storing it rounds no further.
#pragma once

#include "core/dtype.h"

namespace apex::optim {

// Adds `carry` below the bf16 part and truncates. A NaN's payload could carry into the sign, so it is replaced.
APEX_HD float truncate_after_adding(float value, uint32_t carry) {
  return from_bits(value != value ? 0x7fc00000u : (bits_of(value) + carry) & 0xffff0000u);
}

// Rounds away from zero with a probability equal to the fraction that is cut off.
APEX_HD float round_stochastically(float value, uint32_t random) { return truncate_after_adding(value, random >> 16); }

// An fp32 value is its nearest bf16 plus a signed 16-bit remainder, in units of the last fp32 place.
APEX_HD float rounded_part(float value) { return truncate_after_adding(value, 0x8000u); }

APEX_HD float remainder_part(float value) { return from_bits(bits_of(value) << 16); }

APEX_HD float join_parts(float rounded, float remainder) {
  const int32_t offset = static_cast<int32_t>(bits_of(remainder)) >> 16;
  // A weight that the user has zeroed keeps its old remainder, and borrowing from zero would give a NaN.
  return from_bits(bits_of(rounded) + static_cast<uint32_t>((rounded == 0) & (offset < 0) ? 0 : offset));
}

}  // namespace apex::optim
