// Counter-based random bits: the same inputs give the same bits on every device. apex/_ops/multi_tensor/rounding.py
// mirrors this.
#pragma once

#include <stdint.h>

#include "core/portability.h"

namespace apex {

// MurmurHash3's finaliser: each input bit flips about half of the output bits.
APEX_HD uint32_t mix(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// Call it with the result again to fold in further counters.
APEX_HD uint32_t random_bits(uint32_t key, uint32_t counter) { return mix(key + counter * 0x9e3779b9u); }

}  // namespace apex
