// The norms' backward pass, for any operands and any card; staged_backward.cu takes most. Resident blocks stride over
// the rows, read x and dy once, and keep their share of the weight gradients in shared memory; a small kernel then adds
// the blocks' shares in a fixed order.
//
// A row of several tiles takes two launches, with a block per tile: one for the sums along the row, one for the rest.
#include <algorithm>

#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"
#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "norm/formulas.cuh"
#include "norm/staged.cuh"

namespace apex::norm {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 512;
constexpr int kTileThreads = 128;

enum class Pass { kWholeRows, kTileSums, kTileGradients };

struct Launch {
  RowPlan plan;
  Pass pass;
  int pieces;         // that a thread uses
  float2* tile_sums;  // [rows, tiles]
  float* partials;    // [gridDim.y, 2, width]
  float per_column;   // 1 / width
};

// One thread's running column sums. A warp's are interleaved, so no two lanes meet in a bank.
struct ColumnSums {
  float4* slots;

  __device__ __forceinline__ ColumnSums(int thread, int pieces, int which) {
    extern __shared__ float4 all_slots[];
    const int warp = which * (blockDim.x * blockDim.y / kWarpSize) + thread / kWarpSize;
    slots = all_slots + warp * pieces * 2 * kWarpSize + thread % kWarpSize;
  }

  __device__ __forceinline__ void read(int piece, PieceValues& values) const {
    const float4 low = slots[2 * piece * kWarpSize], high = slots[(2 * piece + 1) * kWarpSize];
    values[0] = low.x, values[1] = low.y, values[2] = low.z, values[3] = low.w;
    values[4] = high.x, values[5] = high.y, values[6] = high.z, values[7] = high.w;
  }

  __device__ __forceinline__ void write(int piece, const PieceValues& values) const {
    slots[2 * piece * kWarpSize] = {values[0], values[1], values[2], values[3]};
    slots[(2 * piece + 1) * kWarpSize] = {values[4], values[5], values[6], values[7]};
  }

  template <class Term>
  __device__ __forceinline__ void add(int piece, Term term) const {
    PieceValues sums;
    read(piece, sums);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) sums[i] += term(i);
    write(piece, sums);
  }
};

template <int kWidth>
__device__ __forceinline__ void read_affine(const void* tile, DType dtype, Columns<kWidth> columns, float absent,
                                            PieceValues& values) {
  if (tile) {
    visit(dtype, [&](auto zero) { Piece<decltype(zero), kWidth>::load(tile, columns).unpack(values); });
  } else {
    APEX_UNROLL
    for (float& value : values) value = absent;
  }
}

// Turns y into (y - bias) / weight.
template <int kWidth>
__device__ __forceinline__ void undo_affine(Affine affine, float eps, Columns<kWidth> columns,
                                            const PieceValues& weight, PieceValues& y) {
  if (!affine.weight) return;
  PieceValues bias;
  read_affine(affine.bias, affine.dtype, columns, 0.0f, bias);
  APEX_UNROLL
  for (int i = 0; i < kPieceSize; ++i) y[i] = unit_of_output(y[i], weight[i], bias[i], eps);
}

// Adds up the column sums of the block's rows, and writes them to the block's row of `partials`.
template <int kWidth>
__device__ __forceinline__ void write_partials(const Backward& args, const Launch& launch, int64_t start, int end) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int which = 0; which < (args.dbias ? 2 : 1); ++which) {
    const ColumnSums mine(thread, launch.pieces, which);
    PieceValues values;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.y >= half) continue;
      const ColumnSums theirs(thread + half * blockDim.x, launch.pieces, which);
#pragma unroll 1
      for (int p = 0; p < launch.pieces; ++p) {
        theirs.read(p, values);
        mine.add(p, [&](int i) { return values[i]; });
      }
    }
    if (threadIdx.y != 0) continue;
#pragma unroll 1
    for (int p = 0; p < launch.pieces; ++p) {
      mine.read(p, values);
      Piece<float, kWidth>::of(values).store(launch.partials + (2 * blockIdx.y + which) * args.width + start, {p, end});
    }
  }
}

