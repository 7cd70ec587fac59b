#include <type_traits>

#include "cuda/chain.cuh"
#include "cuda/reduce.cuh"
#include "cuda/status.cuh"
#include "fp8/formats.h"
#include "fp8/sources.cuh"

namespace apex::fp8 {
namespace {

using namespace cuda;

// A block takes a tile. Its threads form a square, and each takes one run of every kSide-th row.
constexpr int kSide = kTile / kRun, kThreads = kSide * kSide, kSteps = kTile / kSide;
constexpr int kWordsPerRow = kTile / 4;

// Of magnitudes. Their bits are ordered as they are, with NaN above all, so a NaN is kept and any order gives one result.
struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return __uint_as_float(max(__float_as_uint(a) & kNanBits, __float_as_uint(b) & kNanBits));
#endif
  }
};

__device__ __forceinline__ void raise_to(float* maximum, float magnitude) {
  atomicMax(reinterpret_cast<uint32_t*>(maximum), __float_as_uint(magnitude));
}

template <class Format>
__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t pair;
  if constexpr (std::is_same_v<Format, E5M2>) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
#else
  return encode<Format>(first) | encode<Format>(second) << 8;
#endif
}

template <class Factor>
__device__ __forceinline__ uint2 encode_run(const float (&values)[kRun], bool is_e5m2, Factor factor) {
  const auto in = [&](auto format) {
    const auto pair = [&](int i) {
      return encode_pair<decltype(format)>(values[i] * factor(i), values[i + 1] * factor(i + 1));
    };
    return make_uint2(__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410));
  };
  return is_e5m2 ? in(E5M2{}) : in(E4M3{});
}

// Calls `use(step, row, values)` for each of the thread's runs, with zeros outside the matrix.
template <class Source, class Use>
__device__ __forceinline__ void for_each_run(const Source& source, const Tile& tile, Use use) {
  const int first_row = threadIdx.x / kSide, column = threadIdx.x % kSide * kRun;
#pragma unroll 1
  for (int step = 0; step < kSteps; step += Source::kInFlight) {
    typename Source::Loaded loaded[Source::kInFlight] = {};
    APEX_UNROLL
    for (int i = 0; i < Source::kInFlight; ++i) {
      const int row = first_row + (step + i) * kSide;
      if (row < tile.rows && column < tile.columns) loaded[i] = source.load(tile, row, column);
    }
    APEX_UNROLL
    for (int i = 0; i < Source::kInFlight; ++i) {
      float values[Source::kOutputs][kRun];
      source.compute(loaded[i], values);
      use(step + i, first_row + (step + i) * kSide, values);
    }
  }
}

__global__ void __launch_bounds__(kThreads) clear_kernel(float* maxima, int64_t count) {
  admit_next_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) maxima[index] = 0.0f;
}

constexpr int kGatherThreads = 1024;

__global__ void __launch_bounds__(kGatherThreads) gather_kernel(const float* row_maxima, int64_t rows, float* maximum) {
  admit_next_kernel();
  float largest = 0.0f;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < rows; row += kGatherThreads) largest = Larger{}(largest, fabsf(row_maxima[row]));
  largest = block_reduce(largest, Larger{}, 0.0f);
  if (threadIdx.x == 0) *maximum = largest;
}

