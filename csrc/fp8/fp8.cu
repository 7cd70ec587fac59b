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

// Of magnitudes. Their bits are ordered as they are, with NaN above all, so a NaN is kept and any order gives one
// result.
struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return __uint_as_float(max(__float_as_uint(a) & kNanBits, __float_as_uint(b) & kNanBits));
#endif
  }

  __device__ __forceinline__ float2 operator()(float2 a, float2 b) const {
    return {(*this)(a.x, b.x), (*this)(a.y, b.y)};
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

// A thread's share of a matrix's hash. The shares are summed, and each starts from its place, so that order counts.
class Hasher {
 public:
  __device__ __forceinline__ Hasher() { mix(Hash{blockIdx.x} * kThreads + threadIdx.x + 1); }

  template <class Run>
  __device__ __forceinline__ void take(const Run& run) {
    Hash words[sizeof run / sizeof(Hash)];
    memcpy(words, &run, sizeof run);
    APEX_UNROLL
    for (const Hash word : words) mix(word);
  }

  // The whole block must call it.
  __device__ __forceinline__ void add_to(Hash* total) {
    mix(0);
    const Hash sum = block_reduce(state_, [](Hash a, Hash b) { return a + b; }, Hash{0});
    if (threadIdx.x == 0) atomicAdd(total, sum);
  }

 private:
  // With the product's upper half folded in, no change of a word has a fixed one in the next that undoes it.
  __device__ __forceinline__ void mix(Hash word) {
    constexpr Hash kOdd = 0x9E3779B97F4A7C15;
    const Hash mixed = state_ ^ word;
    state_ = mixed * kOdd ^ __umul64hi(mixed, kOdd);
  }

  Hash state_ = 0;
};

// Calls `use(step, row, values, loaded)` for each of the thread's runs, with zeros outside the matrix.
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
      use(step + i, first_row + (step + i) * kSide, values, loaded[i]);
    }
  }
}

__global__ void __launch_bounds__(kThreads) clear_kernel(const Target first, const Target second) {
  admit_next_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < first.count_of_maxima()) first.maxima[index] = 0.0f;
  if (second.maxima && index < second.count_of_maxima()) second.maxima[index] = 0.0f;
  if (first.hash && index == 0) *first.hash = 0;
}

constexpr int kGatherThreads = 1024;

__global__ void __launch_bounds__(kGatherThreads) gather_kernel(const float* row_maxima, int64_t rows, float* maximum) {
  admit_next_kernel();
  float largest = 0.0f;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < rows; row += kGatherThreads)
    largest = Larger{}(largest, fabsf(row_maxima[row]));
  largest = block_reduce(largest, Larger{}, 0.0f);
  if (threadIdx.x == 0) *maximum = largest;
}

