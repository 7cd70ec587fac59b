// The multi-tensor driver for CPUs: tiles of a fixed length, whose loops the compiler vectorises.
// It is compiled once per instruction set, so everything here has internal linkage.
#pragma once

#if defined(APEX_CPU_AVX2)
#include <immintrin.h>
#endif

#include "core/multi_tensor.h"
#include "cpu/schedule.h"

namespace apex::cpu {
namespace {

// With 16 or fewer, GCC unrolls the loops before it vectorises them, and then fails to.
constexpr int kTileLanes = 32;
using Values = Lanes<kTileLanes>;

APEX_HD Values decode(const void* data, Format format) {
  Values values;
  const auto* narrow_data = static_cast<const uint16_t*>(data);
  if (format == Format::kFloat32) {
    for (int lane = 0; lane < kTileLanes; ++lane) values[lane] = static_cast<const float*>(data)[lane];
  } else if (format != Format::kFloat16) {
    for (int lane = 0; lane < kTileLanes; ++lane) values[lane] = widen(BFloat16{narrow_data[lane]});
  } else {
#if defined(APEX_CPU_AVX2)
    for (int lane = 0; lane < kTileLanes; lane += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(narrow_data + lane));
      _mm256_storeu_ps(&values[lane], _mm256_cvtph_ps(halves));
    }
#else
    for (int lane = 0; lane < kTileLanes; ++lane) values[lane] = widen(Float16{narrow_data[lane]});
#endif
  }
  return values;
}

APEX_HD void encode(const Values& values, void* data, Format format) {
  auto* narrow_data = static_cast<uint16_t*>(data);
  if (format == Format::kFloat32) {
    for (int lane = 0; lane < kTileLanes; ++lane) static_cast<float*>(data)[lane] = values[lane];
  } else if (format == Format::kBFloat16) {
    for (int lane = 0; lane < kTileLanes; ++lane) narrow_data[lane] = narrow<BFloat16>(values[lane]).bits;
  } else if (format == Format::kBits16) {
    for (int lane = 0; lane < kTileLanes; ++lane)
      narrow_data[lane] = static_cast<uint16_t>(bits_of(values[lane]) >> 16);
  } else {
#if defined(APEX_CPU_AVX2)
    for (int lane = 0; lane < kTileLanes; lane += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(&values[lane]), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(narrow_data + lane), halves);
    }
#else
    for (int lane = 0; lane < kTileLanes; ++lane) narrow_data[lane] = narrow<Float16>(values[lane]).bits;
#endif
  }
}

// A tile that is not whole goes through this.
union Padded {
  float wide[kTileLanes];
  uint16_t narrow[kTileLanes];
};

constexpr Padded kZeros{};

template <class Norm, bool kWhole>
struct Tile {
  static constexpr int kLanes = kTileLanes;

  // A CPU overlaps loads by itself, so nothing is read until the values are needed.
  struct Fetched {
    const void* data;
    Format format;
    int count;

    APEX_HD Values values() const {
      if constexpr (kWhole) {
        return decode(data, format);
      } else {
        Padded buffer{};
        memcpy(&buffer, data, static_cast<size_t>(count * size_of(format)));
        return decode(&buffer, format);
      }
    }
  };

  static constexpr int kRun = kCodeBlock;
  static_assert(kRun == kLanes);

  struct Codes {
    uint32_t codes[kLanes], shared_scale;

    APEX_HD uint32_t code(int lane) const { return codes[lane]; }
    APEX_HD uint32_t scale(int /*lane*/) const { return shared_scale; }
  };

  const Row& row;
  int64_t begin;
  int count;
  Values* totals;

  APEX_HD void* address(int column) const {
    return static_cast<char*>(row.data[column]) + begin * size_of(row.format[column]);
  }

  APEX_HD Fetched fetch(int column) const {
    return {row.data[column] ? address(column) : static_cast<const void*>(&kZeros), row.format[column], count};
  }

  APEX_HD void store(int column, const Values& values) const {
    if (!row.data[column]) return;
    if constexpr (kWhole) {
      encode(values, address(column), row.format[column]);
    } else {
      Padded buffer{};
      encode(values, &buffer, row.format[column]);
      memcpy(address(column), &buffer, static_cast<size_t>(count * size_of(row.format[column])));
    }
  }

  APEX_HD uint32_t index(int lane) const { return static_cast<uint32_t>(begin) + static_cast<uint32_t>(lane); }

  APEX_HD bool holds(int lane) const { return kWhole || lane < count; }