// It follows clear_kernel, which is not chained, so the source is ready and only the maxima must be waited for.
// It walks backwards: L2 holds the end of what was just written, and then the start for the cast.
template <class Source, bool kRowwise>
__global__ void __launch_bounds__(kThreads, Source::kResident) measure_kernel(const Source source, const Target target) {
  constexpr int kMeasured = Source::kMeasured;
  constexpr Larger larger;
  admit_next_kernel();
  const Tile tile = source.tile(gridDim.x - 1 - blockIdx.x);
  if constexpr (!kRowwise) {
    float largest = 0.0f;
    for_each_run(source, tile, [&](int, int, const auto& values) {
      APEX_UNROLL
      for (int i = 0; i < kMeasured * kRun; ++i) largest = larger(largest, fabsf(values[i / kRun][i % kRun]));
    });
    largest = block_reduce(largest, larger, 0.0f);
    await_previous_kernel();
    if (threadIdx.x == 0) raise_to(target.maxima, largest);
  } else {
    __shared__ float of_rows[kTile][kSide + 1];
    __shared__ Vector<float, kRun> __align__(16) of_columns[kMeasured][kSide][kSide];
    const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
    float of_column[kMeasured][kRun] = {};
    for_each_run(source, tile, [&](int, int row, const auto& values) {
      float of_row = 0.0f;
      APEX_UNROLL
      for (int i = 0; i < kMeasured * kRun; ++i) {
        const float magnitude = fabsf(values[i / kRun][i % kRun]);
        of_row = larger(of_row, magnitude);
        of_column[i / kRun][i % kRun] = larger(of_column[i / kRun][i % kRun], magnitude);
      }
      of_rows[row][x] = of_row;
    });
    APEX_UNROLL
    for (int output = 0; output < kMeasured; ++output) of_columns[output][y][x] = Vector<float, kRun>::of(of_column[output]);
    __syncthreads();
    await_previous_kernel();
    const int at = threadIdx.x % kTile;
    if (threadIdx.x < kTile) {
      float largest = 0.0f;
      APEX_UNROLL
      for (int i = 0; i < kSide; ++i) largest = larger(largest, of_rows[at][i]);
      if (at < tile.rows) raise_to(target.maxima + target.columns + tile.row + at, largest);
    } else if (at < tile.columns) {
      APEX_UNROLL
      for (int output = 0; output < kMeasured; ++output) {
        float largest = 0.0f;
        APEX_UNROLL
        for (int i = 0; i < kSide; ++i) {
          largest = larger(largest, __uint_as_float(of_columns[output][i][at / kRun].words[at % kRun]));
        }
        raise_to(target.maxima + source.shift_of(output) + tile.column + at, largest);
      }
    }
  }
}

// Where a word of a row lies in the staged tile, so that neither rows nor columns meet in a bank.
__device__ __forceinline__ int staged_word(int step, int word) { return word ^ step * 4; }

// Each thread turns 16 rows of 4 bytes into 4 columns of 16.
__device__ __forceinline__ void write_columns(const uint32_t (&staged)[kTile][kWordsPerRow], const Tile& tile,
                                              uint8_t* first, int64_t stride) {
  const int step = threadIdx.x % kSteps, word = threadIdx.x / kSteps;
  if (step * kSide >= tile.rows || word * 4 >= tile.columns) return;
  uint32_t columns[4][4];
  APEX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto row = [&](int j) { return staged[step * kSide + 4 * i + j][staged_word(step, word)]; };
    const uint32_t a = row(0), b = row(1), c = row(2), d = row(3);
    const uint32_t low_ab = __byte_perm(a, b, 0x5140), high_ab = __byte_perm(a, b, 0x7362);
    const uint32_t low_cd = __byte_perm(c, d, 0x5140), high_cd = __byte_perm(c, d, 0x7362);
    columns[0][i] = __byte_perm(low_ab, low_cd, 0x5410), columns[1][i] = __byte_perm(low_ab, low_cd, 0x7632);
    columns[2][i] = __byte_perm(high_ab, high_cd, 0x5410), columns[3][i] = __byte_perm(high_ab, high_cd, 0x7632);
  }
  APEX_UNROLL
  for (int i = 0; i < 4; ++i) store_words<16>(first + (word * 4 + i) * stride + step * kSide, columns[i]);
}

