// The norms' forward pass on the staged engine.
#include "norm/formulas.cuh"
#include "norm/staged.cuh"

namespace apex::norm {
namespace {

using namespace staged;

#if APEX_HAS_STAGES
// Which of a thread's columns the row has, as factors of 1 or 0.
template <int kHeld>
struct Presence {
  float factors[kHeld];

  __device__ __forceinline__ void set(int column, bool present) {
    factors[column] = __int_as_float(pinned(present ? bits_of(1.0f) : 0));
  }

  __device__ __forceinline__ void subtract(int column, float amount, float& value) const {
    value = fmaf(-amount, factors[column], value);
  }

  __device__ __forceinline__ Presence afresh() const { return *this; }
};

// Likewise as bits, which is slower, where there are no registers for factors.
template <>
struct Presence<kMostHeld> {
  uint32_t bits;

  __device__ __forceinline__ void set(int column, bool present) { bits |= uint32_t{present} << column; }

  // One instruction, where the compiler would subtract and then select.
  __device__ __forceinline__ void subtract(int column, float amount, float& value) const {
    asm("{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %1, 0;\n\t@p sub.f32 %0, %0, %2;\n\t}"
        : "+f"(value)
        : "r"(bits & 1u << column), "f"(amount));
  }

  // Hides that it is constant, or the bits would be kept in a register each, or worked out again at every step.
  __device__ __forceinline__ Presence afresh() {
    asm volatile("" : "+r"(bits));
    return *this;
  }
};
#endif

template <class X, int kHeld>
__global__ void __launch_bounds__(kThreads, 1) staged_forward_kernel(const Forward args, const Walk walk) {
#if APEX_HAS_STAGES
  constexpr int kWidth = Window<X, kHeld>::kWidth, kAddendAt = kWarpBytes<X, kHeld>;
  const Seat seat(walk.threads);
  const int64_t first_row = blockIdx.y * walk.lines + seat.line;
  const Window<X, kHeld> window(seat, first_row, args.width);
  RowReducer reduce(seat);
  typename Window<X, kHeld>::Values weight, bias;
  Presence<kHeld> presence = {};

  const auto fetch = [&](Stage<X> stage, int64_t row) {
    const int64_t index = row * args.width + window.first;
    stage.template fetch<X>(0, window, args.x.data, index);
    if (!args.addend.data) return;
    window.visit_beside(args.addend.dtype, [&](auto zero) {
      stage.template fetch<decltype(zero), false>(kAddendAt, window, args.addend.data, index);
    });
  };

  const auto prepare = [&] {
    window.read_weight(args.affine, weight);
    window.read_bias(args.affine, bias);
    APEX_UNROLL
    for (int i = 0; i < kHeld; ++i) presence.set(i, window.has(i / kWidth, i % kWidth));
    reduce.await();
  };

  const auto work = [&](Stage<X> stage, int64_t row, bool exists) {
    const int64_t index = row * args.width + window.first;
    const bool writes = exists && seat.thread == 0 && blockIdx.x == 0;
    const auto for_all = [&](auto function) { window.for_all(walk, function); };

    typename Window<X, kHeld>::Values held;
    for_all([&](int v) { stage.template read<X>(0, v, held[v], window.from(v)); });
    if (args.addend.data && exists) {
      window.visit_beside(args.addend.dtype, [&](auto zero) {
        for_all([&](int v) {
          float addend[kWidth];
          stage.template read<decltype(zero)>(kAddendAt, v, addend, window.from(v));
          APEX_UNROLL
          for (int i = 0; i < kWidth; ++i) addend[i] += held[v][i];
          Vector<X, kWidth>::of(addend).unpack(held[v]);
        });
      });
      window.store(held, X{}, args.sum, index);
    }

    float pivot = 0.0f;
    float2 moments = {0.0f, 0.0f};
    if (args.mean) {
      for_all([&](int v) { pivot += sum_of(held[v]); });
      pivot = reduce(pivot, Sum{}) * walk.per_column;
      const Presence<kHeld> present = presence.afresh();
      for_all([&](int v) {
        APEX_UNROLL
        for (int i = 0; i < kWidth; ++i) present.subtract(v * kWidth + i, pivot, held[v][i]);
        moments.x += sum_of(held[v]);
      });
    }
    for_all([&](int v) {
      float squares = 0.0f;
      APEX_UNROLL
      for (float value : held[v]) squares = fmaf(value, value, squares);
      moments.y += squares;
    });
    const Scaling scaling = scaling_of(args, row, pivot, reduce(moments, Sum{}), walk.per_column, writes);

    for_all([&](int v) {
      APEX_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        held[v][i] = fmaf(fmaf(held[v][i], scaling.rstd, scaling.shift), weight[v][i], bias[v][i]);
      }
    });
    if (exists) window.visit_beside(args.y.dtype, [&](auto zero) { window.store(held, zero, args.y.data, index); });
    if (!args.row_max) return;
    float largest = 0.0f;
    for_all([&](int v) {
      APEX_UNROLL
      for (float value : held[v]) largest = Larger{}(largest, value);
    });
    largest = reduce(largest, Larger{});
    if (writes) write_row_max(args, row, largest);
  };

  walk_rows<X>(walk, args.rows, first_row, gridDim.y * walk.lines, fetch, prepare, work);
#endif
}

}  // namespace

bool launch_staged(const Forward& args, Stream stream) {
  const DType dtype = args.x.dtype;
  const bool types_fit = args.y.dtype == dtype && (!args.addend.data || args.addend.dtype == dtype);
  if (!types_fit && dtype != DType::kFloat32) return false;
  if (!are_aligned({args.x.data, args.addend.data, args.sum, args.y.data})) return false;
  const int column_bytes = size_of(dtype) + (args.addend.data ? size_of(args.addend.dtype) : 0);
  const Needs needs{args.rows, args.width, size_of(dtype), column_bytes, 0, 0, INT64_MAX, args.addend.data != nullptr,
                    false};
  const auto kernels = dispatch(dtype, [](auto zero) {
    using X = decltype(zero);
    Kernels<Forward> found = {&staged_forward_kernel<X, kUsualHeld>, nullptr};
    if constexpr (sizeof(X) == 2) found.larger = &staged_forward_kernel<X, kMostHeld>;
    return found;
  });
  return launch(kernels, args, needs, stream) != 0;
}

}  // namespace apex::norm
