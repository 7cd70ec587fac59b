// The passes for CPUs with AVX2 and F16C. The build adds those flags for files named *_avx2.cpp.
#define APEX_CPU_AVX2

#include "cpu/multi_tensor.h"
#include "optim/passes.h"

namespace apex::optim {

cpu::Kernel avx2_kernel(int64_t pass) {
  cpu::Kernel kernel{};
  with_pass(pass, [&](auto named) { kernel = cpu::kernel_of<typename decltype(named)::type>(); });
  return kernel;
}

}  // namespace apex::optim
