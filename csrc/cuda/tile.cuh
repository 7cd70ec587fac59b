// One thread's share of a multi-tensor tile. A column's format is a uniform run-time branch, not a template.
#pragma once

#include <cuda_runtime.h>

#include "core/multi_tensor.h"

namespace apex::cuda::multi_tensor {

constexpr int kThreads = 256;
// Elements per access: 16 bytes of fp32, 8 of the 16-bit formats.
constexpr int kPackLanes = 4;

// kPacked tiles are whole and aligned. The others go element by element, neighbouring threads taking neighbouring
// elements, so a misaligned view is still coalesced. kPaired tiles, of bf16 and codes alone, take two packs an access.
template <class Norm, int kPacks, bool kPacked, bool kPaired = false>
struct Tile {
  static constexpr int kLanes = kPacks * kPackLanes;
  static constexpr int kRun = kPaired ? 2 * kPackLanes : kPacked ? kPackLanes : 1;
  static_assert(kLanes % kRun == 0 && (kPacked || !kPaired));

  // The bits as loaded: converting inside fetch() would make each column wait for the one before.
  struct Fetched {
    uint32_t words[kLanes];
    Format format;

    __device__ __forceinline__ uint16_t half(int lane) const {
      if (!kPacked) return static_cast<uint16_t>(words[lane]);
      const uint32_t pair = words[lane / kPackLanes * kPackLanes + lane % kPackLanes / 2];
      return static_cast<uint16_t>(lane % 2 ? pair >> 16 : pair);
    }

    __device__ __forceinline__ Lanes<kLanes> values() const {
      Lanes<kLanes> lanes;
      if (format == Format::kFloat32) {
        APEX_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = from_bits(words[lane]);
      } else if (format == Format::kFloat16) {
        APEX_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = widen(Float16{half(lane)});
      } else {
        APEX_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = widen(BFloat16{half(lane)});
      }
      return lanes;
    }
  };

  static constexpr int kThreadsPerCodeBlock = kCodeBlock / kRun;  // neighbours in one warp

  struct Codes {
    static constexpr int kPerWord = kPacked ? 4 : 1;
    uint32_t words[kLanes / kPerWord], scales[kLanes / kRun];

    __device__ __forceinline__ uint32_t code(int lane) const {
      return __byte_perm(words[lane / kPerWord], 0, 0x4440 + lane % kPerWord);
    }
    __device__ __forceinline__ uint32_t scale(int lane) const { return scales[lane / kRun]; }
  };

  const Row& row;
  int64_t begin;
  int count;
  float* totals;

  __device__ __forceinline__ static int offset(int lane) {
    return (lane / kRun * kThreads + static_cast<int>(threadIdx.x)) * kRun + lane % kRun;
  }

  __device__ __forceinline__ bool holds(int lane) const { return kPacked || offset(lane) < count; }

  __device__ __forceinline__ uint32_t index(int lane) const { return static_cast<uint32_t>(begin) + offset(lane); }

  template <class Word>
  __device__ __forceinline__ Word* address(int column, int lane) const {
    return static_cast<Word*>(row.data[column]) + begin + offset(0) + (offset(lane) - offset(0));
  }

  template <class Word>
  __device__ __forceinline__ void load(int column, uint32_t (&words)[kLanes]) const {
    APEX_UNROLL
    for (int lane = 0; lane < kLanes; lane += kRun) {
      const Word* source = address<Word>(column, lane);
      if constexpr (!kPacked) {
        if (holds(lane)) words[lane] = *source;
      } else if constexpr (kPaired) {
        const uint4 pair = *reinterpret_cast<const uint4*>(source);
        words[lane] = pair.x, words[lane + 1] = pair.y, words[lane + 4] = pair.z, words[lane + 5] = pair.w;
      } else if constexpr (sizeof(Word) == 4) {
        const uint4 pack = *reinterpret_cast<const uint4*>(source);
        words[lane] = pack.x, words[lane + 1] = pack.y, words[lane + 2] = pack.z, words[lane + 3] = pack.w;
      } else {
        const uint2 pack = *reinterpret_cast<const uint2*>(source);
        words[lane] = pack.x, words[lane + 1] = pack.y;
      }
    }
  }

  template <class Word>
  __device__ __forceinline__ void save(int column, const uint32_t (&words)[kLanes]) const {
    APEX_UNROLL
    for (int lane = 0; lane < kLanes; lane += kPacked ? kPackLanes : 1) {
      Word* target = address<Word>(column, lane);
      const uint32_t* word = words + lane;
      if constexpr (!kPacked) {
        if (holds(lane)) *target = static_cast<Word>(word[0]);
      } else if constexpr (sizeof(Word) == 4) {
        // A plain assignment gets split into four stores, which the compiler then shares with the other branches.
        __stwb(reinterpret_cast<uint4*>(target), make_uint4(word[0], word[1], word[2], word[3]));
      } else {
        __stwb(reinterpret_cast<uint2*>(target), make_uint2(word[0] | word[1] << 16, word[2] | word[3] << 16));
      }
    }
  }

