// The norms' backward pass on the staged engine. It reads x and dy once, and each group of blocks leaves a row of
// partial sums for the weight gradients.
#include "cuda/column_sums.cuh"
#include "norm/formulas.cuh"
#include "norm/staged.cuh"

namespace apex::norm {
namespace {

using namespace staged;

constexpr int kStatsBytes = kWarpSize * kPackBytes;

// For a warp.
APEX_HD int kept_bytes(const Backward& args) {
  return args.from_output && args.affine.weight ? (args.affine.bias ? 2 : 1) * kWarpBytes<float> : 0;
}

// From the last row down: the end of what the previous kernel wrote is still in L2.
[[maybe_unused]] __device__ __forceinline__ int64_t first_row_of(const Backward& args, int line) {
  return args.rows - 1 - (blockIdx.y * blockDim.y + line);
}

// Adds up the lines of column sums in `of_lines`, whose phases may differ unless kCount > 1 columns are taken at once.
template <class X, int kCount>
__device__ __forceinline__ void add_lines(const Backward& args, const float* of_lines, float* partials) {
  using Sums = Vector<float, kCount>;
  const int tile_width = blockDim.x * kHeld, start = blockIdx.x * tile_width, lines = blockDim.y;
  const auto phase = [&](int line) {
    return kCount > 1 ? 0 : Window<X>::phase_of(first_row_of(args, line), args.width);
  };
  // With several tiles there is one line, and with one tile every line has every column.
  const int end = min(start + tile_width - phase(0), static_cast<int>(args.width));
#pragma unroll 1
  for (int column = max(start - phase(0), 0) + thread_in_block() * kCount; column < end;
       column += blockDim.x * lines * kCount) {
    const auto add = [&](int line, float* sums) {
      float values[kCount];
      Sums::load(of_lines + (line * tile_width + column - start + phase(line))).unpack(values);
      APEX_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] += values[i];
    };
    float totals[kCount] = {};
    int line = 0;
#pragma unroll 1
    for (; line + 8 <= lines; line += 8) {  // in two levels, for accuracy
      float sums[kCount] = {};
      APEX_UNROLL
      for (int i = 0; i < 8; ++i) add(line + i, sums);
      APEX_UNROLL
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
    }
#pragma unroll 1
    for (; line < lines; ++line) add(line, totals);
    Sums::of(totals).store(partials + column);
  }
}

// Writes the block's share of the weight gradients. It goes through the stages, which have room for both.
template <class X>
__device__ __forceinline__ void write_partials(const Backward& args, const typename Window<X>::Values& dweight,
                                               const typename Window<X>::Values& dbias) {
  constexpr int kWidth = Window<X>::kWidth;
  float* const of_lines = reinterpret_cast<float*>(shared_memory());
  const int set_size = blockDim.x * blockDim.y * kHeld;
  __syncthreads();
  APEX_UNROLL
  for (int v = 0; v < Window<X>::kVectors; ++v) {
    float* const mine = of_lines + threadIdx.y * blockDim.x * kHeld + (v * blockDim.x + threadIdx.x) * kWidth;
    Vector<float, kWidth>::of(dweight[v]).store(mine);
    if (args.dbias) Vector<float, kWidth>::of(dbias[v]).store(mine + set_size);
  }
  __syncthreads();
#pragma unroll 1
  for (int set = 0; set < (args.dbias ? 2 : 1); ++set) {
    float* const partials = args.workspace + (2 * blockIdx.y + set) * args.width;
    if (args.width % kWidth == 0) {
      add_lines<X, 4>(args, of_lines + set * set_size, partials);
    } else {
      add_lines<X, 1>(args, of_lines + set * set_size, partials);
    }
  }
}

template <class X, class G>
__global__ void __launch_bounds__(kThreads, 1) staged_backward_kernel(const Backward args, const Walk walk) {
#if APEX_HAS_STAGES
  using Values = typename Window<X>::Values;
  constexpr int kWidth = Window<X>::kWidth;
  constexpr int kSavedAt = kStatsBytes, kDyAt = kSavedAt + kWarpBytes<X>, kDsumAt = kDyAt + kWarpBytes<G>;
  const int64_t first_row = first_row_of(args, threadIdx.y);
  const Window<X> window(first_row, args.width);
  const bool undoes_affine = std::is_same_v<X, G> && args.from_output && args.affine.weight;
  // To undo it, 1 / weight and then any bias are kept after the stages.
  const Stage<X> kept = stage_at<X>(kStages * walk.stage_bytes, kept_bytes(args));
  RowReducer reduce;
  Values weight, dweight = {}, dbias = {};

  await_previous_kernel();
  if (args.dweight) admit_next_kernel();

  const auto fetch = [&](Stage<X> stage, int64_t row) {
    float* stats = reinterpret_cast<float*>(stage.bytes);
    copy_async<4>(stats, args.rstd + row);
    if (args.mean) copy_async<4>(stats + 1, args.mean + row);
    const int64_t index = row * args.width + window.first;
    stage.template fetch<X>(kSavedAt, window, args.saved.data, index);
    stage.template fetch<G>(kDyAt, window, args.dy.data, index);
    if (args.dsum.data) stage.template fetch<X, false>(kDsumAt, window, args.dsum.data, index);
  };

  const auto prepare = [&] {
    window.read_weight(args.affine, weight);
    reduce.await();
    if (!undoes_affine) return;
    Values bias;
    window.read_bias(args.affine, bias);
    APEX_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      kept.column(0, i) = unit_of_output(1.0f, weight[i / kWidth][i % kWidth], 0.0f, args.eps);
      if (args.affine.bias) kept.column(kWarpBytes<float>, i) = bias[i / kWidth][i % kWidth];
    }
  };

