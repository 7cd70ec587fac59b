// LayerNorm (centered) and RMSNorm over the rows of a contiguous [rows, width] matrix. Means run along a row.
//
//   mean = mean(x), or 0      rstd = 1 / sqrt(mean((x - mean)^2) + eps)      unit = (x - mean) * rstd
//   y = weight * unit + bias
//
//   w = weight * dy           dx = rstd * (w - mean(w) - unit * mean(w * unit)), without mean(w) unless centered
//   dweight = sum of dy * unit over rows          dbias = sum of dy over rows
#pragma once

#include "core/dtype.h"
#include "core/launch.h"

namespace apex::norm {

// An optional buffer whose element type is chosen at run time.
struct Input {
  const void* data;
  DType dtype;
};

struct Output {
  void* data;
  DType dtype;
};

struct Affine {
  const void* weight;  // null for ones
  const void* bias;    // null for zeros; needs a weight
  DType dtype;
  float offset;  // added to each weight, in fp32; 0 if there are none
};

APEX_HD Affine from_column(Affine affine, int64_t column) {
  const int64_t bytes = column * size_of(affine.dtype);
  return {affine.weight ? static_cast<const char*>(affine.weight) + bytes : nullptr,
          affine.bias ? static_cast<const char*>(affine.bias) + bytes : nullptr, affine.dtype, affine.offset};
}

struct Forward {
  int64_t rows, width;
  Input x;
  Input addend;  // if given, x + addend is rounded to x's type, written to `sum`, and normalized in place of x
  void* sum;
  Affine affine;
  Output y;
  float* mean;     // [rows]; null for RMSNorm
  float* rstd;     // [rows]
  float* row_max;  // [rows], or null: the largest |y| as stored, or NaN if the row has one
  float eps;
};

struct Backward {
  int64_t rows, width;
  Input dy;
  Input saved;  // x, or y if `from_output`; of dy's type, or fp32
  const float* mean;
  const float* rstd;
  Affine affine;  // the bias is read only if `from_output`
  Input dsum;     // if given, it is added to dx
  Output dx;
  Output daddend;  // if given, dx again in another type
  void* dweight;   // of the affine type; null if not wanted
  void* dbias;     // likewise; needs `dweight`
  // Two floats per row and 1024 columns, then any number of [2, width] partial sums, which bounds the grid.
  float* workspace;
  int64_t workspace_size;
  float eps;  // the least magnitude of the divisor in unit = (y - bias) / weight
  bool centered, from_output;
};

// Both need rows > 0 and width > 0.
Status forward(const Forward& args, Stream stream);
Status backward(const Backward& args, Stream stream);

}  // namespace apex::norm
