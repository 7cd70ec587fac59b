// The passes for CPUs with AVX2 and F16C. On x86 the build adds those flags for files named *_avx2.cpp.
#if defined(__x86_64__) || defined(_M_X64)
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
#else
#include "optim/passes.h"

apex::cpu::Kernel apex::optim::avx2_kernel(int64_t pass) { return baseline_kernel(pass); }
#endif
