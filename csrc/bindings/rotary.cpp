#if defined(USE_CUDA)

#include "rotary/rotary.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

// Tokens are dimension 0 or 1, and the batch is the other; a 3-D tensor has no batch.
rotary::Strides strides_of(const Tensor& tensor, int64_t token_dim) {
  // A dimension of size 1 may have any stride, which must not be taken for misalignment.
  const auto stride = [&](int64_t dim) { return tensor.size(dim) > 1 ? tensor.stride(dim) : 0; };
  return {stride(token_dim), tensor.dim() == 4 ? stride(1 - token_dim) : 0, stride(-2), stride(-1)};
}

rotary::Table table_of(const Operands& operands, const Tensor& cosines, const std::optional<Tensor>& sines,
                       int64_t width) {
  operands.require(cosines.dim() == 2 && cosines.size(1) == width, "2-D tables of one width");
  const int64_t count = cosines.numel();
  return {operands.any_array(cosines, "cosines", count), operands.any_array(sines, "sines", count), cosines.size(0)};
}

void rotate(Tensor input, Tensor cosines, std::optional<Tensor> sines, std::optional<Tensor> column_cosines,
            std::optional<Tensor> column_sines, std::optional<Tensor> starts, int64_t image_width, int64_t token_dim,
            bool backward, Tensor output) {
  const Operands operands("rotate", input);
  operands.require(have_same_shape_and_dtype(input, output), "an output like its input");
  operands.require(token_dim == 0 ? input.dim() == 3 || input.dim() == 4 : token_dim == 1 && input.dim() == 4,
                   "tokens, an optional batch, heads and channels");
  operands.require(input.size(-1) <= INT32_MAX / 2, "heads of fewer than 2^30 channels");
  operands.require(column_cosines.has_value() == (image_width > 0), "column tables exactly if there is an image width");
  const int64_t width = cosines.size(-1);
  operands.require(width % 2 == 0 && width * (column_cosines ? 2 : 1) <= input.size(-1),
                   "tables of an even width that fits a head");

  rotary::Problem problem = {};
  problem.input = operands.data(input, "input");
  problem.output = operands.contiguous(output, "output", input.numel());
  problem.dtype = dtype_of(input);
  problem.tokens = input.size(token_dim);
  problem.batch = input.dim() == 4 ? input.size(1 - token_dim) : 1;
  problem.heads = input.size(-2);
  problem.channels = static_cast<int>(input.size(-1));
  problem.pairs = static_cast<int>(width / 2);
  problem.input_strides = strides_of(input, token_dim);
  problem.output_strides = strides_of(output, token_dim);
  problem.backward = backward;
  problem.tables[0] = table_of(operands, cosines, sines, width);
  if (column_cosines) problem.tables[1] = table_of(operands, *column_cosines, column_sines, width);
  problem.image_width = image_width;
  if (starts) {
    operands.require(starts->numel() > 0, "at least one sequence bound");
    problem.starts_are_64_bit = starts->scalar_type() == ScalarType::Long;
    problem.starts = operands.contiguous(*starts, "starts", starts->numel(),
                                         problem.starts_are_64_bit ? ScalarType::Long : ScalarType::Int);
    problem.sequences = starts->numel() - 1;
  }
  launch_on(operands.device(), [&](Stream stream) { return rotary::rotate(problem, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) { library.impl("rotate", TORCH_BOX(&rotate)); }

}  // namespace apex::bindings

#endif
