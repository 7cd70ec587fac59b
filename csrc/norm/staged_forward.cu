// The norms' forward pass on the staged engine.
#include "norm/formulas.cuh"
#include "norm/staged.cuh"

namespace apex::norm {
namespace {

using namespace staged;

template <class X>
__global__ void __launch_bounds__(kThreads, 1) staged_forward_kernel(const Forward args, const Walk walk) {
#if APEX_HAS_STAGES
  constexpr int kWidth = Window<X>::kWidth, kAddendAt = kWarpBytes<X>;
  const int64_t first_row = blockIdx.y * blockDim.y + threadIdx.y;
  const Window<X> window(first_row, args.width);
  RowReducer reduce;
  typename Window<X>::Values weight, bias, present;  // the last is 1 or 0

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
    for (int i = 0; i < kHeld; ++i) {
      present[i / kWidth][i % kWidth] = __int_as_float(pinned(window.has(i / kWidth, i % kWidth) ? bits_of(1.0f) : 0));
    }
    reduce.await();
  };

  const auto work = [&](Stage<X> stage, int64_t row, bool exists) {
    const int64_t index = row * args.width + window.first;
    const bool writes = exists && threadIdx.x == 0 && blockIdx.x == 0;
    const auto for_all = [&](auto function) { window.for_all(walk, function); };

    typename Window<X>::Values held;
    for_all([&](int v) { stage.template read<X>(0, v, held[v], window.from(v), window.to(v) > 0); });
    if (args.addend.data && exists) {
      window.visit_beside(args.addend.dtype, [&](auto zero) {
        for_all([&](int v) {
          float addend[kWidth];
          stage.template read<decltype(zero)>(kAddendAt, v, addend, window.from(v), window.to(v) > 0);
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
      for_all([&](int v) {
        APEX_UNROLL
        for (int i = 0; i < kWidth; ++i) held[v][i] = fmaf(-pivot, present[v][i], held[v][i]);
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

  walk_rows<X>(walk, args.rows, first_row, gridDim.y * blockDim.y, fetch, prepare, work);
#endif
}

}  // namespace

bool launch_staged(const Forward& args, Stream stream) {
  const DType dtype = args.x.dtype;
  const bool types_fit = args.y.dtype == dtype && (!args.addend.data || args.addend.dtype == dtype);
  if (!types_fit && dtype != DType::kFloat32) return false;
  if (!are_aligned({args.x.data, args.addend.data, args.sum, args.y.data})) return false;
  const int column_bytes = size_of(dtype) + (args.addend.data ? size_of(args.addend.dtype) : 0);
  const Needs needs{args.rows, args.width, size_of(dtype), kWarpSize * kHeld * column_bytes, 0, INT64_MAX, false};
  const auto kernel = dispatch(dtype, [](auto zero) { return &staged_forward_kernel<decltype(zero)>; });
  return launch(kernel, args, needs, stream) != 0;
}

}  // namespace apex::norm
