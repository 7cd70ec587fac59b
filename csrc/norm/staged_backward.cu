// The norms' backward pass on the staged engine. It reads x and dy once, and each group of blocks leaves a row of
// partial sums for the weight gradients.
#include "cuda/column_sums.cuh"
#include "norm/formulas.cuh"
#include "norm/staged.cuh"

namespace apex::norm {
namespace {

using namespace staged;

constexpr int kStatsBytes = kWarpSize * kPackBytes;

// From Blackwell on, the same code takes more registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
[[maybe_unused]] constexpr bool kHasRoomForW = false;
#else
[[maybe_unused]] constexpr bool kHasRoomForW = true;
#endif

// For a column.
APEX_HD int kept_bytes(const Backward& args) {
  return args.from_output && args.affine.weight ? (args.affine.bias ? 8 : 4) : 0;
}

// From the last row down: the end of what the previous kernel wrote is still in L2.
[[maybe_unused]] __device__ __forceinline__ int64_t first_row_of(const Backward& args, Walk walk, int line) {
  return args.rows - 1 - (blockIdx.y * walk.lines + line);
}

// Adds up the lines of column sums in `of_lines`, whose phases may differ unless kCount > 1 columns are taken at once.
template <class X, int kHeld, int kCount>
__device__ __forceinline__ void add_lines(const Backward& args, Walk walk, const float* of_lines, float* partials) {
  using Sums = Vector<float, kCount>;
  const int tile_width = walk.threads * kHeld, start = blockIdx.x * tile_width, lines = walk.lines;
  const auto phase = [&](int line) {
    return kCount > 1 ? 0 : Window<X, kHeld>::phase_of(first_row_of(args, walk, line), args.width);
  };
  // With several tiles there is one line, and with one tile every line has every column.
  const int end = min(start + tile_width - phase(0), static_cast<int>(args.width));
#pragma unroll 1
  for (int column = max(start - phase(0), 0) + thread_in_block() * kCount; column < end;
       column += blockDim.x * blockDim.y * kCount) {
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
template <class X, int kHeld>
__device__ __forceinline__ void write_partials(const Backward& args, Walk walk,
                                               const typename Window<X, kHeld>::Values& dweight,
                                               const typename Window<X, kHeld>::Values& dbias) {
  constexpr int kWidth = Window<X, kHeld>::kWidth;
  float* const of_lines = reinterpret_cast<float*>(shared_memory());
  asm volatile("" : "+r"(walk.threads));  // the seat is worked out afresh, or it would hold registers till now
  const Seat seat(walk.threads);
  const int set_size = walk.threads * walk.lines * kHeld;
  __syncthreads();
  APEX_UNROLL
  for (int v = 0; v < Window<X, kHeld>::kVectors; ++v) {
    if (seat.is_idle()) break;
    float* const mine = of_lines + seat.line * seat.threads * kHeld + (v * seat.threads + seat.thread) * kWidth;
    Vector<float, kWidth>::of(dweight[v]).store(mine);
    if (args.dbias) Vector<float, kWidth>::of(dbias[v]).store(mine + set_size);
  }
  __syncthreads();
#pragma unroll 1
  for (int set = 0; set < (args.dbias ? 2 : 1); ++set) {
    float* const partials = args.workspace + (2 * blockIdx.y + set) * args.width;
    if (args.width % kWidth == 0) {
      add_lines<X, kHeld, 4>(args, walk, of_lines + set * set_size, partials);
    } else {
      add_lines<X, kHeld, 1>(args, walk, of_lines + set * set_size, partials);
    }
  }
}

template <class X, class G, int kHeld>
__global__ void __launch_bounds__(kThreads, 1) staged_backward_kernel(const Backward args, const Walk walk) {
#if APEX_HAS_STAGES
  using Values = typename Window<X, kHeld>::Values;
  using Four = Vector<float, 4>;
  constexpr int kWidth = Window<X, kHeld>::kWidth, kBiasAt = kWarpBytes<float, kHeld>;
  constexpr int kSavedAt = kStatsBytes, kDyAt = kSavedAt + kWarpBytes<X, kHeld>, kDsumAt = kDyAt + kWarpBytes<G, kHeld>;
  // What has no registers to stay in during the reduction is worked out again from the stage.
  constexpr bool kKeepsUnit = kHeld == kUsualHeld, kKeepsW = kKeepsUnit && sizeof(X) == 2 && kHasRoomForW;
  const Seat seat(walk.threads);
  const int64_t first_row = first_row_of(args, walk, seat.line);
  const Window<X, kHeld> window(seat, first_row, args.width);
  const bool undoes_affine = kKeepsUnit && std::is_same_v<X, G> && args.from_output && args.affine.weight;
  // To undo it, 1 / weight and then any bias are kept after the stages.
  const Stage<X> kept = stage_at<X>(kStages * walk.stage_bytes, kWarpSize * kHeld * kept_bytes(args));
  RowReducer reduce(seat);
  Values weight, dweight = {}, dbias = {};

  await_previous_kernel();
  if (args.dweight) admit_next_kernel();

  const auto fetch = [&](Stage<X> stage, int64_t row) {
    if (seat.lane == 0) {  // for its neighbours too: a warp's copies from one address take a turn each
      float* stats = reinterpret_cast<float*>(stage.bytes);
      copy_async<4>(stats, args.rstd + row);
      if (args.mean) copy_async<4>(stats + 1, args.mean + row);
    }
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
    for (int i = 0; i < kHeld; i += 4) {
      float inverse[4];
      APEX_UNROLL
      for (int j = 0; j < 4; ++j) inverse[j] = unit_of_output(1.0f, weight[i / kWidth][i % kWidth + j], 0.0f, args.eps);
      Four::of(inverse).store(kept.floats(0, i));
      if (args.affine.bias) Four::of(bias[i / kWidth] + i % kWidth).store(kept.floats(kBiasAt, i));
    }
  };

  const auto undo_affine = [&](int v, float* y) {
    APEX_UNROLL
    for (int i = 0; i < kWidth; i += 4) {
      float inverse[4], bias[4];
      Four::load(kept.floats(0, v * kWidth + i)).unpack(inverse);
      (args.affine.bias ? Four::load(kept.floats(kBiasAt, v * kWidth + i)) : Four{}).unpack(bias);
      APEX_UNROLL
      for (int j = 0; j < 4; ++j) y[i + j] = (y[i + j] - bias[j]) * inverse[j];
    }
  };

  const auto work = [&](Stage<X> stage, int64_t row, bool exists) {
    const auto for_all = [&](auto function) { window.for_all(walk, function); };
    __syncwarp();
    const float2 stats = *reinterpret_cast<const float2*>(stage.bytes - seat.lane * kPackBytes);
    const float rstd = stats.x, mean = stats.y, scale = args.from_output ? 1.0f : rstd;
    const auto normalize = [&](int, float* x) {
      APEX_UNROLL
      for (int i = 0; i < kWidth; ++i) x[i] = (x[i] - mean) * scale;
    };

    Values unit, w;
    float2 sums = {0.0f, 0.0f};  // of w and of w * unit
    const auto add_up = [&](auto make_unit) {
      for_all([&](int v) {
        stage.template read<X>(kSavedAt, v, unit[v], window.from(v));
        stage.template read<G>(kDyAt, v, w[v], window.from(v));
        make_unit(v, unit[v]);
        float of_vector = 0.0f;
        APEX_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          dweight[v][i] = fmaf(w[v][i], unit[v][i], dweight[v][i]);
          dbias[v][i] += w[v][i];
          w[v][i] = __fmul_rn(w[v][i], weight[v][i]);
          of_vector = fmaf(w[v][i], unit[v][i], of_vector);
        }
        sums = {sums.x + sum_of(w[v]), sums.y + of_vector};
      });
    };
    if (exists && undoes_affine) {
      add_up(undo_affine);
    } else if (exists) {
      add_up(normalize);
    }
    sums = reduce(sums, Sum{});
    if (!exists) return;

    const float mean_w = args.centered ? sums.x * walk.per_column : 0.0f, mean_w_unit = sums.y * walk.per_column;
    Values dx;
    for_all([&](int v) {
      if constexpr (!kKeepsUnit) stage.template read<X>(kSavedAt, v, unit[v]);
      if constexpr (!kKeepsW) stage.template read<G>(kDyAt, v, w[v]);
      APEX_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const float rest = kKeepsW ? w[v][i] - mean_w : fmaf(w[v][i], weight[v][i], -mean_w);
        dx[v][i] = rstd * (kKeepsUnit ? fmaf(-unit[v][i], mean_w_unit, rest)
                                      : fmaf(mean - unit[v][i], scale * mean_w_unit, rest));
      }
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

  walk_rows<X>(walk, args.rows, first_row, -static_cast<int>(gridDim.y * walk.lines), fetch, prepare, work);
  if (args.dweight) write_partials<X, kHeld>(args, walk, dweight, dbias);
#endif
}

}  // namespace

bool launch_staged(const Backward& args, Stream stream) {
  const DType dtype = args.saved.dtype;
  if (args.dx.dtype != dtype || (args.dsum.data && args.dsum.dtype != dtype)) return false;
  if (!are_aligned({args.dy.data, args.saved.data, args.dsum.data, args.dx.data, args.daddend.data})) return false;
  const auto kernels = dispatch(args.dy.dtype, [&](auto zero) {
    using G = decltype(zero);
    Kernels<Backward> found = {&staged_backward_kernel<float, G, kUsualHeld>, nullptr};
    if constexpr (sizeof(G) == 2) {
      if (dtype == DType::kFloat32) return found;
      found.usual = &staged_backward_kernel<G, G, kUsualHeld>;
      if (kept_bytes(args) == 0) found.larger = &staged_backward_kernel<G, G, kMostHeld>;
    }
    return found;
  });
  Needs needs{args.rows, args.width, size_of(dtype)};
  needs.column_bytes = size_of(dtype) * (args.dsum.data ? 2 : 1) + size_of(args.dy.dtype);
  needs.thread_bytes = kStatsBytes / kWarpSize;
  needs.kept_column_bytes = kept_bytes(args);
  needs.max_groups = args.dweight ? args.workspace_size / (2 * args.width) : INT64_MAX;
  needs.has_residual = args.dsum.data != nullptr;
  needs.chained = true;
  const int groups = launch(kernels, args, needs, stream);
  if (groups && args.dweight) {
    const DType affine = args.affine.dtype;
    add_partials({args.workspace, groups, 2, args.width}, {args.dweight, affine}, {args.dbias, affine}, stream);
  }
  return groups != 0;
}

}  // namespace apex::norm