template <class Source, bool kRowwise>
__global__ void __launch_bounds__(kThreads, Source::kResident)
    cast_kernel(const Source source, const Target first, const Target second) {
  constexpr int kOutputs = Source::kOutputs, kMeasured = Source::kMeasured, kFactors = kRowwise ? kRun : 1;
  __shared__ __align__(16) uint32_t staged[kOutputs][kTile][kWordsPerRow];
  const Tile tile = source.tile(blockIdx.x);
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const bool has_columns = x * kRun < tile.columns;
  const auto target_of = [&](int output) -> const Target& { return output < kMeasured ? first : second; };
  const auto column_of = [&](int output) { return source.shift_of(output) + tile.column + x * kRun; };
  await_previous_kernel();

  float factors[kOutputs][kFactors] = {};
  APEX_UNROLL
  for (int output = 0; output < kOutputs; ++output) {
    const Target& target = target_of(output);
    if (kRowwise && !(target.by_columns && has_columns)) continue;
    const int64_t at = kRowwise ? column_of(output) : 0;
    const bool reports = kRowwise ? tile.row == 0 && y == 0 : blockIdx.x == 0 && threadIdx.x == 0;
    Vector<float, kFactors>::load(target.maxima + at).unpack(factors[output]);
    APEX_UNROLL
    for (int i = 0; i < kFactors; ++i) {
      const float scale = scale_for(factors[output][i], target.is_e5m2);
      if (reports && target.by_columns) target.column_scales[at + i] = scale;
      if (reports && !kRowwise && target.by_rows) *target.row_scales = scale;
      factors[output][i] = reciprocal_of(scale);
    }
  }
  // Lane x finds the factor for its half warp's step x.
  float row_factor = 0.0f;
  if (const int row = y + x * kSide; kRowwise && first.by_rows && row < tile.rows) {
    const float scale = scale_for(first.maxima[first.columns + tile.row + row], first.is_e5m2);
    if (tile.column == 0) first.row_scales[tile.row + row] = scale;
    row_factor = reciprocal_of(scale);
  }

  for_each_run(source, tile, [&](int step, int row, const auto& values) {
    const float of_row = kRowwise ? __shfl_sync(kAllLanes, row_factor, step, kSide) : factors[0][0];
    APEX_UNROLL
    for (int output = 0; output < kOutputs; ++output) {
      const Target& target = target_of(output);
      const bool by_rows = output < kMeasured && target.by_rows;
      uint2 bytes = {};
      if (by_rows) {
        bytes = encode_run(values[output], target.is_e5m2, [&](int) { return of_row; });
        uint8_t* address = target.by_rows + (tile.row + row) * target.columns + column_of(output);
        if (row < tile.rows && has_columns) *reinterpret_cast<uint2*>(address) = bytes;
      }
      if (target.by_columns) {
        if (kRowwise || !by_rows) {
          bytes = encode_run(values[output], target.is_e5m2, [&](int i) { return factors[output][i % kFactors]; });
        }
        *reinterpret_cast<uint2*>(&staged[output][row][staged_word(step, 2 * x)]) = bytes;
      }
    }
  });

  if (first.by_columns || second.by_columns) __syncthreads();
  APEX_UNROLL
  for (int output = 0; output < kOutputs; ++output) {
    const Target& target = target_of(output);
    if (!target.by_columns) continue;
    const int64_t stride = target.padded_rows(), column = source.shift_of(output) + tile.column;
    write_columns(staged[output], tile, target.by_columns + column * stride + tile.row, stride);
  }
}

template <class Source>
Status launch(const Source& source, bool measures, const Target& first, const Target& second, Stream stream) {
  const int64_t tiles = source.tiles();
  if (tiles > INT32_MAX) return {"the matrix has too many elements for one launch; split the batch"};
  const dim3 grid(static_cast<unsigned>(tiles));
  if (measures) {
    const int64_t count = first.count_of_maxima();
    const auto blocks = static_cast<unsigned>(ceil_div(count, kThreads));
    clear_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(first.maxima, count);
    const auto kernel = first.rowwise ? measure_kernel<Source, true> : measure_kernel<Source, false>;
    launch_chained(kernel, grid, kThreads, 0, stream, source, first);
  }
  const auto kernel = first.rowwise ? cast_kernel<Source, true> : cast_kernel<Source, false>;
  launch_chained(kernel, grid, kThreads, 0, stream, source, first, second);
  return last_launch();
}

}  // namespace

Status cast(const Parts& parts, const Target& target, Stream stream) {
  if (parts.row_maxima) {
    gather_kernel<<<1, kGatherThreads, 0, static_cast<cudaStream_t>(stream)>>>(parts.row_maxima, target.rows,
                                                                               target.maxima);
  }
  return dispatch(parts.dtype, [&](auto zero) {
    return launch(PlainSource<decltype(zero)>{parts}, !parts.is_measured && !parts.row_maxima, target, {}, stream);
  });
}

Status cast_gated(const Gated& gated, const Target& product, Stream stream) {
  return dispatch(gated.dtype,
                  [&](auto zero) { return launch(GatedSource<decltype(zero)>{gated}, true, product, {}, stream); });
}

Status cast_gated_gradients(const Gated& gated, const void* grad, bool gate_last, const Target& gradients,
                            const Target& product, Stream stream) {
  return dispatch(gated.dtype, [&](auto zero) {
    return launch(GradientSource<decltype(zero)>{{gated}, grad, gate_last}, true, gradients, product, stream);
  });
}

}  // namespace apex::fp8
