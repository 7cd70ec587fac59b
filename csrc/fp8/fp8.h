// Casts of a matrix to FP8, in the two layouts that GEMMs read.
//
// A value is stored in units of its scale, which formats.h derives from a maximum: the whole matrix's, or with
// `rowwise` that of the value's row in one layout and of its column in the other. One pass finds the maxima and a
// second casts. A gated activation and its gradients are computed inside them, and never exist in a wide dtype.
//
// Widths are multiples of kAlignment, and every address is aligned to 16 bytes.
#pragma once

#include "core/activation.h"
#include "core/dtype.h"
#include "core/launch.h"

namespace apex::fp8 {

constexpr int kAlignment = 16;
constexpr int kMostParts = 3;
constexpr int kStamps = 512;  // few, so that it costs little to skip them all; enough to fill a card

using Hash = unsigned long long;

struct Target {
  int64_t rows, columns;
  bool rowwise, is_e5m2;
  float* maxima;         // one, or with `rowwise` the columns' and then the rows'
  uint8_t* by_rows;      // [rows, columns], or null
  float* row_scales;     // with `by_rows`: one, or one per row
  uint8_t* by_columns;   // [columns, padded_rows()], or null
  float* column_scales;  // likewise

  // For a target that outlives the call, or null. The first pass also hashes all of the matrix. The second has a
  // stamp for each share of the matrix. It skips a share whose stamp is that hash, and casts and stamps the others. So
  // calls on several streams may use one target.
  Hash* hash;
  Hash* stamps;      // [kStamps]
  bool is_old_hash;  // an earlier call's, which the matrix may no longer have; so what is cast gets the stamp 0

  APEX_HD int64_t padded_rows() const { return ceil_div(rows, kAlignment) * kAlignment; }  // with zeros
  APEX_HD int64_t count_of_maxima() const { return rowwise ? columns + rows : 1; }
};

// A contiguous matrix, and where it lies in the target. A row other than 0 is a multiple of kAlignment.
struct Part {
  const void* data;
  int64_t rows, columns, row, column;
};

struct Parts {
  DType dtype;
  int count;
  Part each[kMostParts];
  bool is_measured;         // the target's maxima are already filled
  const float* row_maxima;  // without `rowwise`, they spare the first pass; or null
};

// Of csrc/gated/gated.h.
struct Gated {
  DType dtype;
  Activation activation;
  int64_t rows, columns, stride;  // of the gate and of the value
  const void* gate;
  const void* up;
};

// The largest magnitudes in a row of a gated activation.
struct Bounds {
  float product;
  float slope;  // of the product, by the gate or by the value
};

Status cast(const Parts& parts, const Target& target, Stream stream);

// The product in E4M3, in one pass, and so with a scale for each row. `bounds` has one entry a row, or is null.
Status cast_gated(const Gated& gated, uint8_t* by_rows, float* scales, Bounds* bounds, Stream stream);

// The two gradients lie side by side, and the product is cast by columns only. Without `rowwise` the first pass reads
// `grad` alone, and takes it times its row's bound for the gradients' maximum. That wastes a few of E5M2's 32 binades.
Status cast_gated_gradients(const Gated& gated, const void* grad, bool gate_last, const Bounds* bounds,
                            const Target& gradients, const Target& product, Stream stream);

}  // namespace apex::fp8