// The grid is (tiles, row groups).
template <class X, class G, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads, 1) backward_kernel(const Backward args, const Launch launch) {
  const int64_t start = int64_t{blockIdx.x} * launch.plan.tile_width;
  const int tile_end = columns_in_tile(args.width, start, launch.plan.tile_width);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, row_step = gridDim.y * blockDim.y;
  const Affine affine = from_column(args.affine, start);

  const bool sums_columns = args.dweight && launch.pass != Pass::kTileSums;
  const ColumnSums dweight(thread, launch.pieces, 0), dbias(thread, launch.pieces, 1);
#pragma unroll 1
  for (int p = 0; sums_columns && p < launch.pieces; ++p) {
    dweight.write(p, {});
    if (args.dbias) dbias.write(p, {});
  }

  await_previous_kernel();
  if (args.dweight) admit_next_kernel();

  // From the last row down: the end of what the previous kernel wrote is still in L2.
  int turn = 0;
  for (int64_t top = args.rows - 1 - blockIdx.y * blockDim.y; top >= 0; top -= row_step, turn ^= 1) {
    const int64_t row = top - threadIdx.y, offset = row * args.width + start;
    const int end = row >= 0 ? tile_end : 0;
    const void* saved_tile = tile_at(args.saved.data, offset, sizeof(X));
    const void* dy_tile = tile_at(args.dy.data, offset, sizeof(G));
    Piece<X, kWidth> saved[kPieces<kWidth>];
    Piece<G, kWidth> dy[kPieces<kWidth>];
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      saved[p] = Piece<X, kWidth>::load(saved_tile, {p, end});
      dy[p] = Piece<G, kWidth>::load(dy_tile, {p, end});
    }
    const float mean = end && args.mean ? args.mean[row] : 0.0f, rstd = end ? args.rstd[row] : 0.0f;

    // Half of the next row is asked for now and half later, which keeps memory busy throughout.
    const bool has_next = row >= row_step;
    if (has_next) {
      prefetch(tile_at(saved_tile, -row_step * args.width, sizeof(X)), end * sizeof(X));
      prefetch_line(args.rstd + row - row_step);
      if (args.mean) prefetch_line(args.mean + row - row_step);
    }
    if (args.dsum.data && launch.pass != Pass::kTileSums) {
      prefetch(tile_at(args.dsum.data, offset, size_of(args.dsum.dtype)), end * size_of(args.dsum.dtype));
    }

    PieceValues unit[kPieces<kWidth>], w[kPieces<kWidth>];
    float2 sums = {0.0f, 0.0f};  // of w and of w * unit
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, end);
      // Before the test: a value left undefined on one path would take a register for the whole loop.
      saved[p].unpack(unit[p]);
      dy[p].unpack(w[p]);
      if (!columns.any()) continue;
      PieceValues weight;
      read_affine(affine.weight, affine.dtype, columns, 1.0f, weight);
      if (affine.offset != 0.0f) {
        APEX_UNROLL
        for (float& value : weight) value += affine.offset;
      }
      if (std::is_same_v<X, G> && args.from_output) {
        undo_affine(affine, args.eps, columns, weight, unit[p]);
      } else {
        APEX_UNROLL
        for (float& value : unit[p]) value = (value - mean) * rstd;
      }
      if (sums_columns) {
        dweight.add(p, [&](int i) { return w[p][i] * unit[p][i]; });
        if (args.dbias) dbias.add(p, [&](int i) { return w[p][i]; });
      }
      float of_piece = 0.0f;
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) {
        // Never fused into a later sum: w - mean(w) has to cancel exactly in a row of one element.
        w[p][i] = __fmul_rn(w[p][i], weight[i]);
        of_piece = fmaf(w[p][i], unit[p][i], of_piece);
      }
      sums = {sums.x + sum_of(w[p]), sums.y + of_piece};
    }

    if (has_next) prefetch(tile_at(dy_tile, -row_step * args.width, sizeof(G)), end * sizeof(G));
    if (launch.pass == Pass::kTileGradients) {
      sums = {0.0f, 0.0f};
#pragma unroll 1
      for (int tile = threadIdx.x; end && tile < launch.plan.tiles; tile += blockDim.x) {
        sums = Sum{}(sums, launch.tile_sums[row * launch.plan.tiles + tile]);
      }
    }
    sums = row_reduce<true>(sums, Sum{}, float2{0.0f, 0.0f}, turn);
    if (launch.pass == Pass::kTileSums) {
      if (end && threadIdx.x == 0) launch.tile_sums[row * launch.plan.tiles + blockIdx.x] = sums;
      continue;
    }

    const float mean_w = args.centered ? sums.x * launch.per_column : 0.0f, mean_w_unit = sums.y * launch.per_column;
    void* dx_tile = tile_at(args.dx.data, offset, size_of(args.dx.dtype));
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, end);
      if (!columns.any()) break;
      PieceValues dx;
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) dx[i] = rstd * fmaf(-unit[p][i], mean_w_unit, w[p][i] - mean_w);
      if (const Input dsum = args.dsum; dsum.data) {
        add_from(tile_at(dsum.data, offset, size_of(dsum.dtype)), dsum.dtype, columns, dx);
      }
      store_to(dx_tile, args.dx.dtype, columns, dx);
      if (const Output again = args.daddend; sizeof(X) == 4 && again.data) {
        store_to(tile_at(again.data, offset, size_of(again.dtype)), again.dtype, columns, dx);
      }
    }
  }
  if (sums_columns) write_partials<kWidth>(args, launch, start, tile_end);
}

