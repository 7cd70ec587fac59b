// All heads of a token, over the whole batch, turn by the same angles. A block works those out once, into shared
// memory, while its loads are in flight. Its threads are laid out as (slots, heads, tokens), where a slot is two packs
// of a head: partners that rotate, or two that are copied.
#include <math.h>

#include <algorithm>

#include "cuda/pack.cuh"
#include "cuda/single.cuh"
#include "cuda/status.cuh"
#include "rotary/rotary.h"

namespace apex::rotary {
namespace {

using namespace cuda;

constexpr int kThreads = 128;  // on an H100, 256 is up to 9% slower where a token has few heads
constexpr int kHeadsPerThread = 2;
constexpr int kMaxTokensPerBlock = 64;  // CUDA's limit on blockDim.z
constexpr int64_t kOutsideSequences = -1;

struct Tiling {
  int rotating_slots, slots;
  unsigned slot_tiles, head_tiles;
};

__device__ __forceinline__ int64_t start_of(const Problem& problem, int64_t sequence) {
  return problem.starts_are_64_bit ? static_cast<const int64_t*>(problem.starts)[sequence]
                                   : static_cast<const int32_t*>(problem.starts)[sequence];
}

__device__ __forceinline__ int64_t position_in_sequence(const Problem& problem, int64_t token) {
  int64_t low = 0, high = problem.sequences, start = start_of(problem, 0);
  if (token < start || token >= start_of(problem, high)) return kOutsideSequences;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2, middle_start = start_of(problem, middle);
    if (middle_start <= token) {
      low = middle;
      start = middle_start;
    } else {
      high = middle;
    }
  }
  return token - start;
}

// Fills factors[4][span] for pairs from `first_pair` on: what each half keeps of itself, then takes from its partner.
__device__ __forceinline__ void fill_factors(const Problem& problem, int64_t token_position, int first_pair,
                                             int end_pair, int span, float* factors) {
  const int count = min(span, end_pair - first_pair);
  for (int entry = threadIdx.y * blockDim.x + threadIdx.x; entry < 2 * count; entry += blockDim.x * blockDim.y) {
    const int half = entry >= count, index = entry - half * count;
    const int section = first_pair + index >= problem.pairs, pair = first_pair + index - section * problem.pairs;
    int64_t position = token_position;
    if (problem.image_width > 0) {
      const int64_t row = position / problem.image_width;
      position = section == 0 ? row : position - row * problem.image_width;
    }
    const Table table = section == 0 ? problem.tables[0] : problem.tables[1];
    float cosine = NAN, sine = NAN;
    if (position >= 0 && position < table.positions) {
      const int64_t at = (2 * position + half) * problem.pairs + pair;
      cosine = table.cosines.get(at);
      if (table.sines.data) {
        sine = table.sines.get(at);
      } else {
        sincosf(cosine, &sine, &cosine);
      }
    }
    factors[half * span + index] = cosine;
    factors[(2 + (half ^ static_cast<int>(problem.backward))) * span + index] = half ? sine : -sine;
  }
}

template <int kSize>
struct alignas(kSize == 1 ? sizeof(float) : kPackBytes) Factors {
  float of[kSize];
};

template <class T, class Unit>
__global__ void __launch_bounds__(kThreads, 6) rotate_kernel(const Problem problem, const Tiling tiling) {
  constexpr int kSize = Unit::kSize;
  extern __shared__ float4 shared[];

  const unsigned slot_tile = blockIdx.x % tiling.slot_tiles, other_tiles = blockIdx.x / tiling.slot_tiles;
  const int64_t token = int64_t{other_tiles / tiling.head_tiles} * blockDim.z + threadIdx.z;
  const int64_t first_head = int64_t{other_tiles % tiling.head_tiles} * blockDim.y * kHeadsPerThread + threadIdx.y;
  const int first_slot = slot_tile * blockDim.x, slot = first_slot + threadIdx.x;

  int channel = slot * kSize, to_partner = problem.pairs;
  if (slot >= tiling.rotating_slots) {
    channel += tiling.rotating_slots * kSize;
    to_partner = (tiling.slots - tiling.rotating_slots) * kSize;
  } else if (channel >= problem.pairs) {
    channel += problem.pairs;  // the second section
  }
  const bool has_partner = channel + to_partner < problem.channels;  // an odd number of packs may be copied

  const int64_t channel_stride = kSize == 1 ? problem.input_strides.channel : 1;
  Unit lower[kHeadsPerThread], upper[kHeadsPerThread];
  T* outputs[kHeadsPerThread];
  APEX_UNROLL
  for (int i = 0; i < kHeadsPerThread; ++i) {
    const int64_t flat_head = first_head + i * blockDim.y;
    const int64_t sample = flat_head / problem.heads, head = flat_head - sample * problem.heads;
    const auto offset = [&](const Strides& strides) {
      return token * strides.token + sample * strides.batch + head * strides.head;
    };
    outputs[i] = nullptr;
    if (token < problem.tokens && slot < tiling.slots && sample < problem.batch) {
      const T* input = static_cast<const T*>(problem.input) + offset(problem.input_strides);
      lower[i] = Unit::load(input + channel * channel_stride);
      if (has_partner) upper[i] = Unit::load(input + (channel + to_partner) * channel_stride);
      outputs[i] = static_cast<T*>(problem.output) + offset(problem.output_strides) + channel;
    }
  }

  const int64_t position = problem.starts ? position_in_sequence(problem, token) : token;
  Factors<kSize>* factors = reinterpret_cast<Factors<kSize>*>(shared) + threadIdx.z * 4 * blockDim.x;
  fill_factors(problem, position, first_slot * kSize, tiling.rotating_slots * kSize, blockDim.x * kSize,
               reinterpret_cast<float*>(factors));
  __syncthreads();

  const bool rotates = slot < tiling.rotating_slots && position != kOutsideSequences;
  const auto mix = [&](const Unit& own, const Unit& partner, int half) {
    if (!rotates) return own;
    const Factors<kSize> kept = factors[half * blockDim.x + threadIdx.x];
    const Factors<kSize> taken = factors[(2 + half) * blockDim.x + threadIdx.x];
    float values[kSize], partner_values[kSize];
    own.unpack(values);
    partner.unpack(partner_values);
    APEX_UNROLL
    for (int j = 0; j < kSize; ++j) values[j] = fmaf(values[j], kept.of[j], partner_values[j] * taken.of[j]);
    return Unit::of(values);
  };
  APEX_UNROLL
  for (int i = 0; i < kHeadsPerThread; ++i) {
    if (!outputs[i]) continue;
    mix(lower[i], upper[i], 0).store(outputs[i]);
    if (has_partner) mix(upper[i], lower[i], 1).store(outputs[i] + to_partner);
  }
}

// The even share of `count` for each of the fewest tiles that hold at most `most`.
unsigned even_share(int64_t count, int64_t most) {
  return static_cast<unsigned>(ceil_div(count, ceil_div(count, most)));
}

template <class T, class Unit>
Status launch(const Problem& problem, cudaStream_t stream) {
  const int rotating_slots = (problem.image_width > 0 ? 2 : 1) * problem.pairs / Unit::kSize;
  const int slots = static_cast<int>(ceil_div(problem.channels / Unit::kSize, 2));
  const int64_t head_threads = ceil_div(problem.batch * problem.heads, kHeadsPerThread);
  dim3 threads(even_share(slots, kThreads));
  threads.y = even_share(head_threads, kThreads / threads.x);
  threads.z = std::min<unsigned>(kThreads / (threads.x * threads.y), kMaxTokensPerBlock);

  const int64_t slot_tiles = ceil_div(slots, threads.x), head_tiles = ceil_div(head_threads, threads.y);
  const int64_t blocks = slot_tiles * head_tiles * ceil_div(problem.tokens, threads.z);
  if (blocks > INT32_MAX) return {"the rotary embedding has too many tokens for one launch; split the batch"};
  const Tiling tiling = {rotating_slots, slots, static_cast<unsigned>(slot_tiles), static_cast<unsigned>(head_tiles)};
  const size_t shared_bytes = threads.z * 4 * threads.x * sizeof(Factors<Unit::kSize>);
  rotate_kernel<T, Unit><<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(problem, tiling);
  return last_launch();
}

bool fits_packs(const Problem& problem, int pack_size) {
  const auto aligned = [&](const void* data, const Strides& strides) {
    return is_pack_aligned(data) && strides.channel == 1 &&
           (strides.token | strides.batch | strides.head) % pack_size == 0;
  };
  return (problem.channels | problem.pairs) % pack_size == 0 && aligned(problem.input, problem.input_strides) &&
         aligned(problem.output, problem.output_strides);
}

}  // namespace

Status rotate(const Problem& problem, Stream stream) {
  if (problem.tokens == 0 || problem.batch == 0 || problem.heads == 0 || problem.channels == 0) return {};
  return dispatch(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto launcher = fits_packs(problem, Pack<T>::kSize) ? launch<T, Pack<T>> : launch<T, Single<T>>;
    return launcher(problem, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace apex::rotary
