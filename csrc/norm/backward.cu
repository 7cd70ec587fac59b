// The norms' backward pass. Resident blocks stride over the rows, read x and dy once, and keep their share of the
// weight gradients in shared memory; a small kernel then adds the blocks' shares in a fixed order.
//
// A row of several tiles takes two launches, with a block per tile: one for the sums along the row, one for the rest.
#include <float.h>

#include <algorithm>

#include "cuda/rows.cuh"
#include "cuda/status.cuh"
#include "norm/norm.h"

namespace apex::norm {
namespace {

using namespace cuda;

constexpr int kBlockThreads = 256;
constexpr int kAhead = 1;
constexpr int kMaxBlocks = 32;
constexpr int kTileThreads = 512;

enum class Pass { kWholeRows, kTileSums, kTileGradients };

struct Launch {
  RowPlan plan;
  Pass pass;
  int pieces;         // that a thread uses
  float2* tile_sums;  // [rows, tiles]
  float* partials;    // [gridDim.y, 2, width]
  int ahead;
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
__device__ __forceinline__ void read_affine(const void* vector, DType dtype, int64_t start, Columns<kWidth> columns,
                                            float absent, PieceValues& values) {
  if (!vector) {
    APEX_UNROLL
    for (float& value : values) value = absent;
    return;
  }
  visit(dtype, [&](auto zero) {
    using W = decltype(zero);
    const auto piece = Piece<W, kWidth>::template load<Reuse::kOften>(static_cast<const W*>(vector) + start, columns);
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) values[i] = piece[i];
  });
}

// The formulas' `unit` and `w` for one piece.
struct Terms {
  PieceValues unit, w;

  template <class X, class G, int kWidth>
  __device__ __forceinline__ Terms(const Backward& args, int64_t start, Columns<kWidth> columns,
                                   const Piece<X, kWidth>& saved, const Piece<G, kWidth>& dy, float mean, float rstd) {
    read_affine(args.affine.weight, args.affine.dtype, start, columns, 1.0f, w);
    if (std::is_same_v<X, G> && args.from_output) {
      read_affine(args.affine.bias, args.affine.dtype, start, columns, 0.0f, unit);
      const float least = args.affine.weight ? fmaxf(args.eps, FLT_MIN) : 1.0f;
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) {
        unit[i] = __fdividef(saved[i] - unit[i], w[i] < 0.0f ? fminf(w[i], -least) : fmaxf(w[i], least));
      }
    } else {
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) unit[i] = (saved[i] - mean) * rstd;
    }
    // Never fused into a later sum: w - mean(w) has to cancel exactly in a row of one element.
    APEX_UNROLL
    for (int i = 0; i < kPieceSize; ++i) w[i] = __fmul_rn(w[i], dy[i]);
  }
};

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
  const float per_column = 1.0f / static_cast<float>(args.width);

  const bool sums_columns = args.dweight && launch.pass != Pass::kTileSums;
  const ColumnSums dweight(thread, launch.pieces, 0), dbias(thread, launch.pieces, 1);
