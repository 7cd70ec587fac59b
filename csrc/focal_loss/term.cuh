// One logit's term of the focal loss, and its slope. At an H100's bandwidth a 16-bit logit is read in the time of 20
// instructions, two or three of them transcendental. So this works in base 2, as the hardware does, and takes its
// logarithm from a polynomial, which also keeps the digits that rounding 1 + e would lose.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

namespace apex::focal_loss {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// log₂(1 + e)/e on [0, 1]. Minimax fits, with relative errors of 3e-8 for fp32 data and 8e-6 for 16-bit data.
template <class T>
__device__ __forceinline__ float log_ratio(float e) {
  if constexpr (sizeof(T) == sizeof(float)) {
    const float high = (((0.00754908841f * e - 0.0425666983f) * e + 0.112855624f) * e - 0.197118511f) * e;
    return ((((high + 0.275641211f) * e - 0.358408427f) * e + 0.480692953f) * e - 0.721340208f) * e + 1.442695f;
  } else {
    const float high = ((-0.034435513f * e + 0.146031953f) * e - 0.303035442f) * e;
    return ((high + 0.469173825f) * e - 0.720426143f) * e + 1.44268292f;
  }
}

template <class T>
class Term {
 public:
  // `label` is s/2, the smoothed label of a class that is not the target.
  __device__ __forceinline__ Term(float z, float gamma, float label) : gamma_(gamma), label_(label) {
    const float bits = __fmul_rn(z, kLog2E);  // never fused: for a large z, bits - softplus must be exactly 0
    const float odds = power_of_two(-fabsf(bits)), ratio = log_ratio<T>(odds);
    const float softplus = fmaxf(bits, 0.0f) + odds * ratio;
    // The shorter form cancels for a large z, by less than 16 bits can show.
    log_sigmoid_ = sizeof(T) == sizeof(float) ? fminf(bits, 0.0f) - odds * ratio : bits - softplus;
    entropy_ = softplus - bits * label;
  }

  // term(z)/ln 2
  __device__ __forceinline__ float in_bits() const { return focus() * entropy_; }

  // term′(z) = σ^γ·(γ(1 − σ)·BCE + σ − s/2)
  __device__ __forceinline__ float slope() const {
    const float sigmoid = power_of_two(log_sigmoid_), weight = gamma_ * kLn2;
    return focus() * (fmaf(-weight, sigmoid, weight) * entropy_ + (sigmoid - label_));
  }

 private:
  __device__ __forceinline__ float focus() const { return power_of_two(gamma_ * log_sigmoid_); }

  float gamma_, label_;
  float log_sigmoid_, entropy_;  // log σ(z) and the binary cross-entropy, in bits
};

}  // namespace apex::focal_loss
