// The element types that kernels store, and their conversions to and from fp32, in which all arithmetic is done.
// Narrowing rounds to the nearest value, ties to even, on the host and the GPU alike.
#pragma once

#include <stdint.h>
#include <string.h>

#include "core/portability.h"

namespace apex {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

APEX_HD constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

APEX_HD uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

APEX_HD float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

APEX_HD bool is_finite(float value) { return (bits_of(value) & 0x7f800000u) != 0x7f800000u; }

APEX_HD float widen(float value) { return value; }

APEX_HD float widen(BFloat16 value) { return from_bits(uint32_t{value.bits} << 16); }

APEX_HD float widen(Float16 value) {
#if defined(__CUDA_ARCH__)
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t sign = (value.bits & 0x8000u) << 16, magnitude = value.bits & 0x7fffu;
  if (magnitude < 0x0400u) return from_bits(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24f));  // subnormal
  const uint32_t rebias = magnitude >= 0x7c00u ? 255 - 31 : 127 - 15;
  return from_bits(sign | ((magnitude << 13) + (rebias << 23)));
#endif
}

template <class T>
APEX_HD T narrow(float value);

template <>
APEX_HD float narrow<float>(float value) {
  return value;
}

template <>
APEX_HD BFloat16 narrow<BFloat16>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fffu : rounded)};
#endif
}

template <>
APEX_HD Float16 narrow<Float16>(float value) {
#if defined(__CUDA_ARCH__)
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t sign = (bits_of(value) >> 16) & 0x8000u, magnitude = bits_of(value) & 0x7fffffffu;
  uint32_t result;
  if (magnitude >= 0x47800000u) {  // 65536 and up, inf, NaN
    result = magnitude > 0x7f800000u ? 0x7fffu : 0x7c00u;
  } else if (magnitude < 0x38800000u) {  // below 2^-14: adding 0.5 makes the FPU round to a multiple of 2^-24
    result = bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f);
  } else {
    result = (magnitude - ((127u - 15u) << 23) + 0x0fffu + ((magnitude >> 13) & 1)) >> 13;
  }
  return {static_cast<uint16_t>(sign | result)};
#endif
}

// Calls `function` with a value of the C++ type that `dtype` names: `[&](auto zero) { using T = decltype(zero); }`.
template <class Function>
auto dispatch(DType dtype, Function&& function) {
  if (dtype == DType::kFloat16) return function(Float16{});
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  return function(float{});
}

}  // namespace apex