// It follows clear_kernel, which is not chained, so the source is ready and only the maxima must be waited for.
// It walks backwards: L2 holds the end of what was just written, and then the start for the cast.
template <class Source, bool kRowwise, bool kHashes>
__global__ void __launch_bounds__(kThreads, Source::kResident - (kRowwise && kHashes))
    measure_kernel(const Source source, const Target first, const Target second) {
  constexpr int kOutputs = Source::kOutputs, kInFirst = Source::kInFirst;
  constexpr Larger larger;
  admit_next_kernel();
  const Tile tile = source.tile(gridDim.x - 1 - blockIdx.x);
  [[maybe_unused]] Hasher hasher;
  if constexpr (!kRowwise) {
    float of_first = 0.0f, of_second = 0.0f;
    for_each_run(source, tile, [&](int, int, const auto& values, [[maybe_unused]] const auto& loaded) {
      if constexpr (kHashes) hasher.take(loaded);
      APEX_UNROLL
      for (int i = 0; i < kOutputs * kRun; ++i) {
        float& largest = i / kRun < kInFirst ? of_first : of_second;
        largest = larger(largest, fabsf(values[i / kRun][i % kRun]));
      }
    });
    of_first = block_reduce(of_first, larger, 0.0f);
    if constexpr (kOutputs > kInFirst) of_second = block_reduce(of_second, larger, 0.0f);
    await_previous_kernel();
    if (threadIdx.x == 0) raise_to(first.maxima, of_first);
    if (threadIdx.x == 0 && kOutputs > kInFirst) raise_to(second.maxima, of_second);
  } else {
    __shared__ float of_rows[kTile][kSide + 1];
    __shared__ __align__(16) float of_columns[kOutputs][kSide][kTile];
    const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
    float of_column[kOutputs][kRun] = {};
    for_each_run(source, tile, [&](int, int row, const auto& values, [[maybe_unused]] const auto& loaded) {
      if constexpr (kHashes) hasher.take(loaded);
      float of_row = 0.0f;
      APEX_UNROLL
      for (int i = 0; i < kOutputs * kRun; ++i) {
        const float magnitude = fabsf(values[i / kRun][i % kRun]);
        if (i / kRun < kInFirst) of_row = larger(of_row, magnitude);
        of_column[i / kRun][i % kRun] = larger(of_column[i / kRun][i % kRun], magnitude);
      }
      of_rows[row][x] = of_row;
    });
    APEX_UNROLL
    for (int output = 0; output < kOutputs; ++output) {
      Vector<float, kRun>::of(of_column[output]).store(&of_columns[output][y][x * kRun]);
    }
    __syncthreads();
    await_previous_kernel();
    const int at = threadIdx.x % kTile;
    if (threadIdx.x < kTile) {
      float largest = 0.0f;
      APEX_UNROLL
      for (int i = 0; i < kSide; ++i) largest = larger(largest, of_rows[at][i]);
      if (at < tile.rows) raise_to(first.maxima + first.columns + tile.row + at, largest);
    } else if (at < tile.columns) {
      APEX_UNROLL
      for (int output = 0; output < kOutputs; ++output) {
        float largest = 0.0f;
        APEX_UNROLL
        for (int i = 0; i < kSide; ++i) largest = larger(largest, of_columns[output][i][at]);
        raise_to((output < kInFirst ? first : second).maxima + source.shift_of(output) + tile.column + at, largest);
      }
    }
  }
  if constexpr (kHashes) hasher.add_to(first.hash);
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

template <bool kRowwise, class Source>
__device__ __forceinline__ void cast_tile(const Source& source, uint32_t index, const Target& first,
                                          const Target& second) {
  constexpr int kOutputs = Source::kOutputs, kInFirst = Source::kInFirst, kFactors = kRowwise ? kRun : 1;
  __shared__ __align__(16) uint32_t staged[kOutputs][kTile][kWordsPerRow];
  const Tile tile = source.tile(index);
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const bool has_columns = x * kRun < tile.columns;
  const auto target_of = [&](int output) -> const Target& { return output < kInFirst ? first : second; };
  const auto column_of = [&](int output) { return source.shift_of(output) + tile.column + x * kRun; };
  await_previous_kernel();

  float factors[kOutputs][kFactors] = {};
  APEX_UNROLL
  for (int output = 0; output < kOutputs; ++output) {
    const Target& target = target_of(output);
    if (kRowwise && !(target.by_columns && has_columns)) continue;
    const int64_t at = kRowwise ? column_of(output) : 0;
    const bool reports = kRowwise ? tile.row == 0 && y == 0 : index == 0 && threadIdx.x == 0;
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

  for_each_run(source, tile, [&](int step, int row, const auto& values, const auto&) {
    const float of_row = kRowwise ? __shfl_sync(kAllLanes, row_factor, step, kSide) : factors[0][0];
    APEX_UNROLL
    for (int output = 0; output < kOutputs; ++output) {
      const Target& target = target_of(output);
      const bool by_rows = output < kInFirst && target.by_rows;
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

template <class Source, bool kRowwise>
__global__ void __launch_bounds__(kThreads, Source::kResident)
    cast_kernel(const Source source, const Target first, const Target second) {
  cast_tile<kRowwise>(source, blockIdx.x, first, second);
}

// A block has one stamp, and every kStamps-th tile.
template <class Source, bool kRowwise>
__global__ void __launch_bounds__(kThreads, Source::kResident - kRowwise)
    refresh_kernel(const Source source, const Target target, uint32_t tiles) {
  await_previous_kernel();
  if (__syncthreads_and(target.stamps[blockIdx.x] == *target.hash)) return;
  for (uint32_t index = blockIdx.x; index < tiles; index += kStamps) {
    cast_tile<kRowwise>(source, index, target, {});
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    __threadfence();  // whoever sees the stamp sees the tiles
    target.stamps[blockIdx.x] = target.is_old_hash ? 0 : *target.hash;
  }
}

// A block takes a row, and each thread holds kHeld runs of it. What a row has beyond those is computed twice.
constexpr int kHeld = 4, kMostRowThreads = 1024;

template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    gated_kernel(const Gated gated, uint8_t* by_rows, float* scales, Bounds* bounds) {
  constexpr int kInFlight = sizeof(T) == 2 ? kHeld : 1;
  constexpr Larger larger;
  const int64_t row = gridDim.x - 1 - blockIdx.x;
  const int first = threadIdx.x * kRun, step = blockDim.x * kRun, columns = static_cast<int>(gated.columns);
  const auto load = [&](int column) { return GatedRun<T>::load(gated, row * gated.stride + column); };
  float held[kHeld][kRun], values[kRun];
  float2 largest = {0.0f, 0.0f};
  const auto compute = [&](const GatedRun<T>& run, float (&into)[kRun]) {
    run.for_each(gated.activation, [&](int i, float product, float by_gate, float by_value) {
      into[i] = product;
      largest = larger(largest, {fabsf(product), larger(fabsf(by_gate), fabsf(by_value))});
    });
  };
  for (int at = first + kHeld * step; at < columns; at += step) compute(load(at), values);
  APEX_UNROLL
  for (int done = 0; done < kHeld; done += kInFlight) {
    GatedRun<T> loaded[kInFlight] = {};
    APEX_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (const int at = first + (done + i) * step; at < columns) loaded[i] = load(at);
    }
    APEX_UNROLL
    for (int i = 0; i < kInFlight; ++i) compute(loaded[i], held[done + i]);
  }
  largest = block_reduce(largest, larger, float2{0.0f, 0.0f});
  const float scale = scale_for(largest.x, false), factor = reciprocal_of(scale);
  if (threadIdx.x == 0) scales[row] = scale;
  if (threadIdx.x == 0 && bounds) bounds[row] = {largest.x, largest.y};
  const auto write = [&](int at, const float (&run)[kRun]) {
    *reinterpret_cast<uint2*>(by_rows + row * columns + at) = encode_run(run, false, [&](int) { return factor; });
  };
  APEX_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < columns) write(first + i * step, held[i]);
  }
  for (int at = first + kHeld * step; at < columns; at += step) {
    compute(load(at), values);
    write(at, values);
  }
}

constexpr Status kTooLarge = {"the matrix is too large for one launch; split the batch"};

template <bool kRowwise, bool kHashes = false, class Source>
void launch_measure(const Source& source, const Target& first, const Target& second, Stream stream) {
  const auto blocks = static_cast<unsigned>(ceil_div(first.count_of_maxima(), kThreads));  // the second has fewer
  clear_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(first, second);
  const auto tiles = static_cast<unsigned>(source.tiles());
  launch_chained(measure_kernel<Source, kRowwise, kHashes>, tiles, kThreads, 0, stream, source, first, second);
}

template <bool kRowwise, class T>
void measure_plain(const PlainSource<T>& source, const Target& target, Stream stream) {
  if (target.hash) {
    launch_measure<kRowwise, true>(source, target, {}, stream);
  } else {
    launch_measure<kRowwise>(source, target, {}, stream);
  }
}

template <class Source>
Status launch_cast(const Source& source, const Target& first, const Target& second, Stream stream) {
  const auto kernel = first.rowwise ? cast_kernel<Source, true> : cast_kernel<Source, false>;
  launch_chained(kernel, static_cast<unsigned>(source.tiles()), kThreads, 0, stream, source, first, second);
  return last_launch();
}

template <class Source>
Status launch_refresh(const Source& source, const Target& target, Stream stream) {
  const auto kernel = target.rowwise ? refresh_kernel<Source, true> : refresh_kernel<Source, false>;
  launch_chained(kernel, kStamps, kThreads, 0, stream, source, target, static_cast<uint32_t>(source.tiles()));
  return last_launch();
}

}  // namespace

Status cast(const Parts& parts, const Target& target, Stream stream) {
  return dispatch(parts.dtype, [&](auto zero) {
    const PlainSource<decltype(zero)> source = {parts};
    if (source.tiles() > INT32_MAX) return kTooLarge;
    if (parts.row_maxima) {
      gather_kernel<<<1, kGatherThreads, 0, static_cast<cudaStream_t>(stream)>>>(parts.row_maxima, target.rows,
                                                                                 target.maxima);
    } else if (!parts.is_measured && target.rowwise) {
      measure_plain<true>(source, target, stream);
    } else if (!parts.is_measured) {
      measure_plain<false>(source, target, stream);
    }
    return target.stamps ? launch_refresh(source, target, stream) : launch_cast(source, target, {}, stream);
  });
}

Status cast_gated(const Gated& gated, uint8_t* by_rows, float* scales, Bounds* bounds, Stream stream) {
  if (gated.rows > INT32_MAX || gated.columns > INT32_MAX / 2) return kTooLarge;
  const int64_t wanted = ceil_div(gated.columns, kHeld * kRun * kWarpSize) * kWarpSize;
  const auto threads = static_cast<unsigned>(wanted < kMostRowThreads ? wanted : kMostRowThreads);
  dispatch(gated.dtype, [&](auto zero) {
    gated_kernel<decltype(zero)><<<static_cast<unsigned>(gated.rows), threads, 0, static_cast<cudaStream_t>(stream)>>>(
        gated, by_rows, scales, bounds);
  });
  return last_launch();
}

Status cast_gated_gradients(const Gated& gated, const void* grad, bool gate_last, const Bounds* bounds,
                            const Target& gradients, const Target& product, Stream stream) {
  return dispatch(gated.dtype, [&](auto zero) {
    using T = decltype(zero);
    const GradientSource<T> source = {gated, grad, gate_last};
    if (source.tiles() > INT32_MAX) return kTooLarge;
    if (gradients.rowwise) {
      launch_measure<true>(source, gradients, product, stream);
    } else {
      launch_measure<false>(BoundSource<T>{{grad, gated.rows, gated.columns, 0, 0}, bounds}, gradients, product,
                            stream);
    }
    return launch_cast(source, gradients, product, stream);
  });
}

}  // namespace apex::fp8