#pragma unroll 1
  for (int p = 0; sums_columns && p < launch.pieces; ++p) {
    dweight.write(p, {});
    if (args.dbias) dbias.write(p, {});
  }

  int turn = 0;
  for (int64_t first_row = blockIdx.y * blockDim.y; first_row < args.rows; first_row += row_step, turn ^= 1) {
    const int64_t row = first_row + threadIdx.y, offset = row * args.width + start;
    const int end = row < args.rows ? tile_end : 0;
    Piece<X, kWidth> saved[kPieces<kWidth>];
    Piece<G, kWidth> dy[kPieces<kWidth>];
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      saved[p] = Piece<X, kWidth>::load(static_cast<const X*>(args.saved.data) + offset, {p, end});
      dy[p] = Piece<G, kWidth>::load(static_cast<const G*>(args.dy.data) + offset, {p, end});
    }
    const float mean = end && args.mean ? args.mean[row] : 0.0f, rstd = end ? args.rstd[row] : 0.0f;

    if (const int64_t next = row + launch.ahead * row_step; launch.ahead && next < args.rows) {
      prefetch(args.saved.data, sizeof(X), next * args.width + start, end);
      prefetch(args.dy.data, sizeof(G), next * args.width + start, end);
      prefetch(args.rstd, sizeof(float), next, 1);
      if (args.mean) prefetch(args.mean, sizeof(float), next, 1);
    }
    if (args.dsum.data && launch.pass != Pass::kTileSums) {
      prefetch(args.dsum.data, size_of(args.dsum.dtype), offset, end);
    }

    float2 sums = {0.0f, 0.0f};  // of w and of w * unit
    if (launch.pass == Pass::kTileGradients) {
#pragma unroll 1
      for (int tile = threadIdx.x; end && tile < launch.plan.tiles; tile += blockDim.x) {
        sums = Sum{}(sums, launch.tile_sums[row * launch.plan.tiles + tile]);
      }
    } else {
      APEX_UNROLL
      for (int p = 0; p < kPieces<kWidth>; ++p) {
        const Columns<kWidth> columns(p, end);
        if (!columns.any()) break;
        const Terms terms(args, start, columns, saved[p], dy[p], mean, rstd);
        float2 of_piece = {0.0f, 0.0f};
        APEX_UNROLL
        for (int i = 0; i < kPieceSize; ++i) {
          of_piece = {of_piece.x + terms.w[i], fmaf(terms.w[i], terms.unit[i], of_piece.y)};
        }
        sums = Sum{}(sums, of_piece);
        saved[p].keep_packed();
        dy[p].keep_packed();
      }
    }
    sums = row_reduce(sums, Sum{}, float2{0.0f, 0.0f}, turn);
    if (launch.pass == Pass::kTileSums) {
      if (end && threadIdx.x == 0) launch.tile_sums[row * launch.plan.tiles + blockIdx.x] = sums;
      continue;
    }

    const float mean_w = args.centered ? sums.x * per_column : 0.0f, mean_w_unit = sums.y * per_column;
    APEX_UNROLL
    for (int p = 0; p < kPieces<kWidth>; ++p) {
      const Columns<kWidth> columns(p, end);
      if (!columns.any()) break;
      const Terms terms(args, start, columns, saved[p], dy[p], mean, rstd);
      PieceValues dx;
      APEX_UNROLL
      for (int i = 0; i < kPieceSize; ++i) dx[i] = rstd * fmaf(-terms.unit[i], mean_w_unit, terms.w[i] - mean_w);
      if (args.dweight) dweight.add(p, [&](int i) { return dy[p][i] * terms.unit[i]; });
      if (args.dbias) dbias.add(p, [&](int i) { return dy[p][i]; });
      if (args.dsum.data) add_from(args.dsum.data, args.dsum.dtype, offset, columns, dx);
      store_to(args.dx.data, args.dx.dtype, offset, columns, dx);
      if (sizeof(X) == 4 && args.daddend.data) store_to(args.daddend.data, args.daddend.dtype, offset, columns, dx);
    }
  }
  if (sums_columns) write_partials<kWidth>(args, launch, start, tile_end);
}

constexpr int kPartLanes = 16;

