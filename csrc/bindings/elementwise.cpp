#if defined(USE_CUDA)

#include "elementwise/elementwise.h"

#include "bindings/operands.h"

namespace apex::bindings {
namespace {

void scaled_sum(Tensor first, std::optional<Tensor> second, std::optional<Tensor> factor, Tensor output) {
  const Operands operands("scaled_sum", first);
  const int64_t count = first.numel();
  const elementwise::ScaledSum problem = {
      count, operands.any_array(first, "first", count), operands.any_array(second, "second", count),
      factor ? operands.floats(*factor, "factor", 1) : nullptr, operands.any_array(output, "output", count)};
  launch_on(operands.device(), [&](Stream stream) { return elementwise::scaled_sum(problem, stream); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(apex, CUDA, library) { library.impl("scaled_sum", TORCH_BOX(&scaled_sum)); }

}  // namespace apex::bindings

#endif
