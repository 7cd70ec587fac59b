// The passes for any CPU.
#include "cpu/multi_tensor.h"
#include "optim/passes.h"

namespace apex::optim {

cpu::Kernel baseline_kernel(int64_t pass) {
  cpu::Kernel kernel{};
  with_pass(pass, [&](auto named) { kernel = cpu::kernel_of<typename decltype(named)::type>(); });
  return kernel;
}

}  // namespace apex::optim