  const auto work = [&](Stage<X> stage, int64_t row, bool exists) {
    const auto for_all = [&](auto function) { window.for_all(walk, function); };
    const float2 stats = *reinterpret_cast<const float2*>(stage.bytes);
    const float rstd = stats.x, mean = args.mean ? stats.y : 0.0f, scale = args.from_output ? 1.0f : rstd;
    Values unit, w;
    float2 sums = {0.0f, 0.0f};  // of w and of w * unit
    if (exists) {
      for_all([&](int v) {
        stage.template read<X>(kSavedAt, v, unit[v], window.from(v), window.to(v) > 0);
        stage.template read<G>(kDyAt, v, w[v], window.from(v), window.to(v) > 0);
      });
      if (undoes_affine) {
        for_all([&](int v) {
          APEX_UNROLL
          for (int i = 0; i < kWidth; ++i) {
            if (args.affine.bias) unit[v][i] -= kept.column(kWarpBytes<float>, v * kWidth + i);
            unit[v][i] *= kept.column(0, v * kWidth + i);
          }
        });
      }
      for_all([&](int v) {
        float of_vector = 0.0f;
        APEX_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          unit[v][i] = (unit[v][i] - mean) * scale;
          dweight[v][i] = fmaf(w[v][i], unit[v][i], dweight[v][i]);
          dbias[v][i] += w[v][i];
          w[v][i] = __fmul_rn(w[v][i], weight[v][i]);
          of_vector = fmaf(w[v][i], unit[v][i], of_vector);
        }
        sums = {sums.x + sum_of(w[v]), sums.y + of_vector};
      });
    }
    sums = reduce(sums, Sum{});
    if (!exists) return;

    const float mean_w = args.centered ? sums.x * walk.per_column : 0.0f, mean_w_unit = sums.y * walk.per_column;
    Values& dx = w;
    for_all([&](int v) {
      APEX_UNROLL
      for (int i = 0; i < kWidth; ++i) dx[v][i] = rstd * fmaf(-unit[v][i], mean_w_unit, w[v][i] - mean_w);
    });
    if (args.dsum.data) {
      for_all([&](int v) {
        float dsum[kWidth];
        stage.template read<X>(kDsumAt, v, dsum);
        APEX_UNROLL
        for (int i = 0; i < kWidth; ++i) dx[v][i] += dsum[i];
      });
    }
    const int64_t index = row * args.width + window.first;
    window.store(dx, X{}, args.dx.data, index);
    if (sizeof(X) == 4 && args.daddend.data) {
      window.visit_beside(args.daddend.dtype, [&](auto zero) { window.store(dx, zero, args.daddend.data, index); });
    }
  };

  walk_rows<X>(walk, args.rows, first_row, -static_cast<int>(gridDim.y * blockDim.y), fetch, prepare, work);
  if (args.dweight) write_partials<X>(args, dweight, dbias);
#endif
}

}  // namespace

bool launch_staged(const Backward& args, Stream stream) {
  const DType dtype = args.saved.dtype;
  if (args.dx.dtype != dtype || (args.dsum.data && args.dsum.dtype != dtype)) return false;
  if (!are_aligned({args.dy.data, args.saved.data, args.dsum.data, args.dx.data, args.daddend.data})) return false;
  const auto kernel = dispatch(args.dy.dtype, [&](auto zero) {
    using G = decltype(zero);
    return dtype == DType::kFloat32 ? &staged_backward_kernel<float, G> : &staged_backward_kernel<G, G>;
  });
  Needs needs{args.rows, args.width, size_of(dtype)};
  needs.warp_bytes =
      kStatsBytes + kWarpSize * kHeld * (size_of(dtype) * (args.dsum.data ? 2 : 1) + size_of(args.dy.dtype));
  needs.kept_warp_bytes = kept_bytes(args);
  needs.max_groups = args.dweight ? args.workspace_size / (2 * args.width) : INT64_MAX;
  needs.chained = true;
  const int groups = launch(kernel, args, needs, stream);
  if (groups && args.dweight) {
    add_partials({args.workspace, groups, 2, args.width}, {args.dweight, args.affine.dtype},
                 {args.dbias, args.affine.dtype}, stream);
  }
  return groups != 0;
}

}  // namespace apex::norm
