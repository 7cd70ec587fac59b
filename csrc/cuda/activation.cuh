// Each activation's value and slope, as exact as data stored in T can show. The compiler drops whichever is not read.
#pragma once

#include "core/activation.h"
#include "cuda/exponential.cuh"

namespace apex::cuda {

struct Activated {
  float value, slope;
};

// ½(1 + tanh z) = σ(2z), so this form is x·σ(x(a + bx²)).
template <class T>
__device__ __forceinline__ Activated gelu_tanh(float x) {
  constexpr float kLinear = 1.5957691216057308f, kCubic = kLinear * 0.044715f;
  const float gate = sigmoid_for<T>(x * (kLinear + kCubic * (x * x)));
  return {x * gate, gate + x * gate * (1.0f - gate) * (kLinear + 3.0f * kCubic * (x * x))};
}

// x·Φ(x). On 16-bit data erff would outlast the memory traffic, so Φ's tail is Hastings's polynomial times the density,
// which the slope needs anyway. It is within 1e-7.
template <class T>
__device__ __forceinline__ Activated gelu_erf(float x) {
  const float density = 0.3989422804014327f * exp_for<T>(-0.5f * x * x);
  float below;
  if constexpr (sizeof(T) == sizeof(float)) {
    below = 0.5f + 0.5f * erff(0.7071067811865476f * x);
  } else {
    const float t = reciprocal_for<T>(fmaf(0.2316419f, fabsf(x), 1.0f));
    const float ratio =
        t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float tail = density * ratio;
    below = x < 0.0f ? tail : 1.0f - tail;
  }
  return {x * below, fmaf(x, density, below)};
}

// Calls `use(curve)`, where `curve(x)` is an Activated. The choice is one uniform branch, outside the caller's loop.
template <class T, class Use>
__device__ __forceinline__ void with_activation(Activation activation, Use use) {
  if (activation == Activation::kSilu) {
    use([](float x) {
      const float gate = sigmoid_for<T>(x), value = x * gate;
      return Activated{value, gate + value * (1.0f - gate)};
    });
  } else if (activation == Activation::kGeluTanh) {
    use([](float x) { return gelu_tanh<T>(x); });
  } else if (activation == Activation::kGeluErf) {
    use([](float x) { return gelu_erf<T>(x); });
  } else if (activation == Activation::kRelu) {
    use([](float x) { return Activated{x < 0.0f ? 0.0f : x, x <= 0.0f ? 0.0f : 1.0f}; });
  } else if (activation == Activation::kSigmoid) {
    use([](float x) {
      const float value = sigmoid_for<T>(x);
      return Activated{value, value * (1.0f - value)};
    });
  } else {
    use([](float x) { return Activated{x, 1.0f}; });
  }
}

}  // namespace apex::cuda
