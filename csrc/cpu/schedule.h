// Spreads a multi-tensor pass over threads. Results do not depend on how many there are.
#pragma once

#include "core/multi_tensor.h"

namespace apex::cpu {

// A pass, compiled for one instruction set.
struct Kernel {
  // Handles elements [begin, end) of one row, and gives their share of each norm.
  void (*run)(const Row& row, int64_t index, int64_t begin, int64_t end, const Arguments& arguments, double* shares);
  int norms;
  double (*combine)(double, double);
  float (*finish)(double);
};

// Calls `work(context)` once on each of the caller's threads, and waits.
using ThreadPool = void (*)(void (*work)(void*), void* context);

void run(const Kernel& kernel, const Row* rows, int64_t count, const Arguments& arguments, ThreadPool pool);

}  // namespace apex::cpu
