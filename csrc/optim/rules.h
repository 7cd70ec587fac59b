// Update rules. Each advances one element's state and returns the direction u of `param -= lr * u`.
// A constructor reads its numbers in the order of the fields of its twin in apex/_ops/multi_tensor/rules.py.
#pragma once

#include "core/multi_tensor.h"

namespace apex::optim {

// Weight decay, added to the gradient (L2) or to the direction (decoupled). The unused one is zero.
struct Decay {
  float l2_rate, decoupled_rate;

  APEX_HD explicit Decay(ArgumentReader& in) : l2_rate(in.number()), decoupled_rate(in.number()) {}

  // Zero times an infinite weight, such as a masked logit's, would be NaN.
  APEX_HD float l2(float param) const { return l2_rate != 0 ? l2_rate * param : 0; }
  APEX_HD float decoupled(float param) const { return decoupled_rate != 0 ? decoupled_rate * param : 0; }
};

// 1 - beta^step. Through the logarithm, since 0.999 in fp32 is off by 1e-5 of its distance from 1.
// A logarithm of zero stands for no correction.
APEX_HD float bias_correction(float log_beta, float step) { return log_beta == 0 ? 1 : -expm1f(log_beta * step); }

// x / (sqrt(square + inner_eps) + eps). kRough allows an error of a few units in the last place, and a root of at least
// 1e-19. On a GPU that saves 20 instructions.
template <bool kRough>
APEX_HD float over_root(float x, float square, float inner_eps, float eps) {
#if defined(__CUDA_ARCH__)
  if constexpr (kRough) {
    float root, inverse;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(square + fmaxf(inner_eps, 0x1p-126f)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(root + eps));
    return x * inverse;
  }
#endif
  return x / (sqrtf(square + inner_eps) + eps);
}

// Adam, and with per-tensor trust ratios LAMB: a running mean of the gradient over the root of that of its square.
template <bool kRough>
struct AdamRule {
  static constexpr int kStates = 2;
  Decay decay;
  float beta1, grad_weight, beta2, square_weight, eps, eps_inside_root, unbias1, unbias2;

  APEX_HD AdamRule(ArgumentReader& in, float step)
      : decay(in),
        beta1(in.number()),
        grad_weight(in.number()),
        beta2(in.number()),
        square_weight(in.number()),
        eps(in.number()),
        eps_inside_root(in.number()),
        unbias1(1 / bias_correction(in.number(), step)),
        unbias2(1 / bias_correction(in.number(), step)) {}

  APEX_HD float operator()(float param, float grad, float (&state)[kStates]) const {
    float &mean = state[0], &mean_square = state[1];
    grad += decay.l2(param);
    mean = beta1 * mean + grad_weight * grad;
    mean_square = beta2 * mean_square + square_weight * grad * grad;
    return over_root<kRough>(mean * unbias1, mean_square * unbias2, eps_inside_root, eps) + decay.decoupled(param);
  }
};

using Adam = AdamRule<false>;
// For state in 8 bits, where a pass is bound by its instructions.
using RoughAdam = AdamRule<true>;

// SGD. A new buffer takes the gradient undamped. Without momentum there is no buffer, and it counts as new.
struct Sgd {
  static constexpr int kStates = 1;
  Decay decay;
  float momentum, grad_weight;
  bool nesterov, is_new;

  APEX_HD Sgd(ArgumentReader& in, float /*step*/)
      : decay(in), momentum(in.number()), grad_weight(in.number()), nesterov(in.flag()), is_new(in.flag()) {}

  APEX_HD float operator()(float param, float grad, float (&state)[kStates]) const {
    float& buffer = state[0];
    grad += decay.l2(param);
    buffer = is_new ? grad : momentum * buffer + grad_weight * grad;
    return (nesterov ? grad + momentum * buffer : buffer) + decay.decoupled(param);
  }
};

// Adagrad: each element's step shrinks with the squared gradients that it has seen.
struct Adagrad {
  static constexpr int kStates = 1;
  Decay decay;
  float eps;

  APEX_HD Adagrad(ArgumentReader& in, float /*step*/) : decay(in), eps(in.number()) {}

  APEX_HD float operator()(float param, float grad, float (&state)[kStates]) const {
    float& sum = state[0];
    grad += decay.l2(param);
    sum += grad * grad;
    return grad / (sqrtf(sum) + eps) + decay.decoupled(param);
  }
};

// NovoGrad: momentum over a running norm of the tensor's gradient, which divides either its input or its output.
struct NovoGrad {
  static constexpr int kStates = 1;
  Decay decay;
  float beta1, grad_weight, input_factor, output_factor;

  APEX_HD NovoGrad(ArgumentReader& in, float step) : decay(in), beta1(in.number()), grad_weight(in.number()) {
    const float correction1 = bias_correction(in.number(), step);
    const float correction2 = bias_correction(in.number(), step);
    const float norm = in.number();
    const float divisor = norm / sqrtf(correction2) + in.number();
    const bool divide_input = in.flag();
    input_factor = divide_input ? 1 / divisor : 1;
    output_factor = 1 / (divide_input ? correction1 : correction1 * divisor);
  }

  APEX_HD float operator()(float param, float grad, float (&state)[kStates]) const {
    float& mean = state[0];
    mean = beta1 * mean + grad_weight * (grad * input_factor + decay.l2(param));
    return mean * output_factor + decay.decoupled(param);
  }
};

}  // namespace apex::optim
