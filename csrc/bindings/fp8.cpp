#if defined(USE_CUDA)

#include "fp8/fp8.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

using Optional = std::optional<Tensor>;

void* aligned(const Operands& operands, const Tensor& tensor, const char* name, int64_t count, ScalarType type) {
  void* data = operands.contiguous(tensor, name, count, type);
  operands.require(reinterpret_cast<uintptr_t>(data) % 16 == 0, "tensors that are aligned to 16 bytes");
  return data;
}

// Leading dimensions count as rows.
fp8::Part matrix_of(const Operands& operands, const Tensor& tensor, ScalarType type) {
  operands.require(tensor.dim() > 0 && tensor.numel() > 0 && tensor.size(-1) % fp8::kAlignment == 0,
                   "matrices that are not empty, with a multiple of 16 columns");
  const int64_t columns = tensor.size(-1);
  return {aligned(operands, tensor, "a matrix", tensor.numel(), type), tensor.numel() / columns, columns, 0, 0};
}

fp8::Target target_of(const Operands& operands, int64_t rows, int64_t columns, bool rowwise, const Tensor& maxima,
                      const Optional& by_rows, const Optional& row_scales, const Optional& by_columns,
                      const Optional& column_scales) {
  operands.require(by_rows.has_value() == row_scales.has_value() && by_columns.has_value() == column_scales.has_value(),
                   "scales exactly for the layouts that it writes");
  fp8::Target target = {};
  target.rows = rows, target.columns = columns, target.rowwise = rowwise;
  const Optional& some = by_rows ? by_rows : by_columns;
  target.is_e5m2 = some && some->scalar_type() == ScalarType::Float8_e5m2;
  const ScalarType type = target.is_e5m2 ? ScalarType::Float8_e5m2 : ScalarType::Float8_e4m3fn;
  target.maxima = static_cast<float*>(aligned(operands, maxima, "maxima", target.count_of_maxima(), ScalarType::Float));
  if (by_rows) {
    target.by_rows = static_cast<uint8_t*>(aligned(operands, *by_rows, "by_rows", rows * columns, type));
    target.row_scales = operands.floats(*row_scales, "row_scales", rowwise ? rows : 1);
  }
  if (by_columns) {
    const int64_t count = columns * target.padded_rows();
    target.by_columns = static_cast<uint8_t*>(aligned(operands, *by_columns, "by_columns", count, type));
    target.column_scales = operands.floats(*column_scales, "column_scales", rowwise ? columns : 1);
  }
  return target;
}

// The parts lie one below the other if `stacked`, and otherwise side by side.
void fp8_cast(Tensor first, Optional second, Optional third, bool stacked, Optional row_maxima, bool is_measured,
              Optional hash, Optional stamps, bool rowwise, Tensor maxima, Optional by_rows, Optional row_scales,
              Optional by_columns, Optional column_scales) {
  const Operands operands("fp8_cast", first);
  fp8::Parts parts = {dtype_of(first), 1, {matrix_of(operands, first, first.scalar_type())}, is_measured, nullptr};
  int64_t rows = parts.each[0].rows, columns = parts.each[0].columns;
  for (const Optional* tensor : {&second, &third}) {
    if (!*tensor) continue;
    fp8::Part& part = parts.each[parts.count++] = matrix_of(operands, **tensor, first.scalar_type());
    operands.require(stacked ? part.columns == columns && rows % fp8::kAlignment == 0 : part.rows == rows,
                     "parts that fit together");
    if (stacked) {
      part.row = rows, rows += part.rows;
    } else {
      part.column = columns, columns += part.columns;
    }
  }
  operands.require(!row_maxima || !(rowwise || is_measured), "row_maxima only to find a whole matrix's maximum");
  if (row_maxima) parts.row_maxima = operands.floats(*row_maxima, "row_maxima", rows);
  auto target = target_of(operands, rows, columns, rowwise, maxima, by_rows, row_scales, by_columns, column_scales);
  operands.require(hash.has_value() == stamps.has_value() && !(hash && row_maxima),
                   "a hash exactly with stamps, and then no row_maxima");
  if (hash) {
    target.hash = static_cast<fp8::Hash*>(aligned(operands, *hash, "hash", 1, ScalarType::Long));
    target.stamps = static_cast<fp8::Hash*>(aligned(operands, *stamps, "stamps", fp8::kStamps, ScalarType::Long));
    target.is_old_hash = is_measured;
  }
  launch_on(operands.device(), [&](Stream stream) { return fp8::cast(parts, target, stream); });
}

