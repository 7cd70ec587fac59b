// LayerNorm and RMSNorm; apex/_ops/norm_rows.py has the schemas.
#if defined(USE_CUDA)

#include "norm/norm.h"

#include "bindings/rows.h"

namespace apex::bindings {
namespace {

template <class Buffer>
Buffer typed(const RowBuffers& buffers, const char* name, const Tensor& tensor, int64_t size) {
  return {buffers.of(name, tensor, size), dtype_of(tensor)};
}

template <class Buffer>
Buffer typed(const RowBuffers& buffers, const char* name, const OptionalTensor& tensor, int64_t size) {
  return tensor ? typed<Buffer>(buffers, name, *tensor, size) : Buffer{};
}

norm::Affine affine_of(const RowBuffers& buffers, const OptionalTensor& weight, const OptionalTensor& bias,
                       int64_t width, double offset) {
  STD_TORCH_CHECK(weight || !bias, "apex: a norm's bias needs a weight");
  const DType dtype = weight ? dtype_of(*weight) : DType::kFloat32;
  return {buffers.of("weight", weight, width, dtype), buffers.of("bias", bias, width, dtype), dtype,
          weight ? static_cast<float>(offset) : 0.0f};
}

int64_t rows_of(const Tensor& matrix, int64_t width) {
  STD_TORCH_CHECK(width > 0, "apex: a norm's width must be positive, not ", width);
  return matrix.numel() / width;
}

void norm_forward(Tensor x, OptionalTensor addend, OptionalTensor weight, OptionalTensor bias, Tensor y,
                  OptionalTensor sum, Tensor stats, int64_t width, double eps, bool centered, double offset,
                  OptionalTensor row_max) {
  STD_TORCH_CHECK(addend.has_value() == sum.has_value(), "apex: a norm takes `addend` and `sum` together");
  const RowBuffers buffers(x);
  const int64_t rows = rows_of(x, width), size = rows * width;
  norm::Forward args{};
  args.rows = rows;
  args.width = width;
  args.x = typed<norm::Input>(buffers, "x", x, size);
  args.addend = typed<norm::Input>(buffers, "addend", addend, size);
  args.sum = buffers.of("sum", sum, size, args.x.dtype);
  args.affine = affine_of(buffers, weight, bias, width, offset);
  args.y = typed<norm::Output>(buffers, "y", y, size);
  args.rstd = static_cast<float*>(buffers.of("stats", stats, centered ? 2 * rows : rows, DType::kFloat32));
  args.mean = centered ? args.rstd + rows : nullptr;
  args.row_max = static_cast<float*>(buffers.of("row_max", row_max, rows, DType::kFloat32));
  args.eps = static_cast<float>(eps);
  if (rows > 0) launch_on(buffers.device(), [&](Stream stream) { return norm::forward(args, stream); });
}

void norm_backward(Tensor dy, Tensor saved, Tensor stats, OptionalTensor weight, OptionalTensor bias,
                   OptionalTensor dsum, Tensor dx, OptionalTensor daddend, OptionalTensor dweight, OptionalTensor dbias,
                   Tensor workspace, int64_t width, double eps, bool centered, bool from_output, double offset) {
  const RowBuffers buffers(dy);
  const int64_t rows = rows_of(dy, width), size = rows * width;
  norm::Backward args{};
  args.rows = rows;
  args.width = width;
  args.dy = typed<norm::Input>(buffers, "dy", dy, size);
  args.saved = typed<norm::Input>(buffers, "saved", saved, size);
  const bool needs_mean = centered && !from_output, has_mean = needs_mean || stats.numel() == 2 * rows;
  args.rstd = static_cast<float*>(buffers.of("stats", stats, has_mean ? 2 * rows : rows, DType::kFloat32));
  args.mean = needs_mean ? args.rstd + rows : nullptr;
  args.affine = affine_of(buffers, weight, bias, width, offset);
  args.dsum = typed<norm::Input>(buffers, "dsum", dsum, size);
  args.dx = typed<norm::Output>(buffers, "dx", dx, size);
  args.daddend = typed<norm::Output>(buffers, "daddend", daddend, size);
  args.dweight = buffers.of("dweight", dweight, width, args.affine.dtype);
  args.dbias = buffers.of("dbias", dbias, width, args.affine.dtype);
  args.workspace_size = workspace.numel();
  args.workspace = static_cast<float*>(buffers.of("workspace", workspace, args.workspace_size, DType::kFloat32));
  args.eps = static_cast<float>(eps);
  args.centered = centered;
  args.from_output = from_output;

  const bool saved_is_wide = args.saved.dtype == DType::kFloat32;
  STD_TORCH_CHECK(rows > 0, "apex: a norm's backward kernel needs at least one row");
  STD_TORCH_CHECK(args.saved.dtype == args.dy.dtype || (saved_is_wide && !from_output),
                  "apex: `saved` must have dy's dtype, or be a float32 input");
  STD_TORCH_CHECK(!daddend || saved_is_wide, "apex: `daddend` needs a float32 `saved`");
  STD_TORCH_CHECK(dweight || !dbias, "apex: `dbias` needs `dweight`");
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(args.workspace) % 16 == 0, "apex: `workspace` must be 16-byte aligned");
  launch_on(buffers.device(), [&](Stream stream) { return norm::backward(args, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, m) {
  m.impl("norm_forward", TORCH_BOX(&norm_forward));
  m.impl("norm_backward", TORCH_BOX(&norm_backward));
}

}  // namespace apex::bindings

#endif
