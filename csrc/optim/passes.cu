// The passes for GPUs.
#include "cuda/multi_tensor.cuh"
#include "optim/passes.h"

namespace apex::optim {

int64_t cuda_workspace_size() { return cuda::multi_tensor::kWorkspaceSize; }

Status launch_cuda(int64_t pass, const Row* rows, int64_t count, const Arguments& arguments, float* workspace,
                   Stream stream) {
  Status status{"no such pass"};
  with_pass(pass, [&](auto named) {
    using Pass = typename decltype(named)::type;
    status = cuda::multi_tensor::launch<Pass>(rows, count, arguments, workspace, static_cast<cudaStream_t>(stream));
  });
  return status;
}

}  // namespace apex::optim