// Without `up`, the gate and the value are the halves of the rows of `first`.
fp8::Gated gated_of(const Operands& operands, const Tensor& first, const Optional& up, int64_t activation,
                    bool gate_last) {
  const fp8::Part whole = matrix_of(operands, first, first.scalar_type());
  fp8::Gated gated = {
      dtype_of(first), operands.activation(activation), whole.rows, whole.columns, whole.columns, whole.data, nullptr};
  if (up) {
    gated.up = aligned(operands, *up, "the value", first.numel(), first.scalar_type());
  } else {
    gated.columns /= 2;
    operands.require(gated.columns % fp8::kAlignment == 0, "halves with a multiple of 16 columns");
    const void* upper = static_cast<const char*>(whole.data) + gated.columns * size_of(gated.dtype);
    gated.gate = gate_last ? upper : whole.data, gated.up = gate_last ? whole.data : upper;
  }
  return gated;
}

fp8::Bounds* bounds_of(const Operands& operands, const Optional& bounds, int64_t rows) {
  return static_cast<fp8::Bounds*>(bounds ? aligned(operands, *bounds, "bounds", 2 * rows, ScalarType::Float)
                                          : nullptr);
}

void fp8_cast_gated(Tensor first, Optional up, int64_t activation, bool gate_last, Tensor by_rows, Tensor row_scales,
                    Optional bounds) {
  const Operands operands("fp8_cast_gated", first);
  const auto gated = gated_of(operands, first, up, activation, gate_last);
  void* product = aligned(operands, by_rows, "by_rows", gated.rows * gated.columns, ScalarType::Float8_e4m3fn);
  float* scales = operands.floats(row_scales, "row_scales", gated.rows);
  fp8::Bounds* of_rows = bounds_of(operands, bounds, gated.rows);
  launch_on(operands.device(), [&](Stream stream) {
    return fp8::cast_gated(gated, static_cast<uint8_t*>(product), scales, of_rows, stream);
  });
}

void fp8_cast_gated_gradients(Tensor first, Optional up, int64_t activation, bool gate_last, Tensor grad,
                              Optional bounds, Tensor product_maxima, Optional product, Optional product_scales,
                              bool rowwise, Tensor maxima, Optional by_rows, Optional row_scales, Optional by_columns,
                              Optional column_scales) {
  const Operands operands("fp8_cast_gated_gradients", first);
  operands.require(rowwise != bounds.has_value(), "bounds exactly if it is not rowwise");
  const auto gated = gated_of(operands, first, up, activation, gate_last);
  const int64_t rows = gated.rows, columns = gated.columns;
  const void* of_product = aligned(operands, grad, "grad", rows * columns, first.scalar_type());
  const fp8::Bounds* of_rows = bounds_of(operands, bounds, rows);
  const auto gradients =
      target_of(operands, rows, 2 * columns, rowwise, maxima, by_rows, row_scales, by_columns, column_scales);
  const auto again = target_of(operands, rows, columns, rowwise, product_maxima, {}, {}, product, product_scales);
  launch_on(operands.device(), [&](Stream stream) {
    return fp8::cast_gated_gradients(gated, of_product, gate_last, of_rows, gradients, again, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("fp8_cast", TORCH_BOX(&fp8_cast));
  library.impl("fp8_cast_gated", TORCH_BOX(&fp8_cast_gated));
  library.impl("fp8_cast_gated_gradients", TORCH_BOX(&fp8_cast_gated_gradients));
}

}  // namespace apex::bindings

#endif