// Blocks are (32 columns, kPartLanes); blockIdx.y tells dweight from dbias.
__global__ void __launch_bounds__(kWarpSize* kPartLanes)
    add_partials_kernel(const float* partials, int parts, int64_t width, void* dweight, void* dbias, DType dtype) {
  __shared__ float of_lane[kPartLanes][kWarpSize];
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  float total = 0.0f;
  if (column < width) {
    constexpr int kInFlight = 9;
    for (int first = threadIdx.y; first < parts; first += kInFlight * kPartLanes) {
      float values[kInFlight];
      APEX_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first + i * kPartLanes;
        values[i] = part < parts ? partials[(2 * part + blockIdx.y) * width + column] : 0.0f;
      }
      APEX_UNROLL
      for (float value : values) total += value;
    }
  }
  of_lane[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  double sum = 0.0;
  APEX_UNROLL
  for (int lane = 0; lane < kPartLanes; ++lane) sum += of_lane[lane][threadIdx.x];
  visit(dtype, [&](auto zero) {
    using W = decltype(zero);
    static_cast<W*>(blockIdx.y == 0 ? dweight : dbias)[column] = narrow<W>(static_cast<float>(sum));
  });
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
  const int access = access_width(args.width, size_of(args.saved.dtype),
                                  {args.dy.data, args.saved.data, args.affine.weight, args.affine.bias, args.dsum.data,
                                   args.dx.data, args.daddend.data, args.workspace});
  const Kernel kernel = kernel_for(args, access);

  int device = 0, multiprocessors = 0, shared_limit = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (const Status status = last_launch(); status.error) return status;
  shared_limit -= 1024;  // room for row_reduce

  const int bytes_per_column = static_cast<int>(sizeof(float)) * ((args.dweight != nullptr) + (args.dbias != nullptr));
  const int bytes_per_warp = std::max(bytes_per_column, 1) * elements_per_thread(access) * kWarpSize;
  const int max_threads = std::min(kMaxRowThreads, shared_limit / bytes_per_warp * kWarpSize);
  Launch launch{plan_rows(args.width, access, std::min(kBlockThreads, max_threads), max_threads)};
  if (launch.plan.tiles > 1) launch.plan = plan_rows(args.width, access, 32, std::min(kTileThreads, max_threads));
  const RowPlan& plan = launch.plan;
  launch.ahead = kAhead;
  launch.pieces =
      static_cast<int>(ceil_div(std::min<int64_t>(args.width, plan.tile_width), plan.threads_per_row * kPieceSize));
  const int threads = plan.threads_per_row * plan.rows_per_block;
  const int shared_bytes = threads * launch.pieces * kPieceSize * bytes_per_column;

  const int64_t tile_sums_size = plan.tiles > 1 ? ceil_div(2 * args.rows * plan.tiles, 4) * 4 : 0;
  const int64_t room = args.workspace_size - tile_sums_size;
  if (room < (args.dweight ? 2 * args.width : 0)) return {"the workspace is too small"};
  launch.tile_sums = reinterpret_cast<float2*>(args.workspace);
  launch.partials = args.workspace + tile_sums_size;

  // Always the device's limit, so that host threads launching different widths cannot undercut each other.
  int blocks_per_multiprocessor = 0;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_multiprocessor, kernel, threads, shared_bytes);
  if (const Status status = last_launch(); status.error) return status;
  int64_t groups = std::max(1, multiprocessors * std::min(kMaxBlocks, blocks_per_multiprocessor) / plan.tiles);
  groups = std::min(groups, ceil_div(args.rows, plan.rows_per_block));
  if (args.dweight) groups = std::min(groups, room / (2 * args.width));

  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  const dim3 grid(plan.tiles, static_cast<unsigned>(groups));
  if (plan.tiles > 1) {
    launch.pass = Pass::kTileSums;
    kernel<<<grid, row_block(plan), 0, cuda_stream>>>(args, launch);
    launch.pass = Pass::kTileGradients;
  }
  kernel<<<grid, row_block(plan), shared_bytes, cuda_stream>>>(args, launch);
  if (args.dweight) {
    const dim3 columns(static_cast<unsigned>(ceil_div(args.width, kWarpSize)), args.dbias ? 2 : 1);
    add_partials_kernel<<<columns, dim3(kWarpSize, kPartLanes), 0, cuda_stream>>>(
        launch.partials, static_cast<int>(groups), args.width, args.dweight, args.dbias, args.affine.dtype);
  }
  return last_launch();
}

}  // namespace apex::norm