using Kernel = void (*)(Backward, Launch);

Kernel kernel_for(const Backward& args, int access) {
  return dispatch(args.dy.dtype, [&](auto zero) {
    using G = decltype(zero);
    const auto holding = [&](auto held) {
      using X = decltype(held);
      return dispatch_width<X>(access, [](auto width) { return &backward_kernel<X, G, decltype(width)::value>; });
    };
    return args.saved.dtype == DType::kFloat32 ? holding(float{}) : holding(zero);
  });
}

}  // namespace

Status backward(const Backward& args, Stream stream) {
  if (launch_staged(args, stream)) return last_launch();

  const int access = access_width(args.width, size_of(args.saved.dtype),
                                  {args.dy.data, args.saved.data, args.affine.weight, args.affine.bias, args.dsum.data,
                                   args.dx.data, args.daddend.data, args.workspace});
  const Kernel kernel = kernel_for(args, access);

  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const int shared_limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 1024;  // less row_reduce's
  if (const Status status = last_launch(); status.error) return status;

  const int bytes_per_column = static_cast<int>(sizeof(float)) * ((args.dweight != nullptr) + (args.dbias != nullptr));
  const int bytes_per_warp = std::max(bytes_per_column, 1) * elements_per_thread(access) * kWarpSize;
  const int max_threads = std::min(kMaxRowThreads, shared_limit / bytes_per_warp * kWarpSize);
  Launch launch{plan_rows(args.width, access, {std::min(kBlockThreads, max_threads), max_threads, kTileThreads})};
  const RowPlan& plan = launch.plan;

  launch.per_column = 1.0f / static_cast<float>(args.width);
  launch.pieces =
      static_cast<int>(ceil_div(std::min<int64_t>(args.width, plan.tile_width), plan.threads_per_row * kPieceSize));
  const int threads = plan.threads_per_row * plan.rows_per_block;
  const int shared_bytes = threads * launch.pieces * kPieceSize * bytes_per_column;

  const int64_t tile_sums_size = plan.tiles > 1 ? ceil_div(2 * args.rows * plan.tiles, 4) * 4 : 0;
  const int64_t room = args.workspace_size - tile_sums_size;
  if (room < (args.dweight ? 2 * args.width : 0)) return {"the workspace is too small"};
  launch.tile_sums = reinterpret_cast<float2*>(args.workspace);
  launch.partials = args.workspace + tile_sums_size;

  // With its 128 registers a thread, a multiprocessor holds kMaxRowThreads, if their shared memory fits too.
  const int resident = std::min(kMaxRowThreads / threads, shared_limit / std::max(shared_bytes, 1));
  int64_t groups = std::max(1, multiprocessors * resident / plan.tiles);
  groups = std::min(groups, ceil_div(args.rows, plan.rows_per_block));
  if (args.dweight) groups = std::min(groups, room / (2 * args.width));

  // Always the device's limit, so that host threads launching different widths cannot undercut each other.
  if (shared_bytes > 47 << 10) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  const dim3 grid(plan.tiles, static_cast<unsigned>(groups));
  if (plan.tiles > 1) {
    launch.pass = Pass::kTileSums;
    launch_chained(kernel, grid, row_block(plan), 0, stream, args, launch);
    launch.pass = Pass::kTileGradients;
  }
  launch_chained(kernel, grid, row_block(plan), shared_bytes, stream, args, launch);
  if (args.dweight) {
    const DType dtype = args.affine.dtype;
    add_partials({launch.partials, static_cast<int>(groups), 2, args.width}, {args.dweight, dtype}, {args.dbias, dtype},
                 stream);
  }
  return last_launch();
}

}  // namespace apex::norm
