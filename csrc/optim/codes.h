// A rule's state in 8 bits: one signed moment, or that and a mean square. apex/_ops/multi_tensor/codes.py mirrors this
// bit for bit. Rounding is stochastic and unbiased, so a moment decays however small its steps are beside the codes'.
// Every decoded value is exact in bf16, and codes again without loss.
#pragma once

#include "core/multi_tensor.h"
#include "core/random.h"

namespace apex::optim {

// A mean square is a float whose mantissa is cut to between 7 and 2 bits: as many as let 256 neighbouring values span
// its block. The scale has the upper 16 bits of the least of those, and then those of the step between their bits.
// Below the widest span, 2^64, a value is raised. That shortens its step, where zero would make it explode.
struct SquareGrid {
  static constexpr uint32_t kLargest = 0x7f000000u, kMostCut = 5;
  uint32_t least, shift;

  APEX_HD static uint32_t decode(uint32_t scale, uint32_t code) { return (scale & 0xffff0000u) + code * (scale << 16); }

  APEX_HD static SquareGrid spanning(uint32_t smallest, uint32_t largest) {
    const uint32_t low = smallest >> 16, high = (largest + 0xffffu) >> 16;
    const auto top = [high](uint32_t cut) { return (high + (1u << cut) - 1) >> cut; };
    uint32_t cut = (bits_of(static_cast<float>(static_cast<int32_t>((high - low) | 0x80u))) >> 23) - (127 + 7);
    cut = lesser(cut + (top(cut) - (low >> cut) > 255 ? 1 : 0), kMostCut);
    return {(greater(top(cut), 255) - 255) << (16 + cut), 16 + cut};
  }

  APEX_HD uint32_t scale() const { return least + (1u << (shift - 16)); }
  // The rounded value, but for the bits that `encode` drops.
  APEX_HD uint32_t round(uint32_t bits, uint32_t noise) const { return greater(bits + (noise >> (32 - shift)), least); }
  APEX_HD uint32_t encode(uint32_t rounded) const { return (rounded - least) >> shift; }
};

// A signed moment is (code - 128) * scale * unit, where both factors are powers of two. Beside a mean square the unit
// is near its root, so an element's error is a share of its own step, whatever the size of its neighbours.
struct SignedGrid {
  float scale;

  // `largest` is a magnitude. If it is not finite, neither is the block.
  APEX_HD static SignedGrid spanning(uint32_t largest) {
    const uint32_t exponent = (largest + 0x1ffffu) >> 23;  // goes up beyond 127/64
    return {from_bits((exponent >= 255 ? 255 : greater(exponent, 7) - 6) << 23)};
  }

  APEX_HD static float unit(uint32_t square) { return from_bits((64 + (square >> 24)) << 23); }
  APEX_HD static float inverse_unit(uint32_t square) { return from_bits((190 - (square >> 24)) << 23); }

  // Both convert through the mantissa: a GPU's conversions share a slow unit with the rule's root and quotient.
  APEX_HD float decode(uint32_t code) const { return (from_bits(0x4b000000u | code) - (0x1p23f + 128)) * scale; }
  APEX_HD uint32_t encode(float value, uint32_t noise) const {
    const float inverse = from_bits(0x7f000000u - bits_of(scale));
    return (bits_of(value * inverse + 384) + (noise & 0x7fffu)) >> 15;
  }
};

template <class Codes, int kLanes, int kStates>
APEX_HD void decode_state(const Codes (&coded)[kStates], Lanes<kLanes> (&state)[kStates]) {
  static_assert(kStates <= 2);
  APEX_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    state[0][lane] = SignedGrid{from_bits(coded[0].scale(lane))}.decode(coded[0].code(lane));
    if constexpr (kStates == 2) {
      const uint32_t square = SquareGrid::decode(coded[1].scale(lane), coded[1].code(lane));
      state[0][lane] *= SignedGrid::unit(square);
      state[1][lane] = from_bits(square);
    }
  }
}

// Four neighbours share a hash, at offsets that spread them evenly. The two moments take opposite ends of the word.
template <class Tile>
APEX_HD uint32_t code_noise(const Tile& tile, int lane, uint32_t key) {
  const uint32_t place = Tile::kRun >= 4 ? lane % 4 : tile.index(lane) % 4;
  return random_bits(key, tile.index(Tile::kRun >= 4 ? lane - lane % 4 : lane) / 4) + place * 0x9e379e37u;
}

// Into the columns from `first_column` on. Every thread of a tile must call it.
template <class Tile, int kStates>
APEX_HD void encode_state(Tile& tile, int first_column, const Lanes<Tile::kLanes> (&state)[kStates], uint32_t key) {
  constexpr int kRun = Tile::kRun;
  APEX_UNROLL
  for (int first = 0; first < Tile::kLanes; first += kRun) {
    uint32_t noise[kRun], codes[kRun];
    float mean[kRun];
    APEX_UNROLL
    for (int at = 0; at < kRun; ++at) noise[at] = code_noise(tile, first + at, key), mean[at] = state[0][first + at];

    if constexpr (kStates == 2) {
      uint32_t squares[kRun], smallest = SquareGrid::kLargest, largest = 0;
      APEX_UNROLL
      for (int at = 0; at < kRun; ++at) {
        squares[at] = lesser(bits_of(state[1][first + at]), SquareGrid::kLargest);
        smallest = lesser(smallest, tile.holds(first + at) ? squares[at] : SquareGrid::kLargest);
        largest = greater(largest, tile.holds(first + at) ? squares[at] : 0);
      }
      const auto grid = SquareGrid::spanning(tile.least_in_block(smallest), tile.most_in_block(largest));
      APEX_UNROLL
      for (int at = 0; at < kRun; ++at) {
        const uint32_t rounded = grid.round(squares[at], noise[at]);
        codes[at] = grid.encode(rounded);
        mean[at] *= SignedGrid::inverse_unit(rounded);
      }
      tile.store_codes(first_column + 1, first, codes, grid.scale());
    }

    uint32_t doubled = 0;  // without the sign
    APEX_UNROLL
    for (int at = 0; at < kRun; ++at) doubled = greater(doubled, tile.holds(first + at) ? bits_of(mean[at]) << 1 : 0);
    const auto grid = SignedGrid::spanning(tile.most_in_block(doubled) >> 1);
    APEX_UNROLL
    for (int at = 0; at < kRun; ++at) codes[at] = grid.encode(mean[at], noise[at]);
    tile.store_codes(first_column, first, codes, bits_of(grid.scale));
  }
}

}  // namespace apex::optim
