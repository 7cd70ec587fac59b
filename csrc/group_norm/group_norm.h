// GroupNorm with an optional SiLU. Means run over the channels and pixels of one group of one sample:
//
//   μ = mean x;   ρ = 1/√(mean (x − μ)² + ε);   x̂ = (x − μ)ρ;   z = γx̂ + β;   y = z, or z·sigmoid(z)
//   w = γ·dz;     dx = ρ(w − mean w − x̂·mean(w·x̂));   dγ = Σ dz·x̂;   dβ = Σ dz
//
// Where a cluster of blocks can hold a group, one kernel reads it once (hold.cuh). Elsewhere each direction has three
// steps (walk.cuh): sum each channel over slabs of pixels, combine those sums by group, and apply. Backward works z out
// again.
#pragma once

#include "core/any_array.h"
#include "core/launch.h"

namespace apex::group_norm {

constexpr int kFloatsPerPartial = 3;

struct Problem {
  const void* input;  // dense, like the output and both their gradients; not empty
  DType dtype;
  bool channels_last;  // [samples, pixels, channels] in memory, else [samples, channels, pixels]
  int64_t samples, pixels;
  int channels, groups;
  AnyArray weight, bias;  // [channels], or absent
  bool silu;
  float* statistics;  // μ and ρ, [samples, groups, 2]: forward writes them and backward reads them
  float* partials;    // workspace, [samples, max_slabs, channels, kFloatsPerPartial]
  int64_t max_slabs;  // at least 1
};

struct Gradients {
  const void* output;
  void* input;
  AnyArray weight, bias;  // absent if not wanted
  float* group_means;     // workspace, [samples, groups, 2]
};

Status forward(const Problem& problem, float eps, void* output, Stream stream);
Status backward(const Problem& problem, const Gradients& gradients, Stream stream);

}  // namespace apex::group_norm
