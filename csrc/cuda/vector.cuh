// Runs of adjacent elements, for kernels whose operands differ in dtype and so cannot all be read by the Pack.
// An address must be aligned to the run's size, or to a pack if that is less.
#pragma once

#include <type_traits>

#include "core/any_array.h"
#include "cuda/pack.cuh"

namespace apex::cuda {

template <int kBytes>
__device__ __forceinline__ void load_words(const void* address, uint32_t* words) {
  if constexpr (kBytes > kPackBytes) {
    load_words<kPackBytes>(address, words);
    load_words<kPackBytes>(static_cast<const char*>(address) + kPackBytes, words + 4);
  } else if constexpr (kBytes == 16) {
    const uint4 bits = *static_cast<const uint4*>(address);
    words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
  } else if constexpr (kBytes == 8) {
    const uint2 bits = *static_cast<const uint2*>(address);
    words[0] = bits.x, words[1] = bits.y;
  } else {
    using Word = std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;
    words[0] = *static_cast<const Word*>(address);
  }
}

template <int kBytes>
__device__ __forceinline__ void store_words(void* address, const uint32_t* words) {
  if constexpr (kBytes >= kPackBytes) {
    APEX_UNROLL
    for (int i = 0; i < kBytes / kPackBytes; ++i) {
      static_cast<uint4*>(address)[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
    }
  } else if constexpr (kBytes == 8) {
    *static_cast<uint2*>(address) = make_uint2(words[0], words[1]);
  } else {
    using Word = std::conditional_t<kBytes == 4, uint32_t, uint16_t>;
    *static_cast<Word*>(address) = static_cast<Word>(words[0]);
  }
}

// Stores only the first `bytes`, or the last: fewer than kBytes, and a multiple of kUnit. It takes a store for each
// bit.
template <int kBytes, int kUnit>
__device__ __forceinline__ void store_some_words(char* address, const uint32_t* words, int bytes, bool last) {
  constexpr int kHalf = kBytes / 2, kWords = (kHalf + 3) / 4;
  const bool takes_half = bytes & kHalf, rest_is_upper = takes_half != last;
  uint32_t half[kWords], rest[kWords];
  APEX_UNROLL
  for (int i = 0; i < kWords; ++i) {
    const uint32_t lower = words[i], upper = kHalf == 2 ? lower >> 16 : words[kHalf / 4 + i];
    half[i] = last ? upper : lower;
    rest[i] = rest_is_upper ? upper : lower;
  }
  if (takes_half) store_words<kHalf>(address + (last ? kHalf : 0), half);
  if constexpr (kHalf > kUnit) store_some_words<kHalf, kUnit>(address + (rest_is_upper ? kHalf : 0), rest, bytes, last);
}

// `dispatch` for the GPU. A type that no thread holds for long is a uniform branch, not a template parameter.
template <class Function>
__device__ __forceinline__ void visit(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) {
    function(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    function(Float16{});
  } else {
    function(float{});
  }
}

// `Vector{}` holds zeros.
template <class T, int kCount>
struct Vector {
  static constexpr int kSize = kCount, kBytes = kCount * sizeof(T), kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];

  static __device__ __forceinline__ Vector load(const T* address) {
    Vector vector;
    load_words<kBytes>(address, vector.words);
    return vector;
  }

  __device__ __forceinline__ void store(T* address) const { store_words<kBytes>(address, words); }

  // Touches only the elements from `from` up to `to`, one at a time. The others are zeros.
  static __device__ __forceinline__ Vector load_between(const T* address, int from, int to) {
    Vector vector = {};
    APEX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      uint32_t bits = 0;
      if (i >= from && i < to) load_words<sizeof(T)>(address + i, &bits);
      vector.words[i * sizeof(T) / 4] |= bits << i * sizeof(T) % 4 * 8;
    }
    return vector;
  }

  // Touches only the elements from `from` up to `to`, which must not be empty, and must reach one of the two ends.
  __device__ __forceinline__ void store_between(T* address, int from, int to) const {
    if (from <= 0 && to >= kCount) {
      store(address);
    } else {
      const int count = from > 0 ? kCount - from : to;
      store_some_words<kBytes, sizeof(T)>(reinterpret_cast<char*>(address), words, count * sizeof(T), from > 0);
    }
  }

  // Zeroes the elements before `from`.
  __device__ __forceinline__ void clear_before(int from) {
    APEX_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] &= __funnelshift_lc(0, ~0u, max(from * 8 * static_cast<int>(sizeof(T)) - 32 * i, 0));
    }
  }

  static __device__ __forceinline__ Vector of(const float* values) {
    Vector vector;
    APEX_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        vector.words[i] = __float_as_uint(values[i]);
      } else {
        vector.words[i] = narrow_pair<T>(values[2 * i], kCount == 1 ? 0.0f : values[(2 * i + 1) % kCount]);
      }
    }
    return vector;
  }

  __device__ __forceinline__ void unpack(float* values) const {
    APEX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (sizeof(T) == 4) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = widen_pair<T>(words[i / 2]);
        values[i] = i % 2 ? pair.y : pair.x;
      }
    }
  }

  // Exchanges elements 2j and 2j + 1.
  __device__ __forceinline__ void swap_neighbours() {
    const Vector old = *this;
    APEX_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = sizeof(T) == 4 ? old.words[i ^ 1] : __byte_perm(words[i], 0, 0x1032);
  }

  // Makes the compiler widen it afresh, where it would keep twice the registers from an earlier pass.
  __device__ __forceinline__ void keep_packed() {
    APEX_UNROLL
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }

  // For a vector of bytes.
  __device__ __forceinline__ bool is_set(int element) const { return words[element / 4] & 0xffu << element % 4 * 8; }
};

// A Vector whose dtype is a run-time value. Loading is apart from unpacking, so that several loads can be in flight.
template <int kCount>
struct AnyVector {
  uint32_t words[kCount];

  static __device__ __forceinline__ AnyVector load(AnyArray array, int64_t index) {
    AnyVector vector = {};
    if (array.dtype == DType::kFloat32) {
      load_words<4 * kCount>(static_cast<const float*>(array.data) + index, vector.words);
    } else {
      load_words<2 * kCount>(static_cast<const uint16_t*>(array.data) + index, vector.words);
    }
    return vector;
  }

  __device__ __forceinline__ void unpack(DType dtype, float* values) const {
    visit(dtype, [&](auto zero) {
      Vector<decltype(zero), kCount> typed;
      APEX_UNROLL
      for (int i = 0; i < typed.kWords; ++i) typed.words[i] = words[i];
      typed.unpack(values);
    });
  }

  static __device__ __forceinline__ void store(AnyArray array, int64_t index, const float* values) {
    visit(array.dtype, [&](auto zero) {
      using T = decltype(zero);
      Vector<T, kCount>::of(values).store(static_cast<T*>(array.data) + index);
    });
  }
};

}  // namespace apex::cuda