  APEX_HD Codes fetch_codes(int column) const {
    const uint8_t* source = static_cast<const uint8_t*>(row.data[column]) + begin;
    Codes fetched;
    for (int lane = 0; lane < kLanes; ++lane) fetched.codes[lane] = source[lane];  // the last block is padded
    fetched.shared_scale = row.scales(column)[begin / kCodeBlock];
    return fetched;
  }

  APEX_HD static uint32_t least_in_block(uint32_t word) { return word; }
  APEX_HD static uint32_t most_in_block(uint32_t word) { return word; }

  APEX_HD void store_codes(int column, int /*lane*/, const uint32_t (&codes)[kRun], uint32_t scale) const {
    uint8_t* target = static_cast<uint8_t*>(row.data[column]) + begin;
    for (int lane = 0; lane < (kWhole ? kLanes : count); ++lane) target[lane] = static_cast<uint8_t>(codes[lane]);
    row.scales(column)[begin / kCodeBlock] = scale;
  }

  APEX_HD void reduce(int result, const Values& values) const {
    Values& total = totals[result];
    for (int lane = 0; lane < (kWhole ? kLanes : count); ++lane) {
      total[lane] = Norm::combine(total[lane], Norm::of(values[lane]));
    }
  }
};

// One element of a row whose columns are the fp32 ones in kColumns. With no format to ask about, the loop over such
// tiles vectorises whole and keeps its values in registers: Adam takes half the time that it does on the tiles above.
template <int kColumns>
struct PlainTile {
  static constexpr int kLanes = 1;

  struct Fetched {
    float value;
    APEX_HD Lanes<1> values() const { return {{value}}; }
  };

  const Row& row;
  int64_t at;

  APEX_HD static bool has(int column) { return kColumns >> column & 1; }
  APEX_HD Fetched fetch(int column) const { return {has(column) ? static_cast<float*>(row.data[column])[at] : 0}; }
  APEX_HD void store(int column, const Lanes<1>& lanes) const {
    if (has(column)) static_cast<float*>(row.data[column])[at] = lanes[0];
  }
  APEX_HD uint32_t index(int /*lane*/) const { return static_cast<uint32_t>(at); }
};

template <class Pass>
APEX_HD bool run_if_plain(const Pass& pass, const Row& row, int64_t begin, int64_t end) {
  using Plain = PlainTile<Pass::kUsualColumns>;
  Row plain{};  // its formats are constants
  for (int column = 0; column < kMaxColumns; ++column) {
    if (Plain::has(column) != (row.data[column] != nullptr) || row.format[column] != Format::kFloat32) return false;
    plain.data[column] = row.data[column];
  }
  APEX_INDEPENDENT
  for (int64_t at = begin; at < end; ++at) {
    Plain tile{plain, at};
    pass(tile);
  }
  return true;
}

template <class Pass>
void run_piece(const Row& shared_row, int64_t index, int64_t begin, int64_t end, const Arguments& arguments,
               double* shares) {
  using Norm = typename Pass::Norm;
  // Sums move from fp32 lanes to a double this often, which keeps their error from growing with the piece.
  constexpr int64_t kSpan = 128 * kTileLanes;
  const Row row = shared_row;  // a local copy, which stores cannot alias
  ArgumentReader reader{arguments, index};
  const Pass pass(reader);
  if constexpr (Pass::kUsualColumns != 0 && Pass::kCodedColumns == 0) {
    if (run_if_plain(pass, row, begin, end)) return;
  }
  while (begin < end) {
    Values totals[kMaxNorms] = {};
    const int64_t span_end = end - begin < kSpan ? end : begin + kSpan;
    for (; begin + kTileLanes <= span_end; begin += kTileLanes) {
      Tile<Norm, true> tile{row, begin, kTileLanes, totals};
      pass(tile);
    }
    if (begin < span_end) {
      Tile<Norm, false> tile{row, begin, static_cast<int>(span_end - begin), totals};
      pass(tile);
      begin = span_end;
    }
    for (int norm = 0; norm < Pass::kNorms; ++norm) {
      for (const double total : totals[norm].values) shares[norm] = Norm::combine(shares[norm], total);
    }
  }
}

template <class Pass>
Kernel kernel_of() {
  using Norm = typename Pass::Norm;
  return {run_piece<Pass>, Pass::kNorms, [](double a, double b) { return Norm::combine(a, b); },
          [](double total) { return Norm::finish(total); }};
}

}  // namespace
}  // namespace apex::cpu