  // One instruction rounds and packs a pair. A lone conversion runs on the slow unit that roots and reciprocals need.
  __device__ __forceinline__ void save_bfloat16_pairs(int column, const Lanes<kLanes>& lanes) const {
    APEX_UNROLL
    for (int lane = 0; lane < kLanes; lane += kRun) {
      uint32_t words[kRun / 2];
      APEX_UNROLL
      for (int at = 0; at < kRun; at += 2) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[at / 2]) : "f"(lanes[lane + at + 1]), "f"(lanes[lane + at]));
      }
      uint16_t* target = address<uint16_t>(column, lane);
      if constexpr (kPaired) {
        __stwb(reinterpret_cast<uint4*>(target), make_uint4(words[0], words[1], words[2], words[3]));
      } else {
        __stwb(reinterpret_cast<uint2*>(target), make_uint2(words[0], words[1]));
      }
    }
  }

  __device__ __forceinline__ Fetched fetch(int column) const {
    Fetched fetched{{}, row.format[column]};
    if (!row.data[column]) return fetched;
    if (fetched.format == Format::kFloat32) {
      load<uint32_t>(column, fetched.words);
    } else {
      load<uint16_t>(column, fetched.words);
    }
    return fetched;
  }

  __device__ __forceinline__ void store(int column, const Lanes<kLanes>& lanes) const {
    if (!row.data[column]) return;
    const Format format = row.format[column];
    uint32_t words[kLanes];
    if (format == Format::kFloat32) {
      APEX_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) words[lane] = bits_of(lanes[lane]);
      return save<uint32_t>(column, words);
    }
#if __CUDA_ARCH__ >= 800
    if constexpr (kPacked) {
      if (format == Format::kBFloat16) return save_bfloat16_pairs(column, lanes);
    }
#endif
    if (format == Format::kBFloat16) {
      APEX_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) words[lane] = narrow<BFloat16>(lanes[lane]).bits;
    } else if (format == Format::kFloat16) {
      APEX_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) words[lane] = narrow<Float16>(lanes[lane]).bits;
    } else {
      APEX_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) words[lane] = bits_of(lanes[lane]) >> 16;
    }
    save<uint16_t>(column, words);
  }

  __device__ __forceinline__ uint32_t* scale_address(int column, int lane) const {
    const uint64_t first = static_cast<uint64_t>(begin + offset(0)) / kCodeBlock;
    return row.scales(column) + first + (offset(lane) - offset(0)) / kCodeBlock;
  }

  __device__ __forceinline__ Codes fetch_codes(int column) const {
    Codes codes{};
    APEX_UNROLL
    for (int lane = 0; lane < kLanes; lane += kRun) {
      if (!holds(lane)) continue;
      const uint8_t* source = address<uint8_t>(column, lane);
      uint32_t* words = codes.words + lane / Codes::kPerWord;
      if constexpr (kPaired) {
        const uint2 pair = *reinterpret_cast<const uint2*>(source);
        words[0] = pair.x, words[1] = pair.y;
      } else {
        words[0] = kPacked ? *reinterpret_cast<const uint32_t*>(source) : *source;
      }
      codes.scales[lane / kRun] = *scale_address(column, lane);
    }
    return codes;
  }

  __device__ __forceinline__ static uint32_t least_in_block(uint32_t word) {
    APEX_UNROLL
    for (int gap = 1; gap < kThreadsPerCodeBlock; gap *= 2) word = min(word, __shfl_xor_sync(~0u, word, gap));
    return word;
  }

  __device__ __forceinline__ static uint32_t most_in_block(uint32_t word) {
    APEX_UNROLL
    for (int gap = 1; gap < kThreadsPerCodeBlock; gap *= 2) word = max(word, __shfl_xor_sync(~0u, word, gap));
    return word;
  }

  __device__ __forceinline__ static uint32_t low_bytes(const uint32_t* four) {
    return __byte_perm(__byte_perm(four[0], four[1], 0x40), __byte_perm(four[2], four[3], 0x40), 0x5410);
  }

  // The new scale depends on what every thread of the block made of the old one, so all have read that.
  __device__ __forceinline__ void store_codes(int column, int lane, const uint32_t (&codes)[kRun],
                                              uint32_t scale) const {
    if (!holds(lane)) return;
    uint8_t* target = address<uint8_t>(column, lane);
    if constexpr (kPaired) {
      *reinterpret_cast<uint2*>(target) = make_uint2(low_bytes(codes), low_bytes(codes + 4));
    } else if constexpr (kPacked) {
      *reinterpret_cast<uint32_t*>(target) = low_bytes(codes);
    } else {
      *target = static_cast<uint8_t>(codes[0]);
    }
    if (threadIdx.x % kThreadsPerCodeBlock == 0) *scale_address(column, lane) = scale;
  }

  __device__ __forceinline__ void reduce(int result, const Lanes<kLanes>& lanes) const {
    float share = 0;
    APEX_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      if (holds(lane)) share = Norm::combine(share, Norm::of(lanes[lane]));
    }
    totals[result] = Norm::combine(totals[result], share);
  }
};

}  // namespace apex::cuda::multi_tensor
