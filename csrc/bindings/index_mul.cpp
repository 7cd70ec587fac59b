#if defined(USE_CUDA)

#include "index_mul/index_mul.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

const int64_t* indices_of(const Operands& operands, const Tensor& tensor, const char* name, int64_t count) {
  return static_cast<const int64_t*>(operands.contiguous(tensor, name, count, ScalarType::Long));
}

index_mul::Problem problem_of(const Operands& operands, const Tensor& table, const Tensor& index) {
  operands.require(table.dim() == 2, "a 2-D table");
  const int64_t rows = index.numel();
  return {dtype_of(table), rows, table.size(0), table.size(1), indices_of(operands, index, "index", rows)};
}

void gather_multiply(Tensor table, Tensor values, Tensor index, Tensor output) {
  const Operands operands("gather_multiply", table);
  const auto problem = problem_of(operands, table, index);
  const int64_t count = problem.rows * problem.width;
  const void* factors = operands.contiguous(table, "table", table.numel());
  const void* source = operands.contiguous(values, "values", count, table.scalar_type());
  void* target = operands.contiguous(output, "output", count, table.scalar_type());
  launch_on(operands.device(),
            [&](Stream stream) { return index_mul::gather(problem, factors, source, target, stream); });
}

void scatter_multiply(Tensor first, Tensor second, Tensor index, Tensor order, Tensor starts, Tensor chunk_sums,
                      Tensor table) {
  const Operands operands("scatter_multiply", table);
  const auto problem = problem_of(operands, table, index);
  const int64_t count = problem.rows * problem.width;
  const index_mul::Groups groups = {
      indices_of(operands, order, "order", problem.rows),
      indices_of(operands, starts, "starts", problem.table_rows + 1),
      operands.floats(chunk_sums, "chunk_sums", problem.rows / index_mul::kChunk * problem.width)};
  const void* a = operands.contiguous(first, "first", count, table.scalar_type());
  const void* b = operands.contiguous(second, "second", count, table.scalar_type());
  void* target = operands.contiguous(table, "table", table.numel());
  launch_on(operands.device(),
            [&](Stream stream) { return index_mul::scatter(problem, groups, a, b, target, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) {
  library.impl("gather_multiply", TORCH_BOX(&gather_multiply));
  library.impl("scatter_multiply", TORCH_BOX(&scatter_multiply));
}

}  // namespace apex::bindings

#endif
