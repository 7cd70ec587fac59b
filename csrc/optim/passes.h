// Every multi-tensor pass, by number, and the launchers that run one.
#pragma once

#include "core/launch.h"
#include "cpu/schedule.h"
#include "optim/arithmetic.h"
#include "optim/rules.h"
#include "optim/update.h"

namespace apex::optim {

template <class Pass>
struct Named {
  using type = Pass;
};

// Calls `function(Named<Pass>{})`. The numbers are those of `Pass` in apex/_ops/multi_tensor/table.py.
template <class Function>
bool with_pass(int64_t number, Function&& function) {
  switch (number) {  // clang-format off
    case 0: function(Named<Update<Adam>>{}); return true;
    case 1: function(Named<Update<Sgd>>{}); return true;
    case 2: function(Named<Update<Adagrad>>{}); return true;
    case 3: function(Named<Update<NovoGrad>>{}); return true;
    case 4: function(Named<Rehearse<Adam>>{}); return true;
    case 5: function(Named<StoreDirection<Adam>>{}); return true;
    case 6: function(Named<Scale<false>>{}); return true;
    case 7: function(Named<Scale<true>>{}); return true;
    case 8: function(Named<Axpby>{}); return true;
    case 9: function(Named<Measure<L2Norm>>{}); return true;
    case 10: function(Named<Measure<MaxNorm>>{}); return true;
    case 11: function(Named<Follow>{}); return true;
    case 12: function(Named<Update<RoughAdam, true>>{}); return true;
    case 13: function(Named<Update<Sgd, true>>{}); return true;
    default: return false;
  }  // clang-format on
}

// One per instruction set.
cpu::Kernel baseline_kernel(int64_t pass);
cpu::Kernel avx2_kernel(int64_t pass);

// A pass with norms needs a workspace of cuda_workspace_size() floats.
int64_t cuda_workspace_size();
Status launch_cuda(int64_t pass, const Row* rows, int64_t count, const Arguments& arguments, float* workspace,
                   Stream stream);

}  // namespace apex::optim
