// Passes that need no rule: scaling, sums and norms. Without an output column, the result replaces column 0.
#pragma once

#include "core/multi_tensor.h"

namespace apex::optim {

template <int kLanes>
APEX_HD Lanes<kLanes> times(Lanes<kLanes> lanes, float factor) {
  APEX_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] *= factor;
  return lanes;
}

// y = factor * x, and with kWithNorm the norm of x.
template <bool kWithNorm>
struct Scale : PassDefaults {
  static constexpr int kPacksPerThread = 4;
  static constexpr int kNorms = kWithNorm ? 1 : 0;
  float factor;
  int32_t* nonfinite;

  APEX_HD explicit Scale(ArgumentReader& in) : factor(in.number()), nonfinite(in.arguments.nonfinite) {}

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const auto x = tile.fetch(0).values();
    tile.store(tile.row.data[1] ? 1 : 0, times(x, factor));
    if constexpr (kWithNorm) {
      tile.reduce(0, x);
    } else {
      report_nonfinite(x, nonfinite);
    }
  }
};

// z = a * x + b * y.
struct Axpby : PassDefaults {
  static constexpr int kPacksPerThread = 2;
  float a, b;
  bool check_x, check_y;
  int32_t* nonfinite;

  APEX_HD explicit Axpby(ArgumentReader& in)
      : a(in.number()), b(in.number()), check_x(in.flag()), check_y(in.flag()), nonfinite(in.arguments.nonfinite) {}

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const auto fetched_x = tile.fetch(0), fetched_y = tile.fetch(1);
    const auto x = fetched_x.values(), y = fetched_y.values();
    Lanes<Tile::kLanes> z;
    APEX_UNROLL
    for (int lane = 0; lane < Tile::kLanes; ++lane) z[lane] = a * x[lane] + b * y[lane];
    tile.store(tile.row.data[2] ? 2 : 0, z);
    if (check_x) report_nonfinite(x, nonfinite);
    if (check_y) report_nonfinite(y, nonfinite);
  }
};

// Wherever the master y does not round to the weight x, it becomes x. Usually nothing is written.
struct Follow : PassDefaults {
  static constexpr int kPacksPerThread = 4;

  APEX_HD explicit Follow(ArgumentReader&) {}

  APEX_HD static float rounded(float value, Format format) {
    if (format == Format::kFloat32) return value;
    return format == Format::kFloat16 ? widen(narrow<Float16>(value)) : widen(narrow<BFloat16>(value));
  }

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    const auto fetched_x = tile.fetch(0), fetched_y = tile.fetch(1);
    const auto x = fetched_x.values();
    auto y = fetched_y.values();
    bool differs = false;
    APEX_UNROLL
    for (int lane = 0; lane < Tile::kLanes; ++lane) {
      const bool is_stale = rounded(y[lane], tile.row.format[0]) != x[lane];
      y[lane] = is_stale ? x[lane] : y[lane];
      differs |= is_stale;
    }
    if (differs) tile.store(1, y);
  }
};

// The norm of factor * x, for x in column 0 or 1. The factor comes first, so that scaled gradients do not overflow.
template <class Kind>
struct Measure : PassDefaults {
  static constexpr int kPacksPerThread = 4;
  static constexpr int kNorms = 1;
  using Norm = Kind;
  int column;
  float factor;

  APEX_HD explicit Measure(ArgumentReader& in) : column(in.flag() ? 1 : 0), factor(in.number()) {}

  template <class Tile>
  APEX_HD void operator()(Tile& tile) const {
    tile.reduce(0, times(tile.fetch(column).values(), factor));
  }
};

}  // namespace apex::optim
